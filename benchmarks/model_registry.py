"""Pretrained models, real text for them, and each contender's quantizer."""

import copy
import functools
from pydoc_data.topics import topics

import torch
import transformers
from torchao import quantization as ao
lazy from matplotlib import cbook, image

import torch_qlinear_xpu as qx

MODELS = {
    "MiniLM-L6": ("sentence-transformers/all-MiniLM-L6-v2", transformers.AutoModel),
    "BERT-base": ("google-bert/bert-base-uncased", transformers.AutoModel),
    "MiniLM-L6 reranker": ("cross-encoder/ms-marco-MiniLM-L6-v2", transformers.AutoModelForSequenceClassification),
    "DistilBERT SST-2": (
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        transformers.AutoModelForSequenceClassification,
    ),
    "GPT-2": ("openai-community/gpt2", transformers.AutoModelForCausalLM),
    "SmolLM2-135M": ("HuggingFaceTB/SmolLM2-135M-Instruct", transformers.AutoModelForCausalLM),
    "flan-t5-small": ("google/flan-t5-small", transformers.AutoModelForSeq2SeqLM),
    "ViT-base": ("google/vit-base-patch16-224", transformers.AutoModelForImageClassification),
    "whisper-tiny": ("openai/whisper-tiny", transformers.AutoModelForSpeechSeq2Seq),
}
# The Python language reference, which the standard library ships.
TEXT = " ".join(" ".join(topics.values()).split())[:100_000]


def load_model(name):
    repository, loader = MODELS[name]
    return loader.from_pretrained(repository, dtype=torch.float32).eval()


@functools.cache
def _tokenize_text(name):
    return torch.tensor(transformers.AutoTokenizer.from_pretrained(MODELS[name][0])(TEXT, verbose=False)["input_ids"])


def get_tokens(name, batch, length):
    return _tokenize_text(name)[: batch * length].view(batch, length)


def _make_images(count):
    """Crops of the photograph that matplotlib ships."""
    photo = torch.tensor(image.imread(cbook.get_sample_data("grace_hopper.jpg"))).permute(2, 0, 1) / 127.5 - 1
    crops = [photo[None, :, 10 * i : 10 * i + 512 - 20 * i, 5 * i : 512 - 15 * i] for i in range(count)]
    return torch.cat([torch.nn.functional.interpolate(crop, (224, 224), mode="bilinear") for crop in crops])


def _make_audio_features(count):
    """Synthetic: gliding harmonics in noise, since no package here ships speech."""
    t = torch.arange(160_000) / 16_000
    phase = [2 * torch.pi * (100 + 15 * i) * (t + 0.05 * (3 * t).sin()) for i in range(count)]
    waves = [
        sum((k * p).sin() / k for k in range(1, 12)) * (5 * t).sin().relu() / 9 + torch.randn(len(t)) / 300
        for p in phase
    ]
    extractor = transformers.AutoFeatureExtractor.from_pretrained(MODELS["whisper-tiny"][0])
    return extractor([wave.numpy() for wave in waves], sampling_rate=16_000, return_tensors="pt")["input_features"]


def make_inputs(name, batch, length):
    """Keyword arguments for the model."""
    if name == "ViT-base":
        return {"pixel_values": _make_images(batch)}
    ids = get_tokens(name, batch, length)
    if name == "whisper-tiny":
        return {"input_features": _make_audio_features(batch), "decoder_input_ids": ids}
    return (
        {"input_ids": ids, "decoder_input_ids": ids.roll(1, 1).index_fill(1, torch.tensor(0), 0)}
        if "t5" in name
        else {"input_ids": ids}
    )


class FirstOutput(torch.nn.Module):
    """A model as a function from tensors to its hidden states or logits."""

    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, list(names)
        self.options = {"use_cache": False} if model.can_generate() else {}

    def forward(self, *tensors):
        return self.model(**dict(zip(self.names, tensors, strict=True)), **self.options)[0]


def quantize_with_qlinear(model, **options):
    return qx.quantize_model(copy.deepcopy(model), **options)


def quantize_with_torchao(model):
    ao.quantize_(model := copy.deepcopy(model), ao.Int8DynamicActivationInt8WeightConfig(set_inductor_config=False))
    return model


def quantize_dynamic(model):
    torch.backends.quantized.engine = "x86"
    return torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear})


def compute_cosine_distance(actual, expected):
    """1 − cosine"""
    return 1 - float(
        torch.cosine_similarity(torch.as_tensor(actual).double().flatten(), expected.double().flatten(), 0)
    )


def compute_errors(calls):
    """Each contender's 1 − cosine to the output of the contender "float32"."""
    outputs = {label: call() for label, call in calls.items()}
    return {label: abs(compute_cosine_distance(output, outputs["float32"])) for label, output in outputs.items()}
