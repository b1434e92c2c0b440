"""KL divergence to float32 and file size of `bits=4`, beside llama.cpp's 4-bit types. Prints Markdown.

python -m benchmarks.four_bit_accuracy LLAMA_CPP_SOURCE LLAMA_CPP_BINARIES

Files that are already in the output directory are measured again, but not made again.
"""

import argparse
import copy
import inspect
import math
import subprocess
import sys
import textwrap
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
import transformers
from transformers.modeling_gguf_pytorch_utils import load_gguf_checkpoint

import torch_qlinear_xpu as qx
from torch_qlinear_xpu.checkpoints.importers.gguf_model import load_gguf_model
from torch_qlinear_xpu.cli.timing import print_table
from torch_qlinear_xpu.quantization.self_calibration import sample_token_ids

from .common import CACHE, ROOT

SEQUENCE_LENGTH = 256
CONTENDERS = ["ours4", "Q4_0", "Q4_K_M", "Q4_0-imatrix", "Q4_K_M-imatrix"]


def make_evaluation_tokens(tokenizer):
    """Reference prose and source code, unlike the sampled calibration text; then a license that the models recite."""
    prose = [" ".join(topics[name].split()) for name in ("execmodel", "import", "specialnames")]
    license_text = " ".join((ROOT / "LICENSE").read_text().split())
    texts = [*prose, inspect.getsource(textwrap.TextWrapper._wrap_chunks), license_text]
    return [tokenizer(text[:4000], return_tensors="pt").input_ids[:, :SEQUENCE_LENGTH] for text in texts]


def compute_log_probabilities(model, sequences):
    return torch.cat([model(tokens, use_cache=False).logits[0, :-1].log_softmax(-1) for tokens in sequences])


def compute_divergence(actual, expected):
    return float(F.kl_div(actual, expected, reduction="batchmean", log_target=True))


class ModelFiles:
    """Makes one model's quantized files on demand."""

    def __init__(self, size, arguments):
        self.size, self.arguments = size, arguments
        self.repository = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
        self.model = transformers.AutoModelForCausalLM.from_pretrained(self.repository, dtype=torch.float32)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(self.repository)

    def get_path(self, name):
        suffix = {"ours4": "safetensors", "calibration": "txt"}.get(name, "gguf")
        path = self.arguments.output_directory / f"{self.size}-{name}.{suffix}"
        if not path.exists():
            self._write_file(name, path)
        return path

    def _run_tool(self, name, *options):
        subprocess.run([self.arguments.binaries / name, *options], check=True, capture_output=True)

    def _write_file(self, name, path):
        if name == "ours4":
            model, start, cpu_start = copy.deepcopy(self.model), time.perf_counter(), time.process_time()
            qx.quantize_model(model, bits=4)
            print(f"Quantized in {time.perf_counter() - start:.0f} s ({time.process_time() - cpu_start:.0f} s of CPU).")
            qx.save_model(model, path)
        elif name == "F16":
            directory = Path(transformers.utils.cached_file(self.repository, "config.json")).parent
            command = [sys.executable, self.arguments.source / "convert_hf_to_gguf.py", directory, "--outtype", "f16"]
            subprocess.run([*command, "--outfile", path], check=True, capture_output=True)
        elif name == "calibration":  # the text that bits=4 calibrates on
            token_ids = sample_token_ids(qx.quantize_model(copy.deepcopy(self.model)))
            path.write_text("\n".join(self.tokenizer.batch_decode(token_ids)))
        elif name == "importance":
            inputs = ["-m", self.get_path("Q8_0"), "-f", self.get_path("calibration")]
            self._run_tool("llama-imatrix", *inputs, "-o", path, "--no-ppl", "--parse-special")
        else:
            type_name, _, variant = name.partition("-")
            options = ["--imatrix", self.get_path("importance")] if variant else []
            self._run_tool("llama-quantize", *options, self.get_path("F16"), path, type_name)

    def load_contender(self, name):
        """Ours runs on its kernels. GGUF weights are dequantized, which spares them any activation rounding."""
        model, path = copy.deepcopy(self.model), self.get_path(name)
        if name == "ours4":
            return qx.load_model(model, path)
        model.load_state_dict(load_gguf_checkpoint(path, True, model)["tensors"], strict=False)
        return model


def measure_contenders(files, contenders):
    sequences = make_evaluation_tokens(files.tokenizer)
    labels = torch.cat([tokens[0, 1:] for tokens in sequences[:-1]])
    text, recited = slice(len(labels)), slice(len(labels), None)
    expected = compute_log_probabilities(files.model, sequences)
    for name in contenders:
        actual, path = compute_log_probabilities(files.load_contender(name), sequences), files.get_path(name)
        perplexity_change = math.expm1(F.nll_loss(actual[text], labels) - F.nll_loss(expected[text], labels))
        import_divergence = ""
        if name in ("Q4_0", "Q4_K_M"):
            imported = compute_log_probabilities(load_gguf_model(path.parent, path.name), sequences)
            import_divergence = f"{compute_divergence(imported, actual):.4f}"
        divergences = [f"{compute_divergence(actual[part], expected[part]):.3f}" for part in (text, recited)]
        yield [name, f"{path.stat().st_size / 1e6:.1f}", *divergences, f"{perplexity_change:+.1%}", import_divergence]


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("source", type=Path, help="the directory of convert_hf_to_gguf.py")
    parser.add_argument("binaries", type=Path, help="the directory of llama-quantize and llama-imatrix")
    parser.add_argument("--sizes", nargs="+", default=["135M", "360M"])
    parser.add_argument("--contenders", nargs="+", default=CONTENDERS)
    parser.add_argument("--output-directory", type=Path, default=CACHE / "four_bit")
    arguments = parser.parse_args()
    arguments.output_directory.mkdir(parents=True, exist_ok=True)
    for size in arguments.sizes:
        print(f"### SmolLM2-{size}-Instruct\n")
        with torch.no_grad():
            rows = list(measure_contenders(ModelFiles(size, arguments), arguments.contenders))
        print_table(["weights", "MB", "KL", "KL, recited", "perplexity", "KL of the import"], rows)


if __name__ == "__main__":
    main()
