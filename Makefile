# make report [PROFILE=quick|full] [PARAMS='-p jobs 4']   the HTML report
# make check                                              ruff and the quick tests, while editing
# make test                                               ruff, the layers, mypy, pytest and nbval
# make benchmark [ONLY=vmap]                              the developers' timings, beside their targets
# make recipes                                            the manual's recipes, with their frameworks
# make notebooks [ONLY=05]                                refresh the .ipynb files from the .py
# Each target installs its own dependencies into ./.venv, which it creates with conda if that is on
# PATH. With CONDA= or PYTHON=python3.15, or without conda, it uses the venv module.

ifeq ($(origin PYTHON),command line)
CONDA :=
else ifeq ($(shell uname -m),aarch64)
CONDA :=
else
# The shell syntax matters: without any, make 4.2 looks for a program named `command`.
CONDA := $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool) >/dev/null && echo $(tool))))
endif
PYTHON := python3
VENV := .venv
# The shell supplies the checkout's path, so that no character in it has a meaning.
PREFIX := $(if $(filter /%,$(VENV)),,$$PWD/)$(VENV)
RUN := PATH="$(PREFIX)/bin:$$PATH" JUPYTER_PREFER_ENV_PATH=1 "$(PREFIX)/bin/python"
# pytest's workers occupy the cores, so a study runs in its caller's process unless it sets `jobs`.
PYTEST := LOKY_MAX_CPU_COUNT=1 OMP_NUM_THREADS=1 MKL_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(RUN) -m pytest -q
# A file's tests stay on one worker, as a notebook's cells must. Files start in the given order,
# so that the notebooks, which have few tests and take longest, do not run last.
WORKERS := -n 2 --dist loadfile --no-loadscope-reorder

CHECK_VERSION := -c 'import sys; sys.exit(sys.version_info < (3, 14))'

ifeq ($(CONDA),)
CREATE := { $(PYTHON) $(CHECK_VERSION) || { \
  echo "$(PYTHON) is not Python 3.14 or later. Pass one that is, as in PYTHON=python3.14." >&2; false; }; } \
  && $(PYTHON) -m venv "$(VENV)"
else
# Not --quiet, which hides why an environment cannot be solved.
CREATE := "$(CONDA)" env create --yes --prefix "$(PREFIX)" --file environment.yml
endif

KNOWN := PROFILE PARAMS ONLY CONDA PYTHON VENV
GIVEN := $(foreach name,$(.VARIABLES),$(if $(filter command,$(origin $(name))),$(name)))
ifneq ($(filter-out $(KNOWN),$(GIVEN)),)
$(error Unknown setting $(filter-out $(KNOWN),$(GIVEN)). The settings are $(KNOWN))
endif

.PHONY: report check test benchmark recipes notebooks env lint types all-tests

report: $(VENV)/.report
	@$(RUN) -m covlib.lab.reporting.build $(if $(PROFILE),--profile $(PROFILE)) $(PARAMS)

check: lint
	$(PYTEST) $(WORKERS) -m "not slow"

# mypy uses one core, so the tests start beside it.
test: lint
	$(RUN) -c 'from importlinter.cli import lint_imports_command as lint; lint()' --no-cache
	@$(MAKE) --no-print-directory --jobs=2 types all-tests

lint: env
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .

types: env
	$(RUN) -m mypy

all-tests: env
	$(PYTEST) $(WORKERS) --nbval --nbval-current-env --nbval-sanitize-with tests/nbval.cfg notebooks/*.ipynb tests

benchmark: env
	$(PYTEST) tests/benchmarks $(if $(ONLY),-k '$(ONLY)') --benchmark-enable --benchmark-max-time=0.3 \
	  --benchmark-columns=median,iqr,rounds

recipes: $(VENV)/.recipes
	$(PYTEST) tests/recipes

notebooks: $(VENV)/.report
	@$(RUN) -m covlib.lab.reporting.build --refresh $(ONLY)

env: $(VENV)/.test

# Each stamp file is named after an extra of pyproject.toml, which includes the previous extra.
$(VENV)/.test: $(VENV)/.report
$(VENV)/.recipes: $(VENV)/.test
$(VENV)/.report: $(VENV)/.created

$(VENV)/.report $(VENV)/.test $(VENV)/.recipes:
	"$(VENV)/bin/python" -m pip install --quiet --editable '.[$(subst .,,$(@F))]'
	@touch "$@"

# A failed creation removes its incomplete directory. An existing directory is never removed.
$(VENV)/.created: environment.yml pyproject.toml
	@test -e "$(VENV)" || ( echo "Setting up $(VENV) with $(or $(CONDA),pip)"; \
	  trap 'rm -rf "$(VENV)"; exit 1' EXIT INT TERM; $(CREATE) && trap - EXIT )
	@"$(VENV)/bin/python" $(CHECK_VERSION) || { \
	  echo "$(VENV) is not an environment of Python 3.14 or later. Delete it and run make again." >&2; false; }
	@touch "$@"
