"""Every private torch API that this package uses. tests/test_torch_compat.py checks the behavior of each."""
