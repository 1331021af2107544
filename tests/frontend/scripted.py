"""A real checkpoint whose weights make it recite: each token of a script predicts the next, whatever came before.

Its chat template repeats the last message, so sending a script's name as that message starts the script.
"""

import json
from itertools import pairwise

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer

from tests.frontend.folders import TEMPLATES, tokenizer_folder

VOCAB_SIZE = 512
WIDTH, CERTAINTY = 64, 3  # each token of a script has a dimension of its own, and gives the next a logit of 24
REPEAT_LAST = "{{ messages[-1].content }}"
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
    "@late": ["so.\n</", "think>\n\nTh", "ree!"],
    "@patch": ['<tool_call>\n{"name": "files__patch", "arguments": {"input": "+ a\\n"}}\n</tool_call>'],
    "@search": ['<tool_call>\n{"name": "tool_search", "arguments": {"query": "tide"}}\n</tool_call>'],
    "@tide": ['<tool_call>\n{"name": "mcp__harbour__tide", "arguments": {}}\n</tool_call>'],
    "@loop": ["la", "la"],
}


def scripted_checkpoint(folder):
    """With a SentencePiece vocabulary, and Qwen's way of calling tools."""
    tokenizer_folder(folder, "mistral")
    (folder / "chat_template.jinja").write_text((TEMPLATES / "qwen.jinja").read_text() + REPEAT_LAST)
    add_reciting_weights(folder, SCRIPTS, EOS, vocab_size=VOCAB_SIZE)
    second = Tokenizer.from_file(str(folder / "tokenizer.json")).token_to_id(SECOND_EOS)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [EOS, second], "temperature": 0}))
    return folder


def add_reciting_weights(folder, scripts, eos, vocab_size=None):
    """The folder's tokenizer gains the pieces that it lacks. After any token that is in no script comes `eos`."""
    path = str(folder / "tokenizer.json")
    tokenizer = Tokenizer.from_file(path)
    pieces = [piece for name, script in scripts.items() for piece in (name, *script)]
    tokenizer.add_tokens([piece for piece in pieces if tokenizer.token_to_id(piece) is None])
    tokenizer.save(path)
    vocab_size = vocab_size or tokenizer.get_vocab_size()

    following = {}
    for name, script in scripts.items():
        following |= pairwise(tokenizer.token_to_id(piece) for piece in (name, *script))
    embedding, head = np.zeros((vocab_size, WIDTH), "f4"), np.zeros((vocab_size, WIDTH), "f4")
    embedding[:, 0], head[eos, 0] = 1, CERTAINTY
    for dimension, (token, successor) in enumerate(following.items(), 1):
        embedding[token, 0], embedding[token, dimension], head[successor, dimension] = 0, 1, CERTAINTY
    ones, zeros = np.ones(WIDTH, "f4"), np.zeros((16, WIDTH), "f4")
    layer = dict.fromkeys(("input_layernorm", "post_attention_layernorm"), ones)
    layer |= dict.fromkeys(("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"), zeros)
    layer |= {"self_attn.o_proj": zeros.T, "mlp.gate_proj": zeros, "mlp.up_proj": zeros, "mlp.down_proj": zeros.T}
    weights = {f"model.layers.0.{name}": value for name, value in layer.items()}
    weights |= {"model.embed_tokens": embedding, "model.norm": ones, "lm_head": head}
    save_file({f"{name}.weight": value.copy() for name, value in weights.items()}, folder / "model.safetensors")

    family = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "tie_word_embeddings": False}
    sizes = {"vocab_size": vocab_size, "hidden_size": WIDTH, "intermediate_size": 16, "head_dim": 16}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    rest = {"max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "eos_token_id": eos}
    (folder / "config.json").write_text(json.dumps(family | sizes | counts | rest))
    (folder / "generation_config.json").write_text('{"temperature": 0}')
    return folder
