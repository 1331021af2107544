"""An override gives the model that an edited config.json would, whichever way each spells RoPE."""

import json

import pytest

from paged_common.sources.model_files import Variant, fetch_model
from paged_inference_engine import SetupError
from paged_inference_engine.families import read_spec

SIZES = {"vocab_size": 300, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2}
LLAMA = SIZES | HEADS | {"model_type": "llama", "max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LINEAR = {"rope_type": "linear", "factor": 2.0}
THETA = {"rope_theta": 500.0}


@pytest.fixture
def spec(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def of(config, overrides=None):
        (tmp_path / "config.json").write_text(json.dumps(config))
        folder = fetch_model(str(tmp_path), weights=False, variant=Variant(config_overrides=overrides))
        assert json.loads((tmp_path / "config.json").read_text()) == config
        return read_spec(folder)

    return of


@pytest.mark.parametrize(
    ("published", "overrides", "edited"),
    [
        ({"rope_parameters": THETA}, {"max_position_embeddings": 99}, THETA | {"max_position_embeddings": 99}),
        ({"rope_parameters": THETA}, {"rope_scaling": YARN}, {"rope_parameters": YARN | THETA}),
        ({"rope_scaling": LINEAR} | THETA, {"rope_parameters": YARN}, {"rope_parameters": YARN | THETA}),
        ({"rope_parameters": LINEAR | {"rope_theta": 9.0}}, THETA, {"rope_parameters": LINEAR | THETA}),
        ({"rope_scaling": LINEAR}, {"rope_scaling": None}, {}),
    ],
)
def test_an_override_equals_an_edit(spec, published, overrides, edited):
    assert spec(LLAMA | published, overrides) == spec(LLAMA | edited) != spec(LLAMA | published)


def test_a_text_config_is_merged(spec):
    def holding(rope):
        return {"model_type": "mistral3", "text_config": LLAMA | {"model_type": "mistral", "rope_parameters": rope}}

    stretch = {"text_config": {"rope_parameters": {"factor": 8.0}}}
    assert spec(holding(YARN | THETA), stretch) == spec(holding(YARN | THETA | {"factor": 8.0}))
    with pytest.raises(SetupError, match="text_config"):
        spec(LLAMA, stretch)
