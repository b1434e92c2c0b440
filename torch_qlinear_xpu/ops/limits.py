"""The operators' limits and constants, for code that needs them before it calls an operator."""

import torch

from .native import info

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
MAX_IN_FEATURES: int = info.get_constant("max_in_features")
MAX_IN_FEATURES_WITH_ZERO_POINTS: int = info.get_constant("max_in_features_with_zero_points")
MAX_HEAD_SIZE: int = info.get_constant("max_head_size")
MX_BLOCK_SIZE: int = info.get_constant("mx_block_size")
ROTATION_BLOCK_SIZE: int = info.get_constant("rotation_block_size")
ROTATION_SIGNS: int = info.get_constant("rotation_signs")
PANEL_WIDTH: int = info.get_constant("panel_width")
