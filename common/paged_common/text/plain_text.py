"""Tokenizes text in which a special token's spelling is only text.

A chat holds both kinds: the template's special tokens, and look-alikes that a user typed. It must still be tokenized in
one piece, since spaces and merges depend on what is next to them. So the real ones are written as secret aliases, which
a second tokenizer knows in place of the special tokens. The two share one vocabulary in memory.
"""

import re
import secrets
from collections.abc import Iterable
from itertools import groupby

import tokenizers

_EDGE = "\U0010fffd"  # a character for private use, so that no other added token runs into an alias


class PlainEncoder:
    def __init__(self, original: tokenizers.Tokenizer) -> None:
        self._rust = tokenizers.Tokenizer(original.model)
        self._rust.normalizer = original.normalizer
        self._rust.pre_tokenizer = original.pre_tokenizer

        secret = secrets.token_hex(8)
        self.aliases: dict[str, str] = {}  # for each special token's spelling
        added: dict[int, tokenizers.AddedToken] = {}
        for id, token in original.get_added_tokens_decoder().items():
            if token.special:
                alias = f"{_EDGE}{secret}{id}{_EDGE}"
                self.aliases[token.content] = alias
                added[id] = tokenizers.AddedToken(alias, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
            else:
                added[id] = token
        self._rust.add_tokens(list(added.values()))

        # Added tokens get other ids here, so they are translated back.
        own_ids = {token.content: id for id, token in self._rust.get_added_tokens_decoder().items()}
        self._translations = {own_ids[token.content]: [id] for id, token in added.items()}
        self._translations |= self._special_pieces_spelt_out()

    def encode_all(self, texts: list[str]) -> list[list[int]]:
        encodings = self._rust.encode_batch_fast(texts, add_special_tokens=False)
        return [[id for token in each.ids for id in self._translations.get(token, (token,))] for each in encodings]

    def _special_pieces_spelt_out(self) -> dict[int, list[int]]:
        """A vocabulary may hold `<s>` as an ordinary piece too, which merges can then reach. It is cut into characters.

        The unknown token is left alone, since it also stands for text that has no other spelling.
        """
        model = self._rust.model
        spelt_out = {}
        for spelling in self.aliases:
            id = model.token_to_id(spelling)
            if id is not None and spelling != getattr(model, "unk_token", None):
                spelt_out[id] = [piece.id for character in spelling for piece in model.tokenize(character)]
        return spelt_out


def pattern_for_any(texts: Iterable[str]) -> str:
    """Returns a regular expression for the longest of these texts that starts at a place.

    It is a trie, because `re` tries a flat list one by one, and a tokenizer may have a thousand special tokens.
    """
    distinct = set(texts)
    branches = []
    for first, group in groupby(sorted(distinct - {""}), key=lambda text: text[0]):
        branches.append(re.escape(first) + pattern_for_any(text[1:] for text in group))
    if "" in distinct:
        branches.append("")
    if not branches:
        return "(?!)"  # matches nowhere
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
