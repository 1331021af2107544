"""Which differences between two model folders matter, and to what."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from paged_common.sources import tensor_digests
from paged_common.sources.identity import Fingerprinter, conventions, differing, traits
from paged_inference_engine import SetupError
from tests.infos import pretended_info
from tests.retrievers import fake_model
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


def fingerprint(folder, **options):
    with Fingerprinter(folder, {}, **options) as fingerprinter:
        return fingerprinter.model(pretended_info())


def test_the_fingerprint_ignores_how_the_weights_were_saved(tmp_path):
    whole, split = folder_with(tmp_path / "whole"), folder_with(tmp_path / "split", transformers_version="5.1.0")
    for name, tensor in weights().items():
        save_file({name: tensor}, split / f"{name}.safetensors", metadata={"format": "pt"})
    index = {"weight_map": {name: f"{name}.safetensors" for name in weights()}}
    (split / "model.safetensors.index.json").write_text(json.dumps(index))
    (split / "model.safetensors").unlink()
    assert fingerprint(whole) == fingerprint(split) != fingerprint(whole, load_format="dummy")


def test_the_fingerprint_follows_any_one_value(tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_digests, "SEGMENT_BYTES", 10_000)
    monkeypatch.setattr(tensor_digests, "READ_BYTES", 3_000)
    found = {fingerprint(folder_with(tmp_path))}
    places = [0, 749, 750, 2_499, 2_500, 300 * 64 - 1]  # at the edges of the tensor, of a read and of a segment
    for place in places:
        changed = weights()
        changed["embedding"].flat[place] += 1
        save_file(changed, tmp_path / "model.safetensors")
        found.add(fingerprint(tmp_path))
    assert len(found) == 1 + len(places)


def test_a_file_that_is_cut_short_is_named(tmp_path):
    path = folder_with(tmp_path) / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(SetupError, match=r"cannot read .*model\.safetensors \(it is shorter"):
        fingerprint(tmp_path)


def test_conventions_follow_the_template_and_the_defaults_but_not_their_spelling(tmp_path):
    ours, theirs = folder_with(tmp_path / "ours"), folder_with(tmp_path / "theirs")
    template = (theirs / "chat_template.jinja").read_text()
    (theirs / "chat_template.jinja").unlink()
    (theirs / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    (ours / "generation_config.json").write_text('{"temperature": 1, "transformers_version": "4.40.0"}')
    (theirs / "generation_config.json").write_text('{"temperature": 1.0, "top_p": null}')
    assert differing(conventions(ours), conventions(theirs)) == []
    (theirs / "chat_template.jinja").write_text(f"Be brief. {template}")
    assert differing(conventions(ours), conventions(theirs)) == ["chat template"]
    (theirs / "generation_config.json").write_text('{"temperature": 0.6}')
    assert differing(conventions(ours), conventions(theirs)) == ["chat template", "sampling defaults"]


def test_conventions_follow_an_embedders_prompts(tmp_path):
    ours, theirs = fake_model(tmp_path / "ours", "Pooling"), fake_model(tmp_path / "theirs", "Pooling")
    (theirs / "config_sentence_transformers.json").write_text('{"prompts": {"query": ""}, "truncate_dim": null}')
    assert differing(conventions(ours), conventions(theirs)) == []
    (theirs / "config_sentence_transformers.json").write_text('{"prompts": {"query": "query: "}}')
    assert differing(conventions(ours), conventions(theirs)) == ["pooling settings"]
