"""Linear algebra primitives, and the eigh and matmul backends."""
