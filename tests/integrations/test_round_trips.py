"""`from_pretrained` with `QLinearConfig`, and `save_pretrained`, in transformers and diffusers."""

import copy
import json
import subprocess
import sys

import diffusers
import pytest
import safetensors.torch
import torch
import transformers
from support import tiny_models
from support.oracle import compute_relative_error
from support.pretrained import (
    DIFFUSERS_MODELS,
    TRANSFORMERS_MODELS,
    assert_same_weights,
    editing_config,
    get_quantized_names,
    make_dit,
    make_gpt2_with_outlier_gain,
    make_mixtral,
    make_unet,
    run_model,
)

import torch_qlinear_xpu as qx
from torch_qlinear_xpu.integrations import saving

MODELS = [*TRANSFORMERS_MODELS, *DIFFUSERS_MODELS]
BOTH_LIBRARIES = [tiny_models.llama, make_dit]


@pytest.mark.parametrize("make_model", MODELS)
@pytest.mark.parametrize(("dtype", "shard_size"), [(torch.float32, "1GB"), (torch.bfloat16, "30KB")])
def test_streaming_equals_quantize_model_and_round_trips(tmp_path, device, make_model, dtype, shard_size):
    model_class = type(source := make_model())
    source.save_pretrained(tmp_path, max_shard_size=shard_size)
    options = {"dtype": dtype, "device_map": device}
    expected = qx.quantize_model(model_class.from_pretrained(tmp_path, **options))
    model = model_class.from_pretrained(tmp_path, quantization_config=qx.QLinearConfig(optimize=False), **options)
    assert get_quantized_names(model)
    assert_same_weights(model, expected)
    assert qx.report(model) == qx.report(expected)

    model.save_pretrained(tmp_path, max_shard_size=shard_size)
    loaded = model_class.from_pretrained(tmp_path, **options)
    assert_same_weights(loaded, expected)
    assert torch.equal(run_model(loaded, device), run_model(model, device))


def test_streaming_applies_norm_gain_and_bias_rules(tmp_path):
    make_gpt2_with_outlier_gain().save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=qx.QLinearConfig())
    assert model.lm_head.weight.quantized.input_factors[3] < 0.5
    assert "transformer.h.0.mlp.c_fc.weight" not in get_quantized_names(model)


@pytest.mark.parametrize(
    "options",
    [
        {"embeddings": False},
        {"skip": ["lm_head"]},
        {"skip": lambda name, _: "mlp" in name},
        {"group_size": 32},
        {"activations": "float"},
    ],
)
def test_options_match_quantize_model(tmp_path, options):
    model = tiny_models.llama()
    model.save_pretrained(tmp_path)
    streamed = type(model).from_pretrained(tmp_path, quantization_config=qx.QLinearConfig(**options))
    assert_same_weights(streamed, qx.quantize_model(model, **options))
    streamed.save_pretrained(tmp_path)
    assert_same_weights(type(model).from_pretrained(tmp_path), model)


