# The environment of `make report`. conda supplies Python, and pip supplies the libraries in
# pyproject.toml, because conda-forge's torch is older than the required release.
name: covlib
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.14 # As in .python-version.
  - pip
  - pip:
      - --editable .[report]
