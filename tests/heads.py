"""Tiny random draft heads, each with an oracle: Transformers for MTP and Gemma's assistant, speculators for the rest.

An oracle takes a sequence's tokens and the drafts that were drawn after them. It returns each draft's logits.
"""

import json
import shutil
import sys
from types import SimpleNamespace
from unittest.mock import patch

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from tests.checkpoints import model_class

QWEN_MTP = ("mtp.layers.0.", "mtp.fc", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm")
NEMOTRON_MTP = (
    "mtp.layers.0.",
    "mtp.layers.0.eh_proj",
    "mtp.layers.0.enorm",
    "mtp.layers.0.hnorm",
    "mtp.layers.1.final_layernorm",
)
LAYERS = {"hidden_size": 96, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
LAYERS |= {"head_dim": 16, "vocab_size": 300, "max_position_embeddings": 32, "rms_norm_eps": 1e-3}
LAYERS |= {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}
TAPS = [0, 1, 2]


def load_target(folder):
    family = AutoConfig.from_pretrained(folder).model_type
    return model_class(family).from_pretrained(folder, dtype=torch.float32).requires_grad_(False)


def taps_of(model, tokens):
    """Returns the residual stream before each layer and after the last, and then the result of the final norm."""
    decoder = model.get_decoder()
    before_norm = []
    final_norm = getattr(decoder, "norm_f", None) or decoder.norm
    with final_norm.register_forward_pre_hook(lambda _, inputs: before_norm.append(inputs[0])):
        states = decoder(torch.tensor([tokens], device=model.device), output_hidden_states=True)
    return [*states.hidden_states[:-1], before_norm[0]], states.last_hidden_state


def randomize(named_tensors, *, gains_from_zero=False):
    generator = torch.Generator().manual_seed(1)
    for name, tensor in named_tensors:
        is_gain = tensor.dim() == 1 and "norm" in name and not gains_from_zero
        mean = 1.0 if is_gain or name.endswith(("layer_scalar", "correction_bias")) else 0.0
        tensor.data.normal_(mean, 0.15, generator=generator)


def with_mtp(source, folder):
    """Copies a tiny checkpoint, and adds an MTP head under its family's published names."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    text = config.get("text_config", config)
    weights = load_file(folder / "model.safetensors")

    def like_layer(index, prefix):
        own = {name: name.partition(f"layers.{index}.") for name in weights if "visual" not in name}
        return {prefix + rest: weights[name].clone() for name, (_, found, rest) in own.items() if found}

    if "linear_key_head_dim" in text:
        text["mtp_num_hidden_layers"] = 1
        prefix, projection, *norms = QWEN_MTP
        head = like_layer(text["layer_types"].index("full_attention"), prefix)
    elif text["model_type"] == "nemotron_h":
        text["num_nextn_predict_layers"] = 1
        prefix, projection, *norms = NEMOTRON_MTP
        head = like_layer(2, prefix) | like_layer(4, "mtp.layers.1.")
    else:
        text["num_nextn_predict_layers"] = 1
        prefix = f"model.layers.{text['num_hidden_layers']}."
        projection, *norms = (prefix + name for name in ("eh_proj", "enorm", "hnorm", "shared_head.norm"))
        head = like_layer(text["num_hidden_layers"] - 1, prefix)
    hidden = text["hidden_size"]
    head |= {f"{projection}.weight": torch.empty(hidden, 2 * hidden)}
    head |= {f"{norm}.weight": torch.empty(hidden) for norm in norms}
    randomize(head.items(), gains_from_zero="linear_key_head_dim" in text)
    save_file(weights | head, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def mtp_oracle(folder):
    """Transformers drafts one token, so this chains its layer by hand."""
    model = load_target(folder)
    layer = (nemotron_mtp_layer if model.config.model_type == "nemotron_h" else mtp_layer)(model, folder)

    def oracle(tokens, drafts):
        _, features = taps_of(model, tokens[:-1])
        for count in range(len(drafts)):
            guess = layer(torch.tensor([tokens[1:] + drafts[:count]]), features)[:, -1:]
            features = torch.cat([features, guess], 1)
        return model.lm_head(features[0, -len(drafts) :])

    return oracle


def mtp_layer(model, folder):
    from transformers.modeling_layers import MtpModel

    text = model.config.get_text_config()
    text.num_mtp_layers = 1
    text.mtp_layer_types = ["full_attention"]
    text.mtp_mlp_layer_types = ["sparse"]
    # Transformers knows only the published models' layer numbers, and takes its classes from their last layer.
    model._keys_to_ignore_on_load_unexpected = [r"^mtp\.", rf"model\.layers\.{text.num_hidden_layers}"]
    decoder = model.get_decoder()
    layers = decoder.layers
    decoder.layers = torch.nn.ModuleList(layer for layer in layers if hasattr(layer, "self_attn"))
    head = MtpModel.from_pretrained(model).eval().requires_grad_(False)
    decoder.layers = layers
    return lambda given, features: head.forward_layer(0, features, torch.arange(given.shape[1])[None], None, given)


def nemotron_mtp_layer(model, folder):
    """Transformers has no such head, so its two blocks are loaded as a model of their own."""
    stored = load_file(folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | {"layers_block_type": ["full_attention", "moe"]}
    weights = {name.replace("mtp.", "backbone."): tensor for name, tensor in stored.items() if name.startswith("mtp.")}
    weights["backbone.norm_f.weight"] = weights.pop("backbone.layers.1.final_layernorm.weight")
    (folder / "head").mkdir()
    (folder / "head" / "config.json").write_text(json.dumps(config))
    save_file(weights, folder / "head" / "model.safetensors", metadata={"format": "pt"})
    blocks = load_target(folder / "head").get_decoder()

    def normed(values, name):
        gains = stored[f"mtp.layers.0.{name}.weight"]
        return torch.nn.functional.rms_norm(values, gains.shape, gains, model.config.layer_norm_epsilon)

    def layer(given, features):
        joined = torch.cat([normed(model.get_input_embeddings()(given), "enorm"), normed(features, "hnorm")], 2)
        return blocks(inputs_embeds=joined @ stored["mtp.layers.0.eh_proj.weight"].T).last_hidden_state

    return layer


def speculators_head(method, target, folder, *, layers=None, **keys):
    """Saves a head as speculators does, and returns it. A `draft_vocab_size` takes every other token."""
    sys.modules.setdefault("speculators.train.data", SimpleNamespace(BatchType=dict))  # It would import `datasets`.
    from speculators import SpeculatorModel, SpeculatorModelConfig, SpeculatorsConfig, VerifierConfig
    from speculators.proposals.greedy import GreedyTokenProposalConfig

    depth = 1 if method == "eagle3" else 2
    layer_keys = {"model_type": "llama" if method == "eagle3" else "qwen3", "num_hidden_layers": depth}
    layer_config = AutoConfig.for_model(**LAYERS | layer_keys | (layers or {}))
    layer_config._attn_implementation = "eager"
    taps = "eagle_aux_hidden_state_layer_ids" if method == "eagle3" else "aux_hidden_state_layer_ids"
    defaults = {taps: TAPS, "draft_vocab_size": layer_config.vocab_size}
    if method != "eagle3":
        defaults |= {"block_size": 4, "mask_token_id": 5}
    config = SpeculatorModelConfig.registry[method](
        transformer_layer_config=layer_config,
        speculators_config=SpeculatorsConfig(
            algorithm=method,
            proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=3)],
            default_proposal_method="greedy",
            verifier=VerifierConfig(name_or_path=None, architectures=[]),
        ),
        **defaults | keys,
    )
    head = SpeculatorModel.registry[method](config).eval().requires_grad_(False)
    randomize(head.named_parameters())
    if method != "eagle3":  # An EAGLE-3 head has an embedding of its own.
        head.embed_tokens.weight.copy_(target.get_input_embeddings().weight)
    if head.use_draft_vocab:
        head.d2t.copy_(torch.arange(head.draft_vocab_size))
    elif method != "eagle3":
        head.lm_head.weight.copy_(target.lm_head.weight)
    head.save_pretrained(folder)
    return head


def in_authors_layout(folder):
    """Rewrites a head that speculators saved, with the keys and tensor names that its method's authors use."""
    saved = json.loads((folder / "config.json").read_text())
    config = saved["transformer_layer_config"] | {"draft_vocab_size": saved["draft_vocab_size"]}
    weights = load_file(folder / "model.safetensors")
    if saved["speculators_model_type"] == "eagle3":
        taps = {"eagle_aux_hidden_state_layer_ids": saved["eagle_aux_hidden_state_layer_ids"]}
        config |= {"architectures": ["LlamaForCausalLMEagle3"], "eagle_config": taps}
        weights = {name.replace("layers.0.", "midlayer."): tensor for name, tensor in weights.items()}
    else:
        own = {key: saved[key] for key in ("mask_token_id", "markov_rank") if key in saved}
        own["target_layer_ids"] = [tap - 1 for tap in saved["aux_hidden_state_layer_ids"]]
        name = {"dflash": "DFlashDraftModel", "dspark": "DSparkDraftModel"}[saved["speculators_model_type"]]
        config |= {"architectures": [name], "block_size": saved["block_size"], "dflash_config": own}
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))


