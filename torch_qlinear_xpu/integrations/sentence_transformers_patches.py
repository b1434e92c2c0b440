"""Tells execution plans when sentence-transformers discards the results at padding tokens."""

from collections.abc import Callable
from typing import Any

import torch
import wrapt
from sentence_transformers.base.model import BaseModel
from sentence_transformers.base.modules import Transformer

from ..plans.padding import discarded_padding_mask
from .patching import Arguments, Keywords


def _discards_padding(model: BaseModel) -> bool:
    """Other modules may read the padding: a convolution does, and so does ColBERT's query expansion."""
    first, second, *_ = *model, None, None
    return isinstance(first, Transformer) and (
        type(second).__name__ == "Pooling" or first.transformer_task == "sequence-classification"
    )


@wrapt.patch_function_wrapper(BaseModel, "forward")
def _forward(original: Callable[..., Any], model: BaseModel, args: Arguments, kwargs: Keywords) -> Any:
    if torch.compiler.is_compiling() or not args or not _discards_padding(model):
        return original(*args, **kwargs)
    with discarded_padding_mask.set(args[0].get("attention_mask")):
        return original(*args, **kwargs)
