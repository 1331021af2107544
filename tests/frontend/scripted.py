"""A real checkpoint whose weights make it recite: each token of a script predicts the next, whatever came before.

Its chat template repeats the last message, so sending a script's name as that message starts the script.
"""

import json

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer

from tests.frontend.folders import TEMPLATES, tokenizer_folder

WIDTH = 512  # hidden size and vocabulary size, so that embeddings are one-hot
EOS, SECOND_EOS = 1, "<end>"  # only generation_config.json knows the second
SCRIPTS = {
    "@sky": ["▁very", "▁blue", SECOND_EOS],
    "@fox": ["a", "▁red", "▁fox"],
    "@euro": ["<0xE2>", "<0x82>", "<0xAC>"],
    "@think": ["<think>\nOne ", "and one.\n</th", "ink>\n\nTw", "o!"],
    "@tools": [
        "On it.\n<tool",
        '_call>\n{"name": "ping", "argu',
        'ments": {}}\n</tool_call>\n<tool_call>\n{"name": "mo',
        've", "arguments": {"to": {"x"',
        ": 3}}}\n</tool_call>",
    ],
    "@mistral": ["[TOOL_CALLS]", ' [{"name": "ping", "arguments": {}}]'],
    "@loop": ["la", "la"],
}


def scripted_checkpoint(folder):
    """With a SentencePiece vocabulary, and Qwen's way of calling tools."""
    path = str(tokenizer_folder(folder, "mistral") / "tokenizer.json")
    tokenizer = Tokenizer.from_file(path)
    pieces = [piece for name, script in SCRIPTS.items() for piece in (name, *script)]
    tokenizer.add_tokens([piece for piece in pieces if tokenizer.token_to_id(piece) is None])
    tokenizer.save(path)
    template = (TEMPLATES / "qwen.jinja").read_text() + "{{ messages[-1].content }}"
    (folder / "chat_template.jinja").write_text(template)

    following = np.full(WIDTH, EOS)
    for name, script in SCRIPTS.items():
        ids = [tokenizer.token_to_id(piece) for piece in (name, *script)]
        following[ids[:-1]] = ids[1:]
    one_hot, ones, zeros = np.eye(WIDTH, dtype="f4"), np.ones(WIDTH, "f4"), np.zeros((16, WIDTH), "f4")
    layer = dict.fromkeys(("input_layernorm", "post_attention_layernorm"), ones)
    layer |= dict.fromkeys(("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"), zeros)
    layer |= {"self_attn.o_proj": zeros.T, "mlp.gate_proj": zeros, "mlp.up_proj": zeros, "mlp.down_proj": zeros.T}
    weights = {f"model.layers.0.{name}": value for name, value in layer.items()}
    weights |= {"model.embed_tokens": one_hot, "model.norm": ones, "lm_head": one_hot[following].T}
    save_file({f"{name}.weight": value.copy() for name, value in weights.items()}, folder / "model.safetensors")

    sizes = {"vocab_size": WIDTH, "hidden_size": WIDTH, "intermediate_size": 16, "head_dim": 16}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    config = {"model_type": "llama", "max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "eos_token_id": EOS}
    (folder / "config.json").write_text(json.dumps(config | sizes | counts | {"tie_word_embeddings": False}))
    generation = {"eos_token_id": [EOS, tokenizer.token_to_id(SECOND_EOS)], "temperature": 0}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    return folder
