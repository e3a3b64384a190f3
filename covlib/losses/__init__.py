"""The losses, which depend only on torch. `covlib` exports their public names.

A call passes through `functional`, then `_autograd`, then a kernel in `_kernels`, which uses
`_linalg`. Imports run in that order.
"""
