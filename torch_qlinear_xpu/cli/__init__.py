"""The commands of `python -m torch_qlinear_xpu`."""
