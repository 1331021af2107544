"""That builds with more or fewer fields understand each other."""

from dataclasses import replace
from typing import get_args

import msgpack
import pytest

from paged_common import messages
from paged_common.wire import FIRST_PROTOCOL, PROTOCOL, decode, encode
from paged_inference_engine.api import Info, Limits, Logprob, Sampling, Stats

STATS = Stats(*range(9))
INFO = Info("cpu", "float32", Limits(300, 100, 200), 4, (2,), 256)
SUBMIT = messages.Submit("id", [1, 2], 1, Sampling(logit_bias={3: 1}), 1, "grammar", True, "group", -3, False, True)
WELCOME = messages.Welcome("boot", 1, "model", "print", INFO, STATS, PROTOCOL, {"model_type": "llama"}, "fp_1")
EXAMPLES = [
    *(messages.Hello(), messages.Ping(), SUBMIT, messages.Abort("id"), messages.Proceed("id"), WELCOME),
    messages.Report([("id", 2, [5], [Logprob(-1.0, [(5, -1.0)])], "stop", 0, None)], 1, STATS),
    *(messages.Accepted("id"), messages.Refused("id", "why", "prompt"), messages.Returned(["id"], yielded=True)),
    *(messages.Result("id", [0.5]), messages.Goodbye("why", draining=True)),
]


@pytest.mark.parametrize("kind", get_args(messages.LinkMessage))
def test_a_field_from_a_later_build_is_ignored(kind):
    (message,) = (example for example in EXAMPLES if isinstance(example, kind))
    protocol, name, fields = msgpack.unpackb(encode(message), strict_map_key=False)
    assert decode(msgpack.packb([protocol, name, {"from_the_future": [1]} | fields])) == (message, PROTOCOL)


def test_the_first_protocol_carries_a_whole_welcome_and_gives_other_new_fields_their_defaults():
    assert decode(encode(WELCOME, FIRST_PROTOCOL)) == (WELCOME, FIRST_PROTOCOL)
    as_released = replace(SUBMIT, group="", priority=0, streamed=True, interrupted=False)
    assert decode(encode(SUBMIT, FIRST_PROTOCOL)) == (as_released, FIRST_PROTOCOL)
