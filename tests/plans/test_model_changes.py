"""An optimized model is still the user's model: whatever they change or ask for afterwards is honoured."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
import transformers
from support.decoders import compute_generation_error, get_plan_details, list_native_calls, make_model_pair, make_tokens
from support.oracle import compute_relative_error, is_bitwise_equal
from torch import nn

import torch_qlinear_xpu as qx


@pytest.fixture
def models():
    """The second has run its plans."""
    eager, planned = make_model_pair()
    with torch.no_grad():
        planned(make_tokens())
        assert get_plan_details(planned) == {"planned"}
        yield eager, planned


def add_adapter(model):
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    model.eval()


def replace_norm_data(model):
    model.model.layers[1].input_layernorm.weight.data = torch.rand(64)


CHANGES = {
    "block hook": lambda m: m.model.layers[1].register_forward_hook(lambda _, args, y: -y),
    "block pre-hook": lambda m: m.model.layers[1].register_forward_pre_hook(lambda _, args: (args[0].flip(1),)),
    "inner hook": lambda m: m.model.layers[1].mlp.up_proj.register_forward_hook(lambda _, args, y: -y),
    "adapter": add_adapter,
    "attribute": lambda m: setattr(m.model.layers[1].self_attn, "scaling", 3.0),
    "replaced module": lambda m: setattr(m.model.layers[1].mlp, "act_fn", nn.Tanh()),
    "unknown operator": lambda m: setattr(m.model.layers[1].mlp, "act_fn", nn.LogSoftmax(-1)),
    "final norm hook": lambda m: m.model.norm.register_forward_hook(lambda _, args, y: -y),
    "final norm attribute": lambda m: setattr(m.model.norm, "variance_epsilon", 9.0),
    "head write": lambda m: m.lm_head.weight.mul_(3),
    "float head": lambda m: setattr(m, "lm_head", nn.Linear(64, 100)),
    "model hook": lambda m: m.model.register_forward_hook(lambda _, args, y: type(y)(-y[0])),
    "layer count": lambda m: setattr(m.config, "num_hidden_layers", 2),
    "removed block": lambda m: m.model.layers.pop(2),
    "weight write": lambda m: m.model.layers[1].mlp.down_proj.weight.mul_(3),
    "norm write": lambda m: m.model.layers[1].input_layernorm.weight.mul_(3),
    "norm data": replace_norm_data,
    "state dict": lambda m: m.load_state_dict(
        make_model_pair(options={"rotate": False, "activations": "float"})[0].state_dict()
    ),
    "cast": lambda m: m.share_memory().half().float().model.layers[1].input_layernorm.weight.mul_(3),
    "dequantize": lambda m: qx.dequantize_model(m).model.layers[1].mlp.down_proj.weight.mul_(3),
}


# A single token attends only to itself, and has no order.
UNAFFECTED = {("block pre-hook", 1), ("adapter", 1), ("attribute", 1)}


def test_dequantized_model_does_not_depend_on_this_package(models):
    assert b"torch_qlinear_xpu" not in pickle.dumps(qx.dequantize_model(models[1]))


@pytest.mark.parametrize("token_count", [1, 9])
@pytest.mark.parametrize("name", CHANGES)
def test_later_change_is_honoured(models, name, token_count):
    """Repeated, because a decoding step takes three calls to reach its shortest path."""
    tokens = make_tokens(2, token_count)
    before = [models[1](tokens).logits for _ in range(3)][-1]
    for model in models:
        torch.manual_seed(1)
        CHANGES[name](model)
    expected = models[0](tokens).logits
    assert all(compute_relative_error(models[1](tokens).logits, expected) < 1e-3 for _ in range(3))
    assert compute_relative_error(before, expected) > 1e-3 or (name, token_count) in UNAFFECTED


def test_removing_a_hook_restores_the_plan(models):
    calls = []
    with models[1].model.layers[1].mlp.register_forward_hook(lambda *_: calls.append(1)):
        models[1](make_tokens())
        assert get_plan_details(models[1]) == {"planned", "mlp has a hook"}
    models[1](make_tokens())
    assert get_plan_details(models[1]) == {"planned"} and calls == [1]


def test_gradients_match_eager(models):
    tokens = make_tokens()
    with torch.enable_grad():
        for model in models:
            model(tokens, labels=tokens).loss.backward()
    assert is_bitwise_equal(*(model.model.layers[0].input_layernorm.weight.grad for model in models))


@pytest.mark.parametrize("name", ["hidden_states", "attentions"])
def test_inner_outputs_are_returned(name):
    models, tokens = make_model_pair(attn_implementation="eager"), make_tokens()
    with torch.no_grad():
        expected, actual = (model(tokens, **{f"output_{name}": True})[name] for model in models)
        assert all(
            type(a) is torch.Tensor and compute_relative_error(a, e) < 1e-3
            for a, e in zip(actual, expected, strict=True)
        )
        models[1](tokens)
    assert get_plan_details(models[1]) == {"planned"}


@pytest.mark.parametrize("make_copy", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copy_has_its_own_plans(models, make_copy):
    model_copy, tokens = make_copy(models[1]), make_tokens()
    expected = models[1](tokens).logits
    models[1].model.layers[0].mlp.down_proj.weight.zero_()
    assert is_bitwise_equal(model_copy(tokens).logits, expected) and get_plan_details(model_copy) == {"planned"}


def test_deleting_the_model_frees_its_weights():
    model = make_model_pair()[1]
    with torch.no_grad():
        model(make_tokens())
    packed = weakref.ref(model.model.layers[0].mlp.down_proj.weight.packed)
    del model
    gc.collect()
    assert packed() is None


def test_all_blocks_run_in_one_native_call(models):
    names = list_native_calls(lambda: models[1](make_tokens()))
    assert names == ["qlinear_xpu_plan::run", "qlinear_xpu::weight_linear"]


def test_tracing_a_step_leaves_the_cache_unchanged(models):
    """The first block runs its own code, outside the list of planned blocks."""
    del models[1].model.layers[0].forward
    assert compute_generation_error(models, {"input_ids": make_tokens()}) < 1e-3


def test_decoding_step_is_one_native_call(models):
    names = list_native_calls(lambda: models[1].generate(make_tokens(), max_new_tokens=4))
    assert names == ["qlinear_xpu_plan::run", "qlinear_xpu::weight_linear", *["qlinear_xpu_plan::run"] * 3]


@pytest.mark.parametrize(
    "options", [{"output_hidden_states": True}, {"return_dict": False}, {"labels": make_tokens(2, 1)}]
)
def test_single_token_returns_what_it_is_asked_for(models, options):
    tokens = make_tokens(2, 1)
    for _ in range(3):
        expected, actual = (model(tokens, use_cache=False, **options) for model in models)
        assert type(actual) is type(expected)
        torch.testing.assert_close(actual, expected, rtol=1e-2, atol=1e-3, equal_nan=True)


@pytest.mark.filterwarnings("ignore:While compiling, we found certain side effects")  # transformers' own
@pytest.mark.parametrize("strict", [False, True])
def test_export_traces_the_eager_model(models, strict):
    tokens, options = make_tokens(), {"use_cache": False}
    exported = torch.export.export(models[1], (tokens,), options, strict=strict).module()
    assert compute_relative_error(exported(tokens, **options).logits, models[0](tokens).logits) < 1e-3


@pytest.mark.parametrize("get_target", [lambda model: model, lambda model: model.forward], ids=["module", "forward"])
def test_torch_compile_traces_the_eager_blocks(models, get_target):
    tokens = make_tokens()
    compiled = torch.compile(get_target(models[1]), backend="eager", fullgraph=True)
    assert compute_relative_error(compiled(tokens).logits, models[0](tokens).logits) < 1e-3


def test_concurrent_calls_with_more_threads_than_cores(set_threads):
    model, prompts = make_model_pair(options={})[1], [make_tokens(1 + i % 2, 3 + 9 * i) for i in range(6)]
    set_threads(4)

    def generate(prompt):
        return model.generate(prompt, max_new_tokens=4, do_sample=False)

    with ThreadPoolExecutor(6) as pool:
        assert all(map(torch.equal, list(pool.map(generate, prompts)), map(generate, prompts), strict=True))


class RecordingStreamer(transformers.generation.BaseStreamer):
    def __init__(self):
        self.tokens = []

    def put(self, value):
        self.tokens += value.flatten().tolist()

    def end(self):
        self.tokens.append("end")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_sample": True, "top_k": 5, "temperature": 0.7},
        {"num_beams": 3},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
        {"prompt_lookup_num_tokens": 3},
        {"use_cache": False},
        {"cache_implementation": "static", "disable_compile": True},
    ],
)
def test_generate_options(models, options):
    prompt, results = make_tokens(1, 4).repeat(1, 2), []
    for model in models:
        torch.manual_seed(1)
        streamer = None if "num_beams" in options else RecordingStreamer()
        tokens = model.generate(prompt, max_new_tokens=12, streamer=streamer, **options)
        results.append((tokens.tolist(), streamer and streamer.tokens))
    assert results[0] == results[1]


def test_returned_cache_continues_in_either_model(models):
    output = models[1].generate(make_tokens(), max_new_tokens=5, return_dict_in_generate=True)
    assert type(output.cache) is transformers.DynamicCache and output.cache.get_seq_length() == 13
    continuations = [m.generate(output.sequences, cache=copy.deepcopy(output.cache), max_new_tokens=5) for m in models]
    assert torch.equal(*continuations)


def test_cache_grows_in_place_without_changing_earlier_views(models):
    tokens = make_tokens()
    cache = models[1](tokens, use_cache=True).cache
    branch = copy.copy(cache)
    branch.layers = [copy.copy(layer) for layer in cache.layers]
    address = cache.layers[0].keys.data_ptr()
    models[1](tokens[:, :1], cache=cache)
    keys = cache.layers[0].keys
    expected = keys.clone()
    assert keys.data_ptr() == address
    models[1](tokens[:, 1:2], cache=branch)
    cache.crop(-2)
    models[1](tokens[:, 2:5], cache=cache)
    assert torch.equal(keys, expected)
