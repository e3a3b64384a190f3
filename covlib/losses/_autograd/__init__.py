"""Input handling, and the integration of the kernels with autograd, torch.func and torch.compile.

A loss calls `arguments`, which calls `function` (through `compiler` under torch.compile), which
calls `engine`. The engine applies `gather`, `inputs`, `debias` and `factors`, and calls the kernel.
"""
