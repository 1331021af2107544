"""Several models on a command line, in a `--config` file and in a variable."""

import pytest

from paged.commands import parse_settings
from paged_inference_engine import SetupError


@pytest.fixture
def models(tmp_path, monkeypatch):
    """Gives the settings of each model for a line, which has `--config` if that file's text is given."""
    monkeypatch.chdir(tmp_path)

    def parse(line, config=None):
        command, *arguments = line.split()
        if config:
            (tmp_path / "config.yaml").write_text(config)
            arguments += ["--config", "config.yaml"]
        settings = parse_settings(command, arguments)
        return settings.each_model()

    return parse


def test_flags_apply_to_every_model_on_the_line(models):
    each = models("serve a b --max-num-seqs 7 --api-key one two")
    assert [(model.model, model.max_num_seqs) for model in each] == [("a", 7), ("b", 7)]


def test_an_entry_is_spelt_as_flags_are_and_beats_what_is_shared(models, monkeypatch):
    config = """
    dtype: half
    models:
      - plain
      - model: "3.10"
        served_model_name: [x, y]
        tp: 2
        max-model-len: 4k
        max-num-seqs: 3
        no-enable-prefix-caching: true
        hf-overrides: {rope_theta: 5}
        speculative-config.method: ngram
        speculative-config.num_speculative_tokens: 2
    """
    monkeypatch.setenv("PAGED_MODEL", "unused")
    plain, own = models("serve --max-num-seqs 9", config)
    given = {"dtype": "float16", "max_num_seqs": 9}
    assert (plain.model_names, plain.engine_config.model_dump(exclude_unset=True)) == (["plain"], given)
    assert (own.model, own.model_names, own.hf_overrides) == ("3.10", ["x", "y"], {"rope_theta": 5})
    assert own.engine_config.model_dump(exclude_unset=True) == given | {
        "tensor_parallel_size": 2,
        "max_model_len": 4000,
        "max_num_seqs": 3,
        "enable_prefix_caching": False,
        "speculative_tokens": 2,
    }


def test_an_entry_may_take_another_s_settings(models):
    each = models("serve", "models:\n- &first {model: a, max-num-seqs: 3}\n- {<<: *first, model: b}")
    assert [(model.model, model.max_num_seqs) for model in each] == [("a", 3), ("b", 3)]


def test_a_variable_can_list_models_and_gives_way_to_the_line(models, monkeypatch):
    monkeypatch.setenv("PAGED_MODELS", '["a", "b"]')
    assert [model.model for model in models("serve")] == ["a", "b"]
    assert [model.model for model in models("serve c")] == ["c"]


@pytest.mark.parametrize(
    ("line", "config", "message"),
    [
        ("serve a --api-key=one sesame", None, "put each MODEL first"),
        ("serve a b --served-model-name x", None, "are named x: give each its own"),
        ("serve a b --lora-modules x=y", None, "are named x: give each its own"),
        ("worker a b", None, "a worker serves one model: start one for each"),
        ("frontend a b", None, "give each model its own workers"),
        ("serve c", "models: [a, b]", "both a MODEL and a list"),
        ("serve c d", "models: [a, b]", "both have models"),
        ("serve", "models: {model: a}", "`models` must be a list"),
        ("serve", "models:\n- model: a\n  dtype: half\n  model: b", "line 2 has `model` twice: start each"),
        ("serve", "models: [a]\nmodels: [b]", "has `models` twice"),
        ("serve", "models: [a, {dtype: half}]", "entry 2 of `models` has no `model`"),
        ("serve", "models: [{model: a, api-key: sesame}]", "^a: --api-key holds for the whole server"),
        ("serve", "models: [{model: a, hf-token: sesame}]", "hold for the whole server"),
        ("serve", "models: [{model: a, max-num-seqs: 0}]", "^a: --max-num-seqs .* cannot be 0"),
        ("serve", "models: [{model: a, max-modle-len: 9}]", "did you mean --max-model-len"),
        ("serve", "models: [{model: a, pipeline-parallel-size: 2}]", "cannot be used"),
        ("frontend", "models: [{model: a, dtype: half}]", "does not take --dtype"),
    ],
)
def test_a_mistake_is_named(models, line, config, message):
    with pytest.raises(SetupError, match=message) as error:
        models(line, config)
    assert "sesame" not in str(error.value)
