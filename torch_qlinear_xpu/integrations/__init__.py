"""Support for transformers and the libraries around it, each activated when the program imports that library."""

import functools
import importlib
from types import ModuleType

import wrapt

# library module: the module of this package whose import registers with it
_INTEGRATIONS = {
    "transformers.quantizers.auto": "transformers_quantizer",
    "transformers.modeling_utils": "transformers_patches",
    "transformers.tokenization_utils_base": "transformers_tokenizers",
    "diffusers.quantizers.auto": "diffusers_quantizer",
    "diffusers.models.modeling_utils": "diffusers_patches",
    "diffusers.hooks.group_offloading": "diffusers_offloading",
    "accelerate": "accelerate_patches",
    "peft": "peft_patches",
    "sentence_transformers.base.model": "sentence_transformers_patches",
}


def _import_integration(name: str, _library_module: ModuleType) -> None:
    importlib.import_module(f".{name}", __name__)


def register_import_hooks() -> None:
    for library_module, name in _INTEGRATIONS.items():
        wrapt.register_post_import_hook(functools.partial(_import_integration, name), library_module)
