"""Writing small GGUF files."""

import json

import gguf
import numpy as np
import torch

TYPES = gguf.GGMLQuantizationType
WIDTH, VOCABULARY_SIZE, EXPERT_COUNT = 256, 100, 3
EXPERT_WIDTH = 768  # the default of transformers, whose loader does not read it from the file


def make_blocks(type_name, *shape):
    if type_name != "Q4_K":
        return gguf.quantize(torch.randn(shape).numpy() / 16, TYPES[type_name])
    # The gguf package only decodes this type, for which any bytes after two finite scales are valid.
    blocks = torch.randint(256, (*shape[:-1], shape[-1] // 256, 144), dtype=torch.uint8)
    blocks[..., :4] = (torch.rand(*blocks.shape[:-1], 1) * torch.tensor([2e-4, 15e-4])).half().view(torch.uint8)
    return blocks.flatten(-2).numpy()


def write_gguf_file(path, type_name, architecture="llama", changes=None):
    """One block. `changes` maps a tensor's name to another (type, *shape), an array, or None to omit it."""
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_block_count(1)
    writer.add_context_length(131072)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_head_count(4)
    writer.add_head_count_kv(2)
    writer.add_key_length(64)
    writer.add_rope_freq_base(5e5)
    writer.add_vocab_size(VOCABULARY_SIZE)
    writer.add_token_list(["a", "b"])
    writer.add_token_scores([0.5, 0.25])
    shapes = {"attn_q": (WIDTH,), "attn_k": (WIDTH // 2,), "attn_v": (WIDTH // 2,), "attn_output": (WIDTH,)}
    tensors = dict.fromkeys(("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"), ("F32", WIDTH))
    if architecture == "llama":
        shapes |= {f"ffn_{name}": (WIDTH,) for name in ("gate", "up", "down")}
    else:
        writer.add_expert_count(EXPERT_COUNT)
        writer.add_expert_used_count(EXPERT_COUNT)
        writer.add_expert_feed_forward_length(EXPERT_WIDTH)
        shapes |= {f"ffn_{name}_exps": (EXPERT_COUNT, EXPERT_WIDTH) for name in ("gate", "up")}
        tensors["blk.0.ffn_down_exps"] = (type_name, EXPERT_COUNT, WIDTH, EXPERT_WIDTH)
        tensors |= {f"blk.0.attn_{name}_norm": ("F32", 64) for name in "qk"}
        tensors["blk.0.ffn_gate_inp"] = ("F32", EXPERT_COUNT, WIDTH)
    tensors |= {f"blk.0.{name}": (type_name, *shape, WIDTH) for name, shape in shapes.items()}
    tensors["token_embd"] = (type_name, VOCABULARY_SIZE, WIDTH)
    write_gguf_tensors(writer, tensors | (changes or {}))


def write_gguf_tensors(writer, tensors):
    for name, spec in tensors.items():
        full_name = name if name.endswith(("bias", "ssm_a")) else f"{name}.weight"
        if isinstance(spec, np.ndarray):
            writer.add_tensor(full_name, spec)
        elif spec:
            writer.add_tensor(full_name, make_blocks(*spec), raw_dtype=TYPES[spec[0]])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_llama_gguf_file(path, model, tokenizer):
    """A Llama with tied embeddings and a byte-level BPE tokenizer, as Q8_0."""
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(config.vocab_size)))
    writer.add_token_types([1 if index not in tokenizer.added_tokens_decoder else 3 for index in range(len(tokenizer))])
    writer.add_token_merges([*map(" ".join, json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"])])
    writer.add_bos_token_id(config.bos_token_id)
    writer.add_eos_token_id(config.eos_token_id)
    name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        weight = parameter.detach().float()
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # GGUF interleaves the two rotary halves of a head
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        tensor_type = TYPES.Q8_0 if weight.dim() == 2 else TYPES.F32
        gguf_name = name_map.get_name(name, try_suffixes=[".weight"])
        writer.add_tensor(gguf_name, gguf.quantize(weight.numpy(), tensor_type), raw_dtype=tensor_type)
    write_gguf_tensors(writer, {})
