"""What survives the wire, what is refused on arrival, and what builds with other fields make of each other."""

from functools import reduce
from typing import get_args

import pytest
from msgspec import msgpack, structs

from paged_common.link import messages
from paged_common.link.wire import PROTOCOL, BadMessage, decode, encode
from paged_inference_engine.api import Logprob, PoolingParams, Question, Questions, Sampling, Stats, Update
from paged_inference_engine.spec.images import Size, Tiling
from tests.infos import pretended_info

STATS = Stats(*range(9))
BUDGET = messages.ThoughtBudget(5, is_open=True, begin="<t>", begin_again="", ends=("</t>",), closings=("\n</t>",))
TILING = Tiling(resizes=(Size(3, 2), Size(4, 2)), resample=1, tile=Size(2, 2), overview=True)
LOAD = messages.AdapterLoad(id="1", name="tuned", source="./tuned", base="org/model", digest="2")
SUBMIT = messages.Submit(
    id="id",
    tokens=[1, 2],
    prompt_len=1,
    sampling=Sampling(logit_bias={3: 1}, stop_token_ids=(4,), seed=-(2**63), temperature=0),
    score_from=1,
    grammar="start: /é+/",
    token_filter=messages.TokenFilter(b"\xff\x00", ((1, 2), (3,)), BUDGET),
    pooling=PoolingParams(skipped=1, second_text=2),
    questions=Questions([Question("choice", (1, 2), [(2, 3)])], state_end=1),
    images=(messages.PlacedImage(start=0, end=1, digest=b"\xff", tiling=TILING, place="input.0"),),
    adapter=LOAD,
    group="group",
    priority=-3,
    streamed=False,
    interrupted=True,
    solo=True,
)
LOGPROB = Logprob(-1.0, [(6, -0.5)], rank=2)
UPDATE = Update("id", 2, [5], [LOGPROB], "error", cached=1, error="why", pooled=[0.5], fault="model")
REPORT = messages.Report([messages.LinkUpdate(*UPDATE)], submits=1, stats=STATS)
WEIGHTS = messages.WeightsOrder(stamp=3, source="folder", digest="1")
EXAMPLES = [
    messages.ReadAdapter(LOAD),
    messages.FilesRead(id="1", error="why"),
    messages.AdaptersInUse(frozenset({"1", "2"})),
    messages.Switches(
        paused=True,
        paused_stamp=2**62,
        cache_stamp=7,
        adapters={"tuned": messages.AdapterOrder(stamp=9, load=LOAD)},
        weights=WEIGHTS,
        sleep=messages.SleepOrder(stamp=1, is_asleep=True, freed=("weights",), level=2),
    ),
    messages.CheckWeights(id="1", source="folder"),
    messages.WeightsInUse(stamp=4, earlier=(WEIGHTS,)),
    messages.Hello(),
    messages.Ping(),
    SUBMIT,
    messages.Attach("group", b"\xff", b"file"),
    messages.Detach("group"),
    messages.Abort("id"),
    messages.Proceed("id"),
    messages.Welcome("boot", 1, "model", pretended_info(state_pages=2), STATS, {"a": "b"}, "fp_1", {"tuned": "2"}),
    REPORT,
    messages.Accepted("id"),
    messages.Refused("id", "why", "prompt"),
    messages.Returned(["id"], yielded=True),
    messages.Draining(),
    messages.Goodbye("why", draining=True),
]


def changed(message, **fields):
    protocol, kind, sent = msgpack.decode(encode(message))
    return msgpack.encode([protocol, kind, sent | fields])


@pytest.mark.parametrize("kind", get_args(messages.LinkMessage))
def test_every_message_arrives_as_it_was_sent(kind):
    (message,) = (example for example in EXAMPLES if isinstance(example, kind))
    assert decode(encode(message)) == message


def test_an_update_keeps_each_value_under_its_own_name():
    (arrived,) = decode(encode(REPORT)).updates
    assert structs.asdict(arrived) == UPDATE._asdict()


def test_a_later_build_may_add_to_a_report_its_stats_and_its_updates():
    _, _, sent = msgpack.decode(encode(REPORT))
    stats = {"added_first": 1} | sent["stats"]
    updates = [[*update, "added last"] for update in sent["updates"]]
    assert decode(changed(REPORT, added=[1], stats=stats, updates=updates)) == REPORT


@pytest.mark.parametrize(
    "fields",
    [
        {"tokens": [-1]},
        {"tokens": [2**31]},
        {"tokens": "private text"},
        {"prompt_len": -1},
        {"sampling": {"temperature": float("nan")}},
        {"sampling": {"min_tokens": 2, "max_tokens": 1}},
        {"sampling": "private text"},
        {"token_filter": {"allowed": b"", "banned": [[]]}},
        {"questions": {"questions": [{"kind": "private text", "wording": [0, 1], "options": []}], "state_end": 0}},
    ],
    ids=str,
)
def test_a_bad_value_is_refused_and_never_quoted(fields):
    with pytest.raises(BadMessage, match=r"^it sent a malformed message$"):
        decode(changed(SUBMIT, **fields))


@pytest.mark.parametrize("frame", [[1, "Hello"], [1, "Goodbye", "why", False], [2, "Hello", {}], [PROTOCOL + 1]])
def test_another_version_is_named_whatever_its_layout(frame):
    with pytest.raises(BadMessage, match=f"version {frame[0]}, not {PROTOCOL}: run one release on both sides"):
        decode(msgpack.encode(frame))


def test_switches_agree_in_any_order_and_forget_only_old_unloads():
    def ordered(name, stamp, load=None, is_permanent=False):
        order = messages.AdapterOrder(stamp=stamp, load=load, is_permanent=is_permanent)
        return messages.Switches(adapters={name: order})

    unloads = [ordered(f"policy-{n}", 10 + n) for n in range(messages.REMEMBERED_UNLOADS + 1)]
    others = [ordered("kept", 2, LOAD), ordered("kept", 1), ordered("given", 3, is_permanent=True)]
    forwards = reduce(messages.Switches.merged, others + unloads)
    assert forwards == reduce(messages.Switches.merged, reversed(others + unloads))
    assert forwards.adapters["kept"].load == LOAD
    assert {"given", "policy-1"} <= forwards.adapters.keys() and "policy-0" not in forwards.adapters
