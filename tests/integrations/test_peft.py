"""LoRA on a quantized base, in PEFT itself, transformers and diffusers."""

import copy

import peft
import pytest
import torch
import transformers
from support import tiny_models
from support.oracle import compute_relative_error
from support.pretrained import (
    assert_same_weights,
    get_quantized_names,
    make_mixtral,
    make_unet,
    make_untied_llama,
    run_model,
)
from support.tiny_models import tokens

import torch_qlinear_xpu as qx


def make_lora_config(model, **options):
    is_gpt2 = isinstance(model, transformers.GPT2PreTrainedModel)
    defaults = {"r": 4, "target_modules": "all-linear", "fan_in_fan_out": is_gpt2}
    return peft.LoraConfig(**defaults | options)


@torch.no_grad()
def randomize_adapter(model, deviation=0.02):
    for name, parameter in model.named_parameters():
        if "lora_B" in name or "lora_embedding_A" in name:
            parameter.normal_(0, deviation)
    return model.eval()


def train(model, device, step_count=25):
    """Returns the first and the last loss."""
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-2)
    batch, losses = tokens().to(device), []
    for _ in range(step_count):
        optimizer.zero_grad()
        losses.append(model(input_ids=batch, labels=batch).loss)
        losses[-1].backward()
        optimizer.step()
    return losses[0].item(), losses[-1].item()


@pytest.mark.parametrize("make_model", [tiny_models.llama, tiny_models.gpt2])
def test_training_lowers_loss_as_on_float_base(device, make_model):
    float_base, results = make_model().to(device), []
    for base in (qx.quantize_model(copy.deepcopy(float_base)), float_base):
        torch.manual_seed(1)
        results.append(train(peft.get_peft_model(base, make_lora_config(base)).eval(), device))
    (first, last), (float_first, float_last) = results
    assert float_last < 0.9 * float_first
    assert first - last == pytest.approx(float_first - float_last, rel=0.05)


@pytest.mark.parametrize(
    ("make_model", "options"),
    [
        (tiny_models.llama, {}),
        (tiny_models.llama, {"use_dora": True}),
        (tiny_models.gpt2, {}),
        (tiny_models.bert, {"target_modules": ["query", "value", "dense"]}),
        (make_mixtral, {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "down_proj"]}),
        (make_unet, {"target_modules": ["to_q", "proj_in", "proj_out"]}),
    ],
)
def test_adapter_of_float_base_loads_merges_and_unmerges(tmp_path, device, make_model, options):
    base = make_model()
    quantized = qx.quantize_model(copy.deepcopy(base))
    original = copy.deepcopy(quantized)
    float_model = randomize_adapter(peft.get_peft_model(base, make_lora_config(base, **options)), 0.1)
    float_model.save_pretrained(tmp_path)
    expected = run_model(float_model)
    assert compute_relative_error(run_model(original), expected) > 0.06

    model = peft.PeftModel.from_pretrained(quantized.to(device), tmp_path, torch_device=device)
    unmerged = run_model(model, device)
    assert compute_relative_error(unmerged, expected) < 0.03
    model.merge_adapter()
    assert compute_relative_error(run_model(model, device), expected) < 0.03
    model.unmerge_adapter()
    assert torch.equal(run_model(model, device), unmerged)

    merged = model.merge_and_unload(safe_merge=True)
    assert compute_relative_error(run_model(merged, device), expected) < 0.03
    assert get_quantized_names(merged) == get_quantized_names(original)
    merged.save_pretrained(tmp_path / "merged")
    assert_same_weights(type(merged).from_pretrained(tmp_path / "merged"), merged)


@pytest.mark.parametrize("bits", [8, 4])
def test_merging_preserves_update_smaller_than_rounding_step(device, bits):
    model = qx.quantize_model(torch.nn.Sequential(torch.nn.Linear(512, 512)).to(device), bits=bits)
    before = model[0].dequantize()
    adapted = randomize_adapter(peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["0"])), 0.0005)
    update = model[0].get_delta_weight("default").detach()
    assert update.std() < 0.003 * before.std()
    change = adapted.merge_and_unload()[0].dequantize() - before
    assert float((change * update).sum() / update.square().sum()) == pytest.approx(1, abs=0.05)
    assert change.std() < 0.015 * before.std()