@pytest.mark.parametrize("is_equal", [False, True])
def test_checkpoint_decides_whether_head_is_tied(tmp_path, is_equal):
    """flan-t5 has its own head, although its config ties it."""
    model = tiny_models.llama()
    model.save_pretrained(tmp_path)
    tensors = safetensors.torch.load_file(tmp_path / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"] * (1 if is_equal else -1)
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    expected = qx.quantize_model(type(model).from_pretrained(tmp_path))
    streamed = type(model).from_pretrained(tmp_path, quantization_config=qx.QLinearConfig())
    assert_same_weights(streamed, expected)
    streamed.save_pretrained(tmp_path)
    assert_same_weights(type(model).from_pretrained(tmp_path), expected)


@pytest.mark.parametrize("make_model", [*BOTH_LIBRARIES, make_mixtral])
@pytest.mark.parametrize("shard_sizes", [("1GB", "20KB"), ("20KB", "1GB")])
def test_plain_quantize_model_replaces_its_source_directory(tmp_path, make_model, shard_sizes):
    model_class = type(source := make_model())
    source.save_pretrained(tmp_path, max_shard_size=shard_sizes[0])
    float_files = {path.name for path in tmp_path.glob("*.safetensors*")}
    model = qx.quantize_model(model_class.from_pretrained(tmp_path))
    expected = run_model(model)
    model.save_pretrained(tmp_path, max_shard_size=shard_sizes[1])
    assert float_files.isdisjoint(path.name for path in tmp_path.iterdir())
    assert_same_weights(model_class.from_pretrained(tmp_path), model)
    assert torch.equal(run_model(model), expected) and not hasattr(model.config, "quantization_config")
    assert json.loads((tmp_path / "config.json").read_text())["quantization_config"]["format_version"] == 2


def test_round_trip_after_load_model_stores_tied_weight_once(tmp_path):
    model = qx.quantize_model(tiny_models.llama(), bits=4)
    qx.save_model(model, tmp_path / "native.safetensors")
    qx.load_model(tiny_models.llama(), tmp_path / "native.safetensors").save_pretrained(tmp_path / "saved")
    assert_same_weights(type(model).from_pretrained(tmp_path / "saved"), model)
    tensors = safetensors.torch.load_file(tmp_path / "saved/model.safetensors")
    assert not [name for name in tensors if name.startswith("lm_head")]
    other = qx.quantize_model(tiny_models.llama(), bits=4)
    other.load_state_dict(tensors, strict=False)
    assert_same_weights(other, model)


@pytest.mark.parametrize("make_model", [*BOTH_LIBRARIES, make_mixtral])
def test_dequantized_model_saves_as_float(tmp_path, make_model):
    model_class = type(model := qx.quantize_model(make_model()))
    model.save_pretrained(tmp_path)
    restored = qx.dequantize_model(model_class.from_pretrained(tmp_path))
    assert not getattr(restored, "is_quantized", False) and not hasattr(restored, "hf_quantizer")
    restored.save_pretrained(tmp_path, max_shard_size="50KB")
    assert "qlinear" not in (tmp_path / "config.json").read_text().replace(str(tmp_path), "")
    assert_same_weights(model_class.from_pretrained(tmp_path), qx.dequantize_model(model))


def test_other_class_loads_saved_directory(tmp_path):
    model = qx.quantize_model(tiny_models.llama())
    model.save_pretrained(tmp_path)
    assert_same_weights(transformers.AutoModel.from_pretrained(tmp_path), model.model)
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    assert_same_weights(classifier.model, model.model)
    assert classifier.score.weight.requires_grad


def test_sentence_transformers_round_trip(tmp_path):
    from sentence_transformers import SentenceTransformer

    name, sentences = "sentence-transformers/all-MiniLM-L6-v2", ["The ferry leaves at dawn.", "Bread needs flour."]
    model = SentenceTransformer(name, device="cpu", model_kwargs={"quantization_config": qx.QLinearConfig()})
    float_model = SentenceTransformer(name, device="cpu")
    expected = model.encode(sentences, convert_to_tensor=True)
    assert compute_relative_error(expected, float_model.encode(sentences, convert_to_tensor=True)) < 0.04
    assert qx.report(model).total_bytes < 0.27 * qx.report(float_model).total_bytes
    model.save(str(tmp_path))
    assert torch.equal(
        SentenceTransformer(str(tmp_path), device="cpu").encode(sentences, convert_to_tensor=True), expected
    )


def test_transformers_pipeline_round_trip(tmp_path):
    name, options = "sentence-transformers/all-MiniLM-L6-v2", {"quantization_config": qx.QLinearConfig()}
    pipeline = transformers.pipeline("feature-extraction", name, model_kwargs=options, device="cpu")
    pipeline.save_pretrained(tmp_path)
    assert "quantization_config" not in (tmp_path / "tokenizer_config.json").read_text()
    loaded = transformers.pipeline("feature-extraction", str(tmp_path), device="cpu")
    assert get_quantized_names(loaded.model) and loaded("A ferry.") == pipeline("A ferry.")


def test_transformers_image_pipeline_round_trip(tmp_path):
    config = transformers.ViTConfig(hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32)
    transformers.ViTForImageClassification(config).save_pretrained(tmp_path)
    transformers.ViTImageProcessorPil().save_pretrained(tmp_path)
    options = {"quantization_config": qx.QLinearConfig()}
    pipeline = transformers.pipeline("image-classification", str(tmp_path), model_kwargs=options, device="cpu")
    pipeline.save_pretrained(tmp_path)
    assert_same_weights(
        transformers.pipeline("image-classification", str(tmp_path), device="cpu").model, pipeline.model
    )


def test_diffusers_pipeline_round_trip(tmp_path):
    def generate(pipeline):
        pipeline.set_progress_bar_config(disable=True)
        prompt, generator = torch.arange(120.0).cos().view(1, 5, 24), torch.Generator().manual_seed(0)
        options = {"num_inference_steps": 2, "guidance_scale": 1, "output_type": "pt", "generator": generator}
        return pipeline(prompt_embeds=prompt, **options).images

    text_config = transformers.CLIPTextConfig(
        hidden_size=24, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
    )
    absent = {"tokenizer": None, "safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    float_pipeline = diffusers.StableDiffusionPipeline(
        diffusers.AutoencoderKL().eval(),
        transformers.CLIPTextModel(text_config),
        unet=make_unet(),
        scheduler=scheduler,
        **absent,
    )
    float_pipeline.save_pretrained(tmp_path)
    components = ("unet", "text_encoder", "vae")
    config = diffusers.PipelineQuantizationConfig(quant_mapping=dict.fromkeys(components, qx.QLinearConfig()))
    pipeline = diffusers.DiffusionPipeline.from_pretrained(tmp_path, quantization_config=config, **absent)
    assert all(get_quantized_names(getattr(pipeline, name)) for name in components)
    assert compute_relative_error(generate(pipeline), generate(float_pipeline)) < 0.02
    pipeline.save_pretrained(tmp_path)
    assert torch.equal(generate(diffusers.DiffusionPipeline.from_pretrained(tmp_path, **absent)), generate(pipeline))


LOAD_WITHOUT_PACKAGE = """
import sys, diffusers, pytest, transformers
llama, dit, float_directory = sys.argv[1:]
with pytest.raises(ValueError, match="import torch_qlinear_xpu"):
    transformers.AutoModelForCausalLM.from_pretrained(llama, ignore_mismatched_sizes=True)
with pytest.raises(RuntimeError, match="mismatched"):
    transformers.AutoModel.from_pretrained(llama, config=transformers.AutoConfig.from_pretrained(float_directory))
with pytest.raises(ValueError, match="qlinear_xpu"):
    diffusers.PixArtTransformer2DModel.from_pretrained(dit)
import torch_qlinear_xpu as qx
assert isinstance(transformers.AutoModelForCausalLM.from_pretrained(llama).lm_head, qx.QLinear)
assert isinstance(diffusers.PixArtTransformer2DModel.from_pretrained(dit).proj_out, qx.QLinear)
"""


def test_loading_raises_until_this_package_is_imported(tmp_path):
    directories = [tmp_path / name for name in ("llama", "dit", "float")]
    models = [qx.quantize_model(tiny_models.llama()), qx.quantize_model(make_dit()), tiny_models.llama()]
    for model, directory in zip(models, directories, strict=True):
        model.save_pretrained(directory)
    subprocess.run([sys.executable, "-c", LOAD_WITHOUT_PACKAGE, *directories], check=True)


def edit_tensors(directory, edit):
    (path,) = directory.glob("*.safetensors")
    tensors = {name: tensor.clone() for name, tensor in safetensors.torch.load_file(path).items()}
    edit(tensors, next(name for name in tensors if name.endswith("weight_int8")).removesuffix("weight_int8"))
    safetensors.torch.save_file(tensors, path, {"format": "pt"})


TENSOR_FAULTS = {
    "weight_scale is missing": lambda tensors, prefix: tensors.pop(f"{prefix}weight_scale"),
    "weight_int8 is missing": lambda tensors, prefix: tensors.pop(f"{prefix}weight_int8"),
    "checksum does not match": lambda tensors, prefix: tensors.pop(f"{prefix}weight_row_sum"),
    "damaged": lambda tensors, prefix: tensors[f"{prefix}weight_int8"][0].neg_(),
    "accepted: torch.int8": lambda tensors, prefix: tensors.update({f"{prefix}weight_int8": torch.ones(3)}),
    "missing tensor": lambda tensors, prefix: [tensors.pop(name) for name in list(tensors) if name.startswith(prefix)],
}


@pytest.mark.parametrize("make_model", BOTH_LIBRARIES)
@pytest.mark.parametrize("message", TENSOR_FAULTS)
def test_damaged_tensors_are_refused(tmp_path, make_model, message):
    (model := qx.quantize_model(make_model())).save_pretrained(tmp_path)
    edit_tensors(tmp_path, TENSOR_FAULTS[message])
    with pytest.raises(ValueError, match=message):
        type(model).from_pretrained(tmp_path)


CONFIG_FAULTS = {
    "format_version 3": lambda config: config["quantization_config"].update(format_version=3),
    "bits is 5": lambda config: config["quantization_config"].update(bits=5),
    "has 'colour'": lambda config: config["quantization_config"].update(colour=1),
    r"down_proj.*128\]; accepted: .*96\]": lambda config: config.update(intermediate_size=96),
    "missing tensor 'model.layers.2": lambda config: config.update(num_hidden_layers=3),
    "missing tensor 'lm_head": lambda config: config.update(tie_word_embeddings=False),
}


@pytest.mark.parametrize("message", CONFIG_FAULTS)
def test_mismatched_config_is_refused(tmp_path, message):
    qx.quantize_model(tiny_models.llama()).save_pretrained(tmp_path)
    with editing_config(tmp_path) as config:
        CONFIG_FAULTS[message](config)
    with pytest.raises(ValueError, match=message):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


def test_float_checkpoint_of_another_shape_is_refused(tmp_path):
    tiny_models.llama().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"down_proj.weight has shape \[64, 128\]; accepted .*\[64, 96\]"):
        transformers.AutoModel.from_pretrained(tmp_path, intermediate_size=96, quantization_config=qx.QLinearConfig())


@pytest.mark.parametrize("make_model", BOTH_LIBRARIES)
def test_failed_save_changes_nothing(tmp_path, monkeypatch, make_model):
    def fail(*_):
        raise OSError("no space")

    (model := make_model()).save_pretrained(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    monkeypatch.setattr(saving, "write_safetensors", fail)
    with pytest.raises(OSError, match="no space"):
        qx.quantize_model(model).save_pretrained(tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("options", [{"bits": 3}, {"embeddings": "no"}, {"optimize": 1}, {"skip": 3}, {"skip": [3]}])
def test_invalid_option_is_refused(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} is .*accepted"):
        qx.QLinearConfig(**options)


def test_loaded_model_can_be_copied(tmp_path):
    tiny_models.llama().save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=qx.QLinearConfig())
    assert_same_weights(copy.deepcopy(model), model)
