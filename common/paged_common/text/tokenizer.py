"""Turns text into token ids and back, with a model's `tokenizer.json`. It is safe to share between threads."""

import re
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import tokenizers

from paged_inference_engine.api import SetupError
from paged_inference_engine.families.tokenizer_repairs import repaired_tokenizer
from paged_inference_engine.files.end_tokens import read_tokenizer_config
from paged_inference_engine.files.json_files import Json, read_optional

from ..byte_level import BYTE_OF
from .plain_text import PlainEncoder

SPECIAL_NAMES = ("bos_token", "eos_token", "pad_token", "unk_token", "sep_token", "cls_token", "mask_token")


@dataclass(frozen=True, slots=True, kw_only=True)
class PairFrame:
    """A tokenizer puts these special tokens around two texts."""

    opening: list[int]
    between: list[int]
    ending: list[int]
    marks_second: bool  # the second text has token type 1


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        self.config = read_tokenizer_config(folder)
        model_config = read_optional(folder / "config.json")
        self._rust = _load(folder / "tokenizer.json", self.config, model_config)

        self._anchor = self.encode("a", add_special_tokens=False)  # a token is decoded after it, as in mid-text
        self.token_bytes = cache(self._token_bytes)
        # SentencePiece puts a space before a text's first word, and so do the models that it has trained.
        self.adds_space = b"".join(map(self.token_bytes, self._anchor)) == b" a" and self.decode(self._anchor) == "a"

        self.vocab_size: int = self._rust.get_vocab_size()
        added = self._rust.get_added_tokens_decoder()
        self.added_ids = {token.content: id for id, token in added.items()}  # never split, special or not
        self.special_ids = frozenset(id for id, token in added.items() if token.special)
        self.special_tokens = self._named_special_tokens(model_config)

    def encode(self, text: str, add_special_tokens: bool = True, plain: bool = False) -> list[int]:
        """In a `plain` text, a special token's spelling stays text, and only its alias gives that token."""
        if plain:
            before, after = self.special_tokens_around() if add_special_tokens else ([], [])
            return before + self._plain.encode_all([text])[0] + after
        # The batch call is the one that releases the GIL.
        return self._rust.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def encode_all(self, texts: list[str], plain: bool = False) -> list[list[int]]:
        """Tokenizes the texts on all cores, and puts no special tokens around them."""
        if plain:
            return self._plain.encode_all(texts)
        return [encoding.ids for encoding in self._rust.encode_batch_fast(texts, add_special_tokens=False)]

    @property
    def aliases(self) -> dict[str, str]:
        """Maps each special token's spelling to the secret one that gives that token in a `plain` text."""
        return self._plain.aliases

    def special_tokens_around(self) -> tuple[list[int], list[int]]:
        """Returns the tokens that the tokenizer puts before any text, and those that it puts after."""
        framed = self.encode("a")
        start = framed.index(self._anchor[0])
        return framed[:start], framed[start + len(self._anchor) :]

    def pair_frame(self) -> PairFrame:
        pair = self._rust.encode("a", "a")
        text_positions = [position for position, is_added in enumerate(pair.special_tokens_mask) if not is_added]
        first = text_positions[: len(self._anchor)]
        second = text_positions[len(self._anchor) :]
        input_names = self.config.get("model_input_names")
        takes_token_types = input_names is None or "token_type_ids" in input_names
        return PairFrame(
            opening=pair.ids[: first[0]],
            between=pair.ids[first[-1] + 1 : second[0]],
            ending=pair.ids[second[-1] + 1 :],
            marks_second=pair.type_ids[-1] == 1 and takes_token_types,
        )

    def decode(self, tokens: list[int], skip_special_tokens: bool = False) -> str:
        """Decodes a whole text. It drops SentencePiece's first space, so use `Detokenizer` to continue a text."""
        return self._rust.decode_batch([tokens], skip_special_tokens=skip_special_tokens)[0]

    def piece(self, token: int) -> str:
        """Returns the vocabulary's own spelling, which is empty for the spare ids of a padded embedding."""
        return self._rust.id_to_token(token) or ""

    def to_json(self) -> str:
        return self._rust.to_str()

    @cached_property
    def _plain(self) -> PlainEncoder:
        return PlainEncoder(self._rust)

    def _named_special_tokens(self, model_config: Json) -> dict[str, str]:
        """Finds the spellings of `bos_token` and its kin. Some models give only their ids, in config.json."""
        named = {}
        for name in SPECIAL_NAMES:
            token = self.config.get(name)
            id = model_config.get(f"{name}_id")
            if name not in self.config and isinstance(id, int) and id in self.special_ids:
                token = self._rust.id_to_token(id)
            if token:
                named[name] = token["content"] if isinstance(token, dict) else token
        return named

    def _token_bytes(self, token: int) -> bytes:
        """Returns what a token adds in the middle of a text, which may be only part of a character.

        llguidance's `decode_bytes` cannot do this job: it refuses the WordPiece and Unigram tokenizers of embedders,
        loses the byte 0xFF, and invents text for the spare ids of a padded embedding.
        """
        before = self._rust.decode(self._anchor, skip_special_tokens=False)
        text = self._rust.decode([*self._anchor, token], skip_special_tokens=False).removeprefix(before)
        if "\ufffd" not in text:
            return text.encode()
        piece = self.piece(token)
        if re.fullmatch("<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        if all(character in BYTE_OF for character in piece):
            return bytes(BYTE_OF[character] for character in piece)
        return text.encode()


def _load(path: Path, config: Json, model_config: Json) -> tokenizers.Tokenizer:
    """Loads the file, with any added tokens that only `tokenizer_config.json` lists."""
    try:
        rust = tokenizers.Tokenizer.from_str(repaired_tokenizer(path.read_text("utf-8-sig"), config, model_config))
    except Exception as error:  # the library raises plain Exception
        raise SetupError(f"cannot load the tokenizer from {path}: {error}") from None
    listed = {int(id): token for id, token in (config.get("added_tokens_decoder") or {}).items()}
    missing = sorted(listed.keys() - rust.get_added_tokens_decoder().keys())
    rust.add_tokens([tokenizers.AddedToken(**listed[id]) for id in missing])
    rust.no_truncation()
    rust.no_padding()
    return rust
