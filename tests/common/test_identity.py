"""Which differences between two model folders matter, and to what."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from paged_common.sources.identity import differing, traits, weights_identity
from paged_inference_engine import EngineConfig
from tests.servers import byte_model

CONFIG = {"model_type": "llama", "hidden_size": 64, "rope_theta": 1e4, "transformers_version": "4.40.0"}


def folder_with(path, tensors=None, **changes):
    byte_model(path)
    (path / "config.json").write_text(json.dumps(CONFIG | changes))
    save_file(tensors or weights(), path / "model.safetensors")
    return path


def weights():
    chance = np.random.default_rng(0)
    return {"embedding": chance.random((300, 64), "f4"), "norm": chance.random(64, "f4"), "empty": np.zeros(0, "f4")}


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"transformers_version": "5.1.0", "use_cache": False, "_name_or_path": "/elsewhere"}, []),
        ({"num_key_value_heads": 8, "hidden_size": 64.0, "eos_token_id": [2, 7], "dtype": "bfloat16"}, []),
        ({"hidden_size": 128, "model_type": "qwen2"}, ["model_type", "hidden_size"]),
        ({"text_config": {"hidden_size": 128}}, ["hidden_size"]),
    ],
)
def test_only_the_architecture_must_match(tmp_path, changes, named):
    ours, theirs = folder_with(tmp_path / "ours"), folder_with(tmp_path / "theirs", **changes)
    assert differing(traits(ours), traits(theirs)) == differing(traits(theirs), traits(ours)) == named


def test_the_vocabulary_must_match_but_not_its_line_ends(tmp_path):
    ours, theirs = folder_with(tmp_path / "ours"), folder_with(tmp_path / "theirs")
    tokenizer = theirs / "tokenizer.json"
    tokenizer.write_bytes(tokenizer.read_bytes().replace(b"\n", b"\r\n"))
    assert differing(traits(ours), traits(theirs)) == []
    tokenizer.write_bytes(tokenizer.read_bytes().replace(b"w299", b"other"))
    assert differing(traits(ours), traits(theirs)) == ["tokenizer.json"]


def test_the_identity_of_weights_ignores_how_they_were_saved(tmp_path):
    whole, split = folder_with(tmp_path / "whole"), folder_with(tmp_path / "split", transformers_version="5.1.0")
    for name, tensor in weights().items():
        save_file({name: tensor}, split / f"{name}.safetensors", metadata={"format": "pt"})
    index = {"weight_map": {name: f"{name}.safetensors" for name in weights()}}
    (split / "model.safetensors.index.json").write_text(json.dumps(index))
    (split / "model.safetensors").unlink()
    assert weights_identity(whole, EngineConfig()) == weights_identity(split, EngineConfig(max_num_seqs=3))


def test_the_identity_of_weights_follows_each_tensor_and_how_they_are_used(tmp_path):
    tuned = [weights() | {name: weights()[name] * 1.001} for name in ("embedding", "norm")]
    folders = [folder_with(tmp_path / str(i), tensors) for i, tensors in enumerate([weights(), *tuned])]
    folders.append(folder_with(tmp_path / "stretched", rope_theta=1e6))
    found = [weights_identity(folder, EngineConfig()) for folder in folders]
    found += [weights_identity(folders[0], EngineConfig(quantization="int8"))]
    found += [weights_identity(folders[0], EngineConfig(load_format="dummy"))]
    assert len(set(found)) == 6
