"""What a causal language model can tell about itself: text like its training data, and which outputs matter."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
lazy from tqdm import tqdm

from .observation import get_feature_rows, observe_weight_calls
from .selection import WeightSlot

_SEQUENCE_COUNT, _SEQUENCE_LENGTH = 32, 128
_GRADIENT_SEQUENCE_COUNT = 6
_CACHE_KEYS = ("cache", "past_key_values", "cache_params")


def find_causal_language_model(model: nn.Module) -> Any:
    """`model` or the outermost part of it that is one of transformers' causal language models, or None."""
    for module in model.modules():
        if hasattr(type(module), "can_generate") and module.can_generate():  # type: ignore[operator]
            language_model: Any = module
            is_decoder = language_model.main_input_name == "input_ids" and not language_model.config.is_encoder_decoder
            return module if is_decoder and not language_model.get_input_embeddings().weight.is_meta else None
    return None


def sample_token_ids(model: Any) -> Tensor:
    """[sequence count, length + 1], drawn from the model's own distribution with a private, seeded generator."""
    config, table = model.config.get_text_config(), model.get_input_embeddings().weight
    length = min(_SEQUENCE_LENGTH, getattr(config, "max_position_embeddings", None) or _SEQUENCE_LENGTH)
    generator = torch.Generator().manual_seed(0)
    # Random first tokens vary the topics. Real prompts often begin with the start token, so half of these do.
    token_ids = torch.randint(len(table), (_SEQUENCE_COUNT, 1), generator=generator, device="cpu")
    if isinstance(start_id := getattr(config, "bos_token_id", None), int) and 0 <= start_id < len(table):
        token_ids[::2] = start_id
    cache: dict[str, Any] = {}
    for _ in tqdm(range(length), "Sampling calibration text", unit="token", delay=2, leave=False):
        inputs = token_ids[:, -1:] if cache else token_ids
        output = model(input_ids=inputs.to(table.device), use_cache=True, return_dict=True, **cache)
        cache = next(({key: output[key]} for key in _CACHE_KEYS if key in output), {})
        cumulative = output.logits[:, -1, : len(table)].float().cpu().softmax(-1).cumsum_(-1)
        thresholds = torch.rand(_SEQUENCE_COUNT, 1, generator=generator, dtype=torch.float32, device="cpu")
        next_ids = torch.searchsorted(cumulative, thresholds * cumulative[:, -1:])
        token_ids = torch.cat([token_ids, next_ids.clamp_(max=cumulative.shape[1] - 1)], 1)
    return token_ids.to(table.device)


def measure_output_sensitivities(
    model: Any, slots: Iterable[WeightSlot], token_ids: Tensor
) -> dict[WeightSlot, Tensor]:
    """The squared gradient of the sampled text's likelihood for each output channel, summed over tokens.

    That is the diagonal of the Fisher information: noise of variance v in a channel adds KL divergence in proportion
    to v times its entry.
    """
    sensitivities: dict[WeightSlot, Tensor] = defaultdict(lambda: torch.zeros((), device="cpu"))
    # Differentiating with respect to this term of the embeddings reaches every layer, and no parameter's `.grad`.
    zero_offset = torch.zeros((), device=token_ids.device, requires_grad=True)
    # Backward cannot use the tensors of a model that was loaded under inference_mode.
    tensors = [*model.named_parameters(), *model.named_buffers()]
    copies = {name: tensor.clone() for name, tensor in tensors if tensor.is_inference()}

    def observe(slot: WeightSlot, output: Tensor) -> None:
        def add_gradient(gradient: Tensor) -> None:
            rows = get_feature_rows(slot[0], gradient).float()
            sensitivities[slot] = sensitivities[slot] + rows.square().sum(0).cpu()

        if output.requires_grad:
            output.register_hook(add_gradient)

    with (
        model.get_input_embeddings().register_forward_hook(lambda _, __, output: output + zero_offset),
        observe_weight_calls(slots, observe_output=observe),
        torch.enable_grad(),
    ):
        for batch in token_ids[:_GRADIENT_SEQUENCE_COUNT].split(1):  # backward holds every layer's activations
            inputs = {"input_ids": batch[:, :-1], "use_cache": False, "return_dict": True}
            logits = torch.func.functional_call(model, copies, kwargs=inputs).logits
            loss = F.cross_entropy(logits.flatten(0, 1).float(), batch[:, 1:].flatten(), reduction="sum")
            del logits
            torch.autograd.grad(loss, zero_offset)
    return dict(sensitivities)
