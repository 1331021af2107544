"""That builds with more or fewer fields understand each other."""

from typing import get_args

import msgpack
import pytest

from paged_common.link import messages
from paged_common.link.wire import decode, encode
from paged_inference_engine.api import Logprob, Sampling, Stats
from tests.infos import pretended_info

STATS = Stats(*range(9))
INFO = pretended_info(pages=20)
SUBMIT = messages.Submit("id", [1, 2], 1, Sampling(logit_bias={3: 1}), 1, "grammar", True, "group", -3, False, True)
WELCOME = messages.Welcome("boot", 1, "model", INFO, STATS, {"model_type": "llama"}, "fp_1")
EXAMPLES = [
    *(messages.Hello(), messages.Ping(), SUBMIT, messages.Abort("id"), messages.Proceed("id"), WELCOME),
    messages.Report([("id", 2, [5], [Logprob(-1.0, [(5, -1.0)])], "stop", 0, None, None)], 1, STATS),
    *(messages.Accepted("id"), messages.Refused("id", "why", "prompt"), messages.Returned(["id"], yielded=True)),
    *(messages.Goodbye("why", draining=True)),
]


@pytest.mark.parametrize("kind", get_args(messages.LinkMessage))
def test_a_field_from_a_later_build_is_ignored(kind):
    (message,) = (example for example in EXAMPLES if isinstance(example, kind))
    protocol, name, fields = msgpack.unpackb(encode(message), strict_map_key=False)
    assert decode(msgpack.packb([protocol, name, {"from_the_future": [1]} | fields])) == message
