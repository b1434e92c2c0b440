"""The operators under `torch.ops.qlinear_xpu`: loading them, and what tracing and autograd need to know."""
