"""The quantizer that diffusers finds under `quant_method` "qlinear_xpu"."""

from typing import Any

import torch
from diffusers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING, AUTO_QUANTIZER_MAPPING
from diffusers.quantizers.base import DiffusersQuantizer
from torch import nn

from ..quantization.conversion import dequantize_model, quantize_model
from .config import QLinearConfig
from .model_state import finish_loading, set_quantization_config
from .streaming import StreamingConversion


class QLinearQuantizer(DiffusersQuantizer):
    """Holds the state of one `from_pretrained` call. `diffusers_patches` drives it."""

    quantization_config: QLinearConfig
    is_serializable = is_trainable = is_compileable = use_keep_in_fp32_modules = True
    supports_parallel_loading = False

    def __init__(self, quantization_config: QLinearConfig, **options: Any) -> None:
        super().__init__(quantization_config.copy(), **options)
        self.is_loading = True
        self.needs_four_bits = False

    def get_special_dtypes_update(self, model: nn.Module, torch_dtype: torch.dtype) -> dict[str, torch.dtype]:
        """For `device_map="auto"`."""
        plan = StreamingConversion(model, self.quantization_config)
        return {name: torch.int8 for name, _ in model.named_parameters() if plan.is_pending(name)}

    def _process_model_before_weight_loading(self, model: nn.Module, **_: Any) -> None:
        pass

    def _process_model_after_weight_loading(self, model: nn.Module, **_: Any) -> nn.Module:
        config = self.quantization_config
        if self.is_loading:  # from_single_file has its own loader, which has set float weights
            self.is_loading = False
            options: dict[str, Any] = {name: getattr(config, name) for name in config.get_option_names()}
            quantize_model(model, **{name: value for name, value in options.items() if name != "optimize"})
        set_quantization_config(model, config)
        finish_loading(model, config, self.needs_four_bits)
        return model

    def dequantize(self, model: nn.Module) -> nn.Module:
        return dequantize_model(model)


AUTO_QUANTIZATION_CONFIG_MAPPING[QLinearConfig.quant_method] = QLinearConfig
AUTO_QUANTIZER_MAPPING[QLinearConfig.quant_method] = QLinearQuantizer
