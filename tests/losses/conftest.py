def pytest_itemcollected(item):
    """Mark this directory's CUDA tests, in which the losses default to the matmul backend."""
    if item.get_closest_marker("cuda"):
        item.add_marker("matmul_backend")
