"""Prefill and decoding through `model.generate`, beside llama.cpp and OpenVINO GenAI in alternating rounds.

python -m benchmarks.generation LLAMA_CPP_SOURCE LLAMA_CPP_BINARIES [--cases MODEL,BITS,CONTEXT,BATCH ...]

MODEL is a size of SmolLM2, or 3B for random int8 weights. Prints Markdown, and saves generation.json for the chart.

llama.cpp runs Q8_0 or Q4_0 in llama-batched-bench, without sampling or a Python caller. OpenVINO GenAI runs SmolLM2 at
8 bits and batch 1, in a default LLMPipeline that reports its own times. Its model comes from
`optimum-cli export openvino --weight-format int8`, which decodes faster than the Q8_0 file does in that pipeline.
"""

import argparse
import copy
import time
from functools import cache, partial
from pathlib import Path
from statistics import median

import torch

import torch_qlinear_xpu as qx
from torch_qlinear_xpu.cli.timing import print_table
from torch_qlinear_xpu.cli.token_timer import time_generation

from . import llama_cpp_peer, openvino_peer, random_llama
from .common import CACHE, ROUND_COUNT, format_number, start_benchmark
from .four_bit_accuracy import ModelFiles
from .results import OURS, compute_speedup, save_results

CASES = [
    *(f"{size},{bits},256,1" for size in ("135M", "360M") for bits in (8, 4)),
    *(f"{size},8,{shape}" for size in ("135M", "360M") for shape in ("4096,1", "256,8")),
    "3B,8,32,1",
]
CONTENDERS = [OURS, "llama.cpp", "OpenVINO GenAI"]
PHASES = ["prefill", "decode"]


def load_models(size, bits, arguments):
    """(our model in bfloat16, the path of llama.cpp's file, OpenVINO's directory or None)"""
    if size == "3B":
        path = arguments.output_directory / "3B-Q8_0.gguf"
        if not path.exists():
            random_llama.write_gguf(path)
        return random_llama.make_quantized_model(), path, None
    files = ModelFiles(size, arguments)
    if bits == 4:
        model = qx.load_model(copy.deepcopy(files.model), files.get_path("ours4")).bfloat16()
        return model, files.get_path("Q4_0"), None
    directory = CACHE / "generation" / f"{size}-openvino"
    if not directory.exists():
        openvino_peer.export_language_model(arguments.optimum_cli, files.repository, directory)
    return qx.from_pretrained(files.repository, optimize=False), files.get_path("Q8_0"), directory


def measure_rates(model, context_length, batch_size, token_count):
    timer = time_generation(model, torch.randint(100, 30000, (batch_size, context_length)), token_count + 1)
    return timer.prefill_rate, timer.decode_rate


def measure_case(model, gguf_path, openvino_directory, context_length, batch_size, arguments):
    """{phase: {contender: median tokens per second}}"""
    sizes = context_length, batch_size, arguments.tokens
    calls = {
        OURS: partial(measure_rates, model, *sizes),
        "llama.cpp": partial(llama_cpp_peer.measure_rates, arguments.binaries, gguf_path, *sizes),
    }
    if openvino_directory and batch_size == 1:
        calls |= openvino_peer.create_generation_contender(openvino_directory, context_length, arguments.tokens)
    rounds = [{name: call() for name, call in calls.items()} for _ in range(arguments.rounds)]
    return {
        phase: {name: median(rates[name][index] for rates in rounds) for name in calls}
        for index, phase in enumerate(PHASES)
    }


def parse_arguments():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("source", type=Path, help="the directory of convert_hf_to_gguf.py")
    parser.add_argument("binaries", type=Path, help="the directory of llama-quantize and llama-batched-bench")
    parser.add_argument("--cases", nargs="+", default=CASES)
    parser.add_argument("--output-directory", type=Path, default=CACHE / "four_bit")
    parser.add_argument(
        "--optimum-cli", default="optimum-cli", help="its path in an environment of requirements-benchmark-export.txt"
    )
    for name, default in (("--threads", 2), ("--rounds", ROUND_COUNT), ("--tokens", 32)):
        parser.add_argument(name, type=int, default=default)
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    arguments.output_directory.mkdir(parents=True, exist_ok=True)
    start_benchmark(arguments.threads)

    @cache
    def prepare_models(size, bits):
        model, *peer_paths = load_models(size, bits, arguments)
        start = time.perf_counter()
        measure_rates(qx.optimize_model(model), context_length=8, batch_size=1, token_count=1)
        print(f"{size}, {bits} bits: optimize_model and the first call took {time.perf_counter() - start:.1f} s")
        return model, *peer_paths

    rows = []
    for size, *numbers in (case.split(",") for case in arguments.cases):
        bits, context_length, batch_size = map(int, numbers)
        label = f"{size} {bits}-bit {batch_size} × {context_length}"
        for phase, rates in measure_case(*prepare_models(size, bits), context_length, batch_size, arguments).items():
            save_results("generation", {f"{label} {phase}": rates})
            cells = [format_number(rates[name]) if name in rates else "" for name in CONTENDERS]
            rows.append([label, phase, *cells, f"{compute_speedup(rates):.2f}"])
    print("\n### Generation, tokens per second\n")
    print_table(["model, batch × context", "phase", *CONTENDERS, "ours ÷ fastest peer"], rows)


if __name__ == "__main__":
    main()
