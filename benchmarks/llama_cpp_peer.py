"""llama.cpp as a contender for generation."""

import json
import subprocess

import torch


def measure_rates(binary_directory, path, context_length, batch_size, token_count):
    """(prefill, decode) in tokens per second"""
    options = {"-m": path, "-t": torch.get_num_threads(), "-npp": context_length, "-ntg": token_count}
    options |= {"-npl": batch_size, "-c": batch_size * (context_length + 256), "--output-format": "jsonl"}
    command = [binary_directory / "llama-batched-bench", *(str(each) for pair in options.items() for each in pair)]
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    result = json.loads(output[output.index("{") : output.index("}") + 1])
    return result["speed_pp"], result["speed_tg"]
