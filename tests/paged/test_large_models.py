"""Large published models pass the engine's checks on one machine of H200s, which have 141 GB each."""

import json

import pytest

from paged.fit.cards import gpus_named
from paged.fit.forecast import BOUNDLESS, forecast, rank_counts
from paged_inference_engine import EngineConfig, SetupError
from paged_inference_engine.families import read_spec
from paged_inference_engine.machine.settle import settle
from tests.paged.published_configs import PUBLISHED

(H200,) = gpus_named("H200")
# Each has the billions of weights in its layers, and every --tp on which it holds its whole context.
EXPECTED = {
    "deepseek-v3": (669, [8]),
    "glm-4.7": (351, [8]),
    "glm-4.7-flash": (29, [1, 2, 4]),
    "kimi-k2.5": (1024, [8]),
    "laguna-s": (117, [1, 2, 4, 8]),
    "laguna-xs": (33, [1, 2, 4, 8]),
    "mimo-v2-flash": (308, [4, 8]),
    "minimax-m2.7": (227, [4, 8]),
    "muse-glimmer-30b": (25, [1, 2, 4, 8]),
    "nemotron-3-nano": (31, [1, 2, 4, 8]),
    "nemotron-3-super": (120, [2, 4, 8]),
    "nemotron-3.5-lightning": (31, [1, 2, 4, 8]),
    "qwen3-next": (79, [2, 4, 8]),
}


@pytest.fixture
def spec_of(tmp_path):
    def read(name, **changes):
        (tmp_path / "config.json").write_text(json.dumps(PUBLISHED[name] | changes))
        return read_spec(tmp_path)

    return read


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_it_holds_its_whole_context_on_at_most_eight_cards(spec_of, name):
    spec = spec_of(name)
    config = EngineConfig()
    forecasts = [forecast(config, spec, H200, ranks=ranks, stream_len=4096) for ranks in rank_counts(config, spec)]
    whole = [each.ranks for each in forecasts if each.start and each.start.context == spec.max_positions]
    assert (round(spec.weights_read() / 1e9), whole) == EXPECTED[name]


@pytest.mark.parametrize(
    ("name", "ranks", "asked", "expected"),
    [
        ("qwen3-next", 4, None, False),  # Its slices have 128 units,
        ("qwen3-next", 8, None, True),  # and then 64.
        ("minimax-m2.7", 4, None, False),  # Its slices are three blocks of FP8,
        ("minimax-m2.7", 8, None, True),  # and then one and a half.
        ("glm-4.7", 8, None, False),  # These have 192 units too, but no groups to cut.
        ("qwen3-next", 4, True, True),
        ("qwen3-next", 8, False, False),
    ],
)
def test_experts_go_whole_by_the_flag_or_else_where_slices_are_poor(spec_of, name, ranks, asked, expected):
    config = EngineConfig(tensor_parallel_size=ranks, enable_expert_parallel=asked)
    assert settle(config, spec_of(name), BOUNDLESS).enable_expert_parallel is expected


def test_experts_that_ranks_cannot_divide_are_sliced_or_else_refused(spec_of):
    spec = spec_of("qwen3-next", n_routed_experts=100)
    assert not settle(EngineConfig(tensor_parallel_size=8), spec, BOUNDLESS).enable_expert_parallel
    with pytest.raises(SetupError, match="--tp 8 does not divide the model's 100 experts"):
        settle(EngineConfig(tensor_parallel_size=8, enable_expert_parallel=True), spec, BOUNDLESS)
