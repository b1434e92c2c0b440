"""Streams a language model's reply, then prints its speed."""

import argparse
import sys
from collections.abc import Iterator
from typing import Any

import torch
lazy import transformers

from .model_arguments import add_model_arguments, get_device_map, load_quantized_model
from .token_timer import TokenTimer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("prompt", nargs="?", help="without it, each line of standard input is a turn of one chat")
    parser.add_argument("--device", default="cpu", help="cpu (the default) or xpu")
    parser.add_argument("--max-new-tokens", type=int, default=512, help="of each reply (default: 512)")


class Chat:
    def __init__(self, model: Any, tokenizer: Any) -> None:
        self._model, self._tokenizer = model, tokenizer
        self._messages: list[dict[str, str]] = []

    def _encode_prompt(self, prompt: str) -> Any:
        if not self._tokenizer.chat_template:
            return self._tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
        self._messages.append({"role": "user", "content": prompt})
        return self._tokenizer.apply_chat_template(self._messages, add_generation_prompt=True, return_tensors="pt")

    def print_reply(self, prompt: str, max_new_tokens: int) -> None:
        inputs = self._encode_prompt(prompt).to(self._model.device)
        length = inputs["input_ids"].shape[1]
        max_length = getattr(self._model.config.get_text_config(), "max_position_embeddings", None) or sys.maxsize
        if not 0 < length < max_length:
            raise ValueError(f"the prompt has {length} tokens; accepted: 1 to {max_length - 1}")
        timer = TokenTimer(transformers.TextStreamer(self._tokenizer, skip_prompt=True, skip_special_tokens=True))
        tokens = self._model.generate(
            **inputs, max_new_tokens=min(max_new_tokens, max_length - length), num_beams=1, streamer=timer
        )
        reply = self._tokenizer.decode(tokens[0, length:], skip_special_tokens=True)
        self._messages.append({"role": "assistant", "content": reply})
        rate = timer.decode_rate if timer.new_token_count > 1 else timer.prefill_rate / length
        print(f"[{timer.new_token_count} tokens, {rate:.1f} tokens per second]", flush=True)


def _read_prompts() -> Iterator[str]:
    while True:
        try:
            line = input("> ")
        except EOFError:
            return print()
        if line.strip():
            yield line


def _load_chat(name: str, bits: int | None, device_name: str) -> Chat:
    device = torch.device(device_name)
    if not torch.get_device_module(device).is_available():
        raise ValueError(f"--device is {device_name}, which this torch cannot find; `check` lists the devices")
    if (config := transformers.AutoConfig.from_pretrained(name)).is_encoder_decoder:
        raise ValueError(f"{config.model_type} is an encoder-decoder; accepted: a causal language model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = load_quantized_model(name, bits, device_map=get_device_map(device))
    if not model.can_generate():
        raise ValueError(f"{type(model).__name__} does not generate text; accepted: a causal language model")
    return Chat(model, tokenizer)


def run(model: str, prompt: str | None, bits: int | None, device: str, max_new_tokens: int) -> int:
    if max_new_tokens < 1:
        sys.exit(f"--max-new-tokens is {max_new_tokens}; accepted: 1 or more")
    try:
        chat = _load_chat(model, bits, device)
        for text in _read_prompts() if prompt is None else [prompt]:
            chat.print_reply(text, max_new_tokens)
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        sys.exit(f"cannot generate with {model}: {error}")
    except KeyboardInterrupt:
        return 130
    return 0