def for_all_tokens(head, logits):
    if not head.use_draft_vocab:
        return logits
    tokens = torch.arange(head.draft_vocab_size, device=logits.device) + head.d2t
    return logits.new_full((len(logits), head.verifier_vocab_size), -torch.inf).index_copy(1, tokens, logits)


def joined_taps(head, target, tokens, padding):
    taps, normed = taps_of(target, tokens[:-1])
    joined = torch.cat([taps[tap] for tap in head.target_layer_ids], 2)
    return torch.nn.functional.pad(joined, (0, 0, 0, padding)), torch.nn.functional.pad(normed, (0, 0, 0, padding))


def eagle3_oracle(head, target):
    """Runs the head's training pass, in which each later draft is given the tokens before it."""

    def oracle(tokens, drafts):
        taps, _ = joined_taps(head, target, tokens, len(drafts))
        given = torch.tensor([tokens[1:] + drafts], device=target.device)
        steps = []
        with head.lm_head.register_forward_hook(lambda *call: steps.append(call[2][0, len(tokens) - 2])):
            head(taps, given, torch.zeros_like(given), ttt_steps=len(drafts))
        return for_all_tokens(head, torch.stack(steps))

    return oracle


def block_oracle(head, target):
    """Runs the head's training pass with one block, at the last of the tokens."""
    from speculators.models.dflash import core

    def oracle(tokens, drafts):
        taps, normed = joined_taps(head, target, tokens, head.block_size)
        given = torch.tensor([tokens + [0] * (head.block_size - 1)])
        anchor = torch.tensor([len(tokens) - 1]), torch.tensor([True])
        with patch.object(core, "select_anchors", lambda *_: anchor):
            hidden, logits, *_ = head._backbone_forward(
                taps, given, torch.ones_like(given), normed, torch.zeros_like(given), max_anchors=1
            )
        hidden = hidden[:, -len(drafts) :]
        logits = logits[:, -len(drafts) :]
        previous = torch.tensor([tokens[-1:] + drafts[:-1]])
        if getattr(head, "markov_head", None):
            logits = logits + head.markov_head.block_bias(prev_token_ids=previous, hidden_states=hidden)
        if selector := getattr(head, "candidate_selector", None):
            logits = torch.full_like(logits, -torch.inf).scatter(2, *selector.select(logits, hidden, previous))
        return for_all_tokens(head, logits[0])

    return oracle


