"""Translates a `tiktoken.model` into a `tokenizer.json`, so that all later code knows only the second.

Each line of that file is a token's bytes in base64, and its id. tiktoken always joins the two neighbours that make the
token with the lowest id. So every way to cut a token into two others is a merge, in the order of the ids.
"""

import base64
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

from paged_inference_engine.api import SetupError
from paged_inference_engine.families.tokenizer_repairs import TiktokenRules
from paged_inference_engine.files.json_files import Json

from ..byte_level import CHARACTER_OF

TIKTOKEN_FILE = "tiktoken.model"


def as_tokenizer_json(path: Path, rules: TiktokenRules, tokenizer_config: Json) -> str:
    vocabulary = _read_vocabulary(path)
    merges = [
        (token[:cut], token[cut:])
        for token in vocabulary
        for cut in range(1, len(token))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=True))
    split = pre_tokenizers.Split(Regex(rules.split_pattern), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, as_bytes])
    tokenizer.decoder = decoders.ByteLevel()

    named = tokenizer_config.get("added_tokens_decoder") or {}
    reserved = range(len(vocabulary), len(vocabulary) + rules.reserved_ids)
    if not named or not all(int(id) in reserved for id in named):
        ids = f"ids from {reserved.start} to {reserved.stop - 1}"
        raise SetupError(f"{path} needs a tokenizer_config.json whose added tokens have {ids}: copy the whole model")
    for id in reserved:
        token = named.get(str(id), {"content": rules.unnamed_token.format(id), "special": True})
        tokenizer.add_tokens([AddedToken(token["content"], special=token.get("special", False), normalized=False)])
        if tokenizer.token_to_id(token["content"]) != id:
            raise SetupError(f"{path} and tokenizer_config.json give {token['content']} two ids")
    return tokenizer.to_str()


def _read_vocabulary(path: Path) -> dict[str, int]:
    """Returns each token's id, from the lowest on, with the token spelt as a byte-level vocabulary does."""
    try:
        lines = (line.split() for line in path.read_bytes().splitlines() if line)
        tokens = {int(id): base64.b64decode(token, validate=True) for token, id in lines}
        in_order = [tokens[id] for id in range(len(tokens))]
    except (ValueError, KeyError):
        raise SetupError(f"{path} is not a list of tokens in base64 with their ids: download it again") from None
    return {"".join(CHARACTER_OF[byte] for byte in token): id for id, token in enumerate(in_order)}
