"""python -m benchmarks [section ...]; with none, the default sections. Prints Markdown.

BENCHMARK_ROUNDS sets the round count of models, compiled_models and embeddings.
BENCHMARK_ROWS, a regular expression, selects rows of the first two.
"""

import argparse
import importlib

import torch

from .common import start_benchmark

SECTIONS = [
    "product",
    "real_products",
    "layers",
    "experts",
    "conversions",
    "models",
    "embeddings",
    "eager",
    "pt2e",
    "compile_time",
    "scaling",
    "accuracy",
]
OPTIONAL_SECTIONS = ["compiled_models", "chart", "compilers", "function_errors", "xpu_host_cost"]

parser = argparse.ArgumentParser(usage=__doc__)
parser.add_argument("sections", nargs="*", help=f"{', '.join(SECTIONS)}; or {', '.join(OPTIONAL_SECTIONS)}")
parser.add_argument("--threads", type=int, default=2)
arguments = parser.parse_args()

start_benchmark(arguments.threads)
for section in arguments.sections or SECTIONS:
    torch.manual_seed(0)
    with torch.no_grad():
        importlib.import_module(f"benchmarks.{section}").run()
