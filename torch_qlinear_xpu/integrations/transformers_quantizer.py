"""The quantizer that transformers finds under `quant_method` "qlinear_xpu"."""

from typing import Any

from torch import Tensor, nn
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING, register_quantizer
from transformers.quantizers.base import HfQuantizer

from ..checkpoints.model_config import check_sizes
from ..quantization.conversion import dequantize_model
from .config import QLinearConfig
from .model_state import finish_loading
from .streaming import StreamingConversion

# Not through register_quantization_config, whose base class would make this package import transformers.
AUTO_QUANTIZATION_CONFIG_MAPPING[QLinearConfig.quant_method] = QLinearConfig


@register_quantizer(QLinearConfig.quant_method)
class QLinearQuantizer(HfQuantizer):
    """Holds the state of one `from_pretrained` call. `transformers_loading` drives it."""

    quantization_config: QLinearConfig
    is_trainable = is_compileable = True

    def __init__(self, quantization_config: QLinearConfig, **options: Any) -> None:
        super().__init__(quantization_config.copy(), **options)
        self.pre_quantized = False  # float tensors load as they do without a quantizer
        self.is_loading = True
        self.needs_four_bits = False
        self.operation: Any = None
        self.int8_names: set[str] = set()

    def is_serializable(self) -> bool:
        return True

    def update_attn_implementation(self, config: Any) -> Any:
        """The only hook that sees the model's config before the weights file is resolved."""
        check_sizes(config.to_dict())
        if getattr(config, "transformers_weights", None) == REQUIREMENT_MESSAGE:
            del config.transformers_weights
        return config

    def _process_model_before_weight_loading(self, model: nn.Module, **_: Any) -> None:
        """Estimates which weights will be quantized, for `device_map="auto"`."""
        config = self.quantization_config
        is_saved = config.format_version is not None  # by any class, so `skip` may name modules that this one lacks
        plan = StreamingConversion(model, QLinearConfig(embeddings=config.embeddings) if is_saved else config)
        self.int8_names = {name for name, _ in model.named_parameters() if plan.is_pending(name)}

    def param_element_size(self, model: nn.Module, param_name: str, param: Tensor) -> int:
        return 1 if param_name in self.int8_names else param.element_size()

    def param_needs_quantization(self, model: nn.Module, param_name: str, **_: Any) -> bool:
        return self.operation is not None and self.operation.is_pending(param_name)

    def get_quantize_ops(self) -> Any:
        return self.operation

    def _process_model_after_weight_loading(self, model: nn.Module, **_: Any) -> nn.Module:
        self.int8_names = set()
        finish_loading(model, self.quantization_config, self.needs_four_bits)
        return model

    def _dequantize(self, model: nn.Module, dtype: Any = None) -> nn.Module:
        return dequantize_model(model).to(dtype)


# Saved as the name of the weights file. transformers rejects it and prints it, unless this quantizer has removed it.
REQUIREMENT_MESSAGE = "(this model is quantized; to load it, install and import torch_qlinear_xpu)"
