"""`pipeline` also passes its `model_kwargs` to the tokenizer, which would save them as its own JSON settings."""

from collections.abc import Callable
from typing import Any

import wrapt
from transformers import tokenization_utils_base

from .config import QLinearConfig
from .patching import Arguments, Keywords


@wrapt.patch_function_wrapper(tokenization_utils_base, "PreTrainedTokenizerBase.__init__")
def initialize_tokenizer(initialize: Callable[..., None], _: Any, args: Arguments, kwargs: Keywords) -> None:
    initialize(*args, **{name: value for name, value in kwargs.items() if not isinstance(value, QLinearConfig)})
