import random

import pytest

from paged_common.link.messages import TokenFilter
from paged_common.text.tokenizer import Tokenizer
from paged_frontend.jobs.token_filter import token_filter
from paged_worker.filtering import Filtered
from tests.frontend.folders import tokenizer_folder

VOCAB = 11


def allowed(constraint):
    bits = int.from_bytes(constraint.mask(), "little")
    return {token for token in range(bits.bit_length()) if bits >> token & 1}


@pytest.mark.parametrize("seed", range(20))
def test_a_mask_bans_just_the_endings_however_the_reply_was_resumed(seed):
    rng = random.Random(seed)
    banned = [rng.choices(range(3), k=rng.randint(2, 5)) for _ in range(6)] + [[9], [0, VOCAB + 9]]
    rules, output = TokenFilter(b"", tuple(map(tuple, banned))), []
    undisturbed = Filtered(rules, VOCAB, None)
    for token in rng.choices(range(3), k=60):
        endings = {last for *start, last in banned if output[len(output) - len(start) :] == start}
        assert allowed(undisturbed) == allowed(Filtered(rules, VOCAB, None, output)) == set(range(VOCAB)) - endings
        undisturbed.advance(token)
        output.append(token)


@pytest.mark.parametrize("family", ["qwen", "llama2"])
def test_a_word_is_banned_with_a_space_before_it_and_without(tmp_path, family):
    tokenizer = Tokenizer(tokenizer_folder(tmp_path, family))
    banned = token_filter(None, ["fox"], tokenizer, tokenizer.vocab_size).banned
    assert {b"fox", b" fox"} <= {b"".join(map(tokenizer.token_bytes, tokens)) for tokens in banned}