def assistant(target, folder, **keys):
    """Saves an assistant for a tiny Gemma 4, and returns its oracle."""
    from transformers import Gemma4AssistantConfig, Gemma4AssistantForCausalLM

    text = target.config.get_text_config()
    own = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_kv_shared_layers": 2}
    own |= {"layer_types": ["sliding_attention", "full_attention"], "head_dim": 16, "global_head_dim": 32}
    own |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "vocab_size": text.vocab_size}
    own |= {"num_attention_heads": 8, "num_key_value_heads": 4, "sliding_window": text.sliding_window}
    own |= {"attention_k_eq_v": text.attention_k_eq_v, "num_global_key_value_heads": 2, "model_type": "gemma4_text"}
    config = Gemma4AssistantConfig(text_config=own, backbone_hidden_size=text.hidden_size, **keys)
    head = Gemma4AssistantForCausalLM(config).eval().requires_grad_(False)
    randomize([*head.named_parameters(), *(each for each in head.named_buffers() if "layer_scalar" in each[0])])
    if head.masked_embedding:
        order = torch.randperm(text.vocab_size, generator=torch.Generator().manual_seed(0))
        head.masked_embedding.token_ordering.copy_(order)
    head.save_pretrained(folder)

    def oracle(tokens, drafts):
        read = target.get_decoder()(torch.tensor([tokens[:-1]]), return_shared_kv_states=True)
        kv = dict(read.shared_kv_states)
        kv["sliding_attention"] = [each[:, :, 1 - text.sliding_window :] for each in kv["sliding_attention"]]
        feature = read.last_hidden_state[:, -1:]
        steps = []
        for token in [tokens[-1], *drafts[:-1]]:
            joined = torch.cat([target.get_input_embeddings()(torch.tensor([[token]])), feature], 2)
            result = head(inputs_embeds=joined, position_ids=torch.tensor([[len(tokens) - 2]]), shared_kv_states=kv)
            feature = result.last_hidden_state
            logits = result.logits[0, 0]
            steps.append(logits.masked_fill(logits == logits.min(), -torch.inf) if head.masked_embedding else logits)
        return torch.stack(steps)

    return oracle
