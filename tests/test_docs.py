"""Runs the Python examples of each page, in order, in one namespace."""

import re
from pathlib import Path

import pytest
import torch
import transformers
from support.gguf_files import write_llama_gguf_file
from support.imported_checkpoints import write_imported_checkpoint

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]}
EXAMPLES = {name: re.findall(r"```python\n(.*?)```", path.read_text(), re.S) for name, path in PAGES.items()}
SEPARATELY_TESTED_PAGES = {"intel-gpus.md", "quantized-checkpoints.md"}
# page: code that checks, after its examples, what its prose says about them
POSTCONDITIONS = {
    "embeddings.md": """
reloaded = SentenceTransformer("minilm-int8")
assert (reloaded.encode(documents) == encoder.encode(documents)).all()
for each in (encoder, reloaded, reranker, model):
    assert {block.details for block in qx.report(each).blocks} == {"planned"}
""",
    "lora.md": """
with torch.no_grad():
    base_loss, merged_loss = (m(**batch, labels=batch["input_ids"]).loss for m in (qx.from_pretrained(name), merged))
assert merged_loss < base_loss and {block.details for block in qx.report(merged).blocks} == {"planned"}
""",
}


@pytest.mark.parametrize("page", [name for name in PAGES if EXAMPLES[name] and name not in SEPARATELY_TESTED_PAGES])
def test_examples(run_examples, page):
    run_examples([*EXAMPLES[page], POSTCONDITIONS.get(page, "")], page)


def test_intel_gpu_examples(run_examples, device):
    """The page's examples select `xpu` only if that device exists."""
    run_examples(EXAMPLES["intel-gpus.md"], "intel-gpus.md")


def test_downloaded_checkpoint_examples(run_examples, tmp_path, capsys):
    """Writes the two checkpoints that the reader is assumed to have downloaded."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    gptq_directory, gguf_directory = tmp_path / "downloads/smollm2-gptq", tmp_path / "downloads/smollm2-gguf"
    write_imported_checkpoint(gptq_directory, model, "gptq")
    tokenizer.save_pretrained(gptq_directory)
    gguf_directory.mkdir()
    write_llama_gguf_file(gguf_directory / "model-q8_0.gguf", model, tokenizer)
    run_examples(EXAMPLES["quantized-checkpoints.md"], "quantized-checkpoints.md")
    assert capsys.readouterr().out.count("The capital of France is Paris") == 2


def get_anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_link_targets_exist(page):
    broken_links = []
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        path = PAGES[page].parent / (target or page)
        if not path.exists() or (anchor and anchor not in get_anchors(path)):
            broken_links.append(f"{target}#{anchor}")
    assert broken_links == []