@pytest.mark.parametrize(
    ("make_model", "module_name"), [(tiny_models.bert, "transform.dense"), (tiny_models.gpt2, "c_fc")]
)
def test_modules_to_save_are_float_and_trainable(tmp_path, make_model, module_name):
    base = qx.quantize_model(make_model())
    original, expected = copy.deepcopy(base), run_model(base)
    targets = ["c_attn", "query"]
    model = peft.get_peft_model(
        base, make_lora_config(base, target_modules=targets, modules_to_save=[module_name])
    ).eval()
    assert compute_relative_error(run_model(model), expected) < 0.02
    (weight,) = [p for name, p in model.named_parameters() if name.endswith("modules_to_save.default.weight")]
    before = weight.detach().clone()
    train(model, "cpu", 1)
    assert type(weight) is torch.nn.Parameter and not torch.equal(weight, before)
    model.save_pretrained(tmp_path)
    assert torch.equal(run_model(peft.PeftModel.from_pretrained(original, tmp_path)), run_model(model))


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_adapter_with_resized_embeddings_moves_between_bases(tmp_path):
    float_base = make_untied_llama()
    bases = [qx.quantize_model(copy.deepcopy(float_base)) for _ in range(3)] + [float_base]
    for base in bases:
        base.resize_token_embeddings(2056, mean_resizing=False)
    model = peft.get_peft_model(bases[0], make_lora_config(bases[0], target_modules=["q_proj", "lm_head"]))
    expected = run_model(randomize_adapter(model))[..., -8:]
    model.save_pretrained(tmp_path)
    bases[1].load_adapter(tmp_path)
    for loaded in (bases[1], *(peft.PeftModel.from_pretrained(base, tmp_path) for base in bases[2:])):
        assert compute_relative_error(run_model(loaded)[..., -8:], expected) < 0.02


def test_quantizing_after_attaching_keeps_adapters_trainable():
    model = peft.get_peft_model(base := tiny_models.gpt2(), make_lora_config(base))
    trainable_count, expected = model.get_nb_trainable_parameters(), run_model(randomize_adapter(model, 0.1))
    assert qx.quantize_model(model).get_nb_trainable_parameters() == trainable_count
    assert compute_relative_error(run_model(model.merge_and_unload()), expected) < 0.03


@pytest.mark.filterwarnings("ignore:Already found a `peft_config`")  # for any second adapter
def test_transformers_adapter_methods(tmp_path):
    tiny_models.llama().save_pretrained(tmp_path / "base")

    def load_base():
        return transformers.LlamaForCausalLM.from_pretrained(tmp_path / "base", quantization_config=qx.QLinearConfig())

    model, outputs = load_base(), {}
    run_model(model)  # builds the execution plans, which adapters must replace
    base_output = run_model(qx.from_pretrained(tmp_path / "base", optimize=False))
    for name in ("first", "second"):
        model.add_adapter(make_lora_config(model), name)
        outputs[name] = run_model(randomize_adapter(model, 0.1) if name == "first" else model)
    model.set_adapter("first")
    assert torch.equal(run_model(model), outputs["first"]) and not torch.equal(outputs["first"], base_output)
    model.save_pretrained(tmp_path / "adapter")
    model.disable_adapters()
    assert torch.equal(run_model(model), base_output)
    other = load_base()
    other.load_adapter(tmp_path / "adapter")
    assert torch.equal(run_model(other), outputs["first"])


def test_trainer_with_activation_checkpointing(tmp_path):
    tiny_models.llama().save_pretrained(tmp_path / "base")
    base = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "base", quantization_config=qx.QLinearConfig())
    model = peft.get_peft_model(base, make_lora_config(base, task_type="CAUSAL_LM"))
    before = run_model(model)
    options = {"max_steps": 2, "learning_rate": 0.01, "activation_checkpointing": True, "use_cpu": True}
    arguments = transformers.TrainingArguments(tmp_path / "run", disable_tqdm=True, **options)
    transformers.Trainer(model, arguments, train_dataset=[{"input_ids": r, "labels": r} for r in tokens()]).train()
    assert compute_relative_error(run_model(model.eval()), before) > 0.05


def test_diffusers_adapter_methods(tmp_path, device):
    float_model = make_unet()
    model = qx.quantize_model(copy.deepcopy(float_model)).to(device)
    base_output = run_model(model, device)
    float_model.add_adapter(peft.LoraConfig(r=4, lora_alpha=4, target_modules=["to_q", "to_v", "proj_out"]))
    expected = run_model(randomize_adapter(float_model, 0.2))
    assert compute_relative_error(base_output, expected) > 0.06
    float_model.save_lora_adapter(tmp_path)
    model.load_lora_adapter(tmp_path, prefix=None, weight_name="pytorch_lora_weights.safetensors")
    assert compute_relative_error(run_model(model, device), expected) < 0.03
    model.fuse_lora()
    assert compute_relative_error(run_model(model, device), expected) < 0.03
    model.unfuse_lora()
    model.unload_lora()
    assert torch.equal(run_model(model, device), base_output)
