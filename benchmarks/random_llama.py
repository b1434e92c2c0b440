"""A Llama of 3.2 billion random weights, for us and for llama.cpp. Its layers have equal values in separate memory."""

import copy

import gguf
import numpy as np
import torch
import transformers

import torch_qlinear_xpu as qx

WIDTH, MLP_WIDTH, LAYER_COUNT, HEAD_COUNT, KEY_HEAD_COUNT, VOCABULARY_SIZE = 3072, 8192, 30, 24, 8, 32000


def make_quantized_model():
    sizes = {"num_attention_heads": HEAD_COUNT, "num_key_value_heads": KEY_HEAD_COUNT, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY_SIZE, hidden_size=WIDTH, intermediate_size=MLP_WIDTH, **sizes
    )
    model = qx.quantize_model(transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)).eval()
    layers = model.model.layers
    for index in range(1, LAYER_COUNT):
        layers.append(copy.deepcopy(layers[0], {id(model.config): model.config}))
        layers[index].self_attn.layer_idx = index
    model.config.num_hidden_layers = LAYER_COUNT
    return model


def write_gguf(path):
    writer, quantization_type = gguf.GGUFWriter(path, "llama"), gguf.GGMLQuantizationType.Q8_0
    writer.add_context_length(2048)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(MLP_WIDTH)
    writer.add_block_count(LAYER_COUNT)
    writer.add_head_count(HEAD_COUNT)
    writer.add_head_count_kv(KEY_HEAD_COUNT)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_vocab_size(VOCABULARY_SIZE)
    writer.add_tokenizer_model("none")

    key_width, generator = WIDTH // HEAD_COUNT * KEY_HEAD_COUNT, np.random.default_rng(0)
    shapes = {"attn_q": (WIDTH, WIDTH), "attn_k": (key_width, WIDTH), "attn_v": (key_width, WIDTH)}
    shapes |= {"attn_output": (WIDTH, WIDTH), "ffn_down": (WIDTH, MLP_WIDTH)}
    shapes |= dict.fromkeys(("ffn_gate", "ffn_up"), (MLP_WIDTH, WIDTH))
    shapes = {f"blk.{index}.{name}": shape for index in range(LAYER_COUNT) for name, shape in shapes.items()}
    shapes |= dict.fromkeys(("token_embd", "output"), (VOCABULARY_SIZE, WIDTH))
    matrices = {
        shape: np.tile(gguf.quantize(generator.normal(0, 0.02, (64, shape[1])), quantization_type), (shape[0] // 64, 1))
        for shape in set(shapes.values())
    }
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", matrices[shape], raw_dtype=quantization_type)
    for name in ("output", *(f"blk.{index}.{part}" for index in range(LAYER_COUNT) for part in ("attn", "ffn"))):
        writer.add_tensor(f"{name}_norm.weight", np.ones(WIDTH, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
