"""Randomly initialised models of the real architectures."""

import torch
import transformers

_SMALL = {
    "vocab_size": 100,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}


def gpt2():
    config = transformers.GPT2Config(vocab_size=100, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config).eval()


def llama():
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**_SMALL, num_key_value_heads=1, tie_word_embeddings=True)
    ).eval()


def bert():
    return transformers.BertForMaskedLM(transformers.BertConfig(**_SMALL)).eval()


def t5():
    config = transformers.T5Config(
        vocab_size=100, d_model=64, d_ff=128, d_kv=16, num_layers=1, feed_forward_proj="gated-gelu"
    )
    return transformers.T5EncoderModel(config).eval()


ALL = [gpt2, llama, bert, t5]


def tokens(length=9):
    return torch.arange(2 * length).view(2, length) * 7 % 100
