"""Users' data: tables, feature arrays, image directories, pretrained backbones and output files.

`domains` and `tables.domains` read the inputs of `fit`, and `batches` those of `predict`.
Only `backbone`, `inference` and `pretrained` import torch.
"""
