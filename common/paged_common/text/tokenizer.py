"""Text to token ids and back, from a model's `tokenizer.json`. Safe to share between threads."""

import json
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import tokenizers

from paged_inference_engine.api import SetupError
from paged_inference_engine.files.end_tokens import read_tokenizer_config
from paged_inference_engine.files.json_files import read_optional

SPECIAL_NAMES = ("bos_token", "eos_token", "pad_token", "unk_token", "sep_token", "cls_token", "mask_token")

# A byte-level vocabulary writes a printable byte as itself, and the others, in order, as the characters from U+0100.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {chr(256 + i): byte for i, byte in enumerate(_UNPRINTABLE)}


@dataclass(frozen=True, slots=True, kw_only=True)
class PairFrame:
    """The special tokens that a tokenizer puts around two texts."""

    opening: list[int]
    between: list[int]
    ending: list[int]
    marks_second: bool  # as of another type


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        path = folder / "tokenizer.json"
        self.config, model_config = read_tokenizer_config(folder), read_optional(folder / "config.json")
        is_llama = str(self.config.get("tokenizer_class")).startswith("LlamaTokenizer")
        try:
            text = path.read_text("utf-8-sig")
            if is_llama and model_config.get("model_type", "llama") == "llama":
                text = _as_llama_is_read(text, self.config)
            self._rust = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # the library raises plain Exception
            raise SetupError(f"cannot load the tokenizer from {path}: {error}") from None
        known = self._rust.get_added_tokens_decoder()
        listed = {int(id): token for id, token in (self.config.get("added_tokens_decoder") or {}).items()}
        self._rust.add_tokens([tokenizers.AddedToken(**listed[id]) for id in sorted(listed.keys() - known.keys())])
        self._rust.no_truncation()
        self._rust.no_padding()
        self._anchor = self.encode("a", add_special_tokens=False)
        self.token_bytes = cache(self._token_bytes)
        # SentencePiece puts a space before a text's first word, and so do the models that it has trained.
        self.adds_space = b"".join(map(self.token_bytes, self._anchor)) == b" a" and self.decode(self._anchor) == "a"

        self.vocab_size: int = self._rust.get_vocab_size()
        added = self._rust.get_added_tokens_decoder()
        self.added_ids = {token.content: id for id, token in added.items()}  # never split, special or not
        self.special_ids = frozenset(id for id, token in added.items() if token.special)
        self.special_tokens: dict[str, str] = {}
        for name in SPECIAL_NAMES:
            token, id = self.config.get(name), model_config.get(f"{name}_id")
            if name not in self.config and isinstance(id, int) and id in self.special_ids:  # GPT-2 names them only here
                token = self._rust.id_to_token(id)
            if token:
                self.special_tokens[name] = token["content"] if isinstance(token, dict) else token

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """A rendered chat already has its special tokens. The batch call is the one that releases the GIL."""
        return self._rust.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def encode_all(self, texts: list[str]) -> list[list[int]]:
        """On all cores, and with no special tokens."""
        return [encoding.ids for encoding in self._rust.encode_batch_fast(texts, add_special_tokens=False)]

    def pair_frame(self) -> PairFrame:
        pair = self._rust.encode("a", "a")
        ids, added = pair.ids, pair.special_tokens_mask
        own = [position for position, is_added in enumerate(added) if not is_added]
        half, inputs = len(self._anchor), self.config.get("model_input_names")
        return PairFrame(
            opening=ids[: own[0]],
            between=ids[own[half - 1] + 1 : own[half]],
            ending=ids[own[-1] + 1 :],
            marks_second=pair.type_ids[-1] == 1 and (inputs is None or "token_type_ids" in inputs),
        )

    def decode(self, tokens: list[int], skip_special_tokens: bool = False) -> str:
        """A whole text. To continue one, use `Detokenizer`: this drops a SentencePiece token's first space."""
        return self._rust.decode_batch([tokens], skip_special_tokens=skip_special_tokens)[0]

    def piece(self, token: int) -> str:
        """The vocabulary's own spelling. Empty for the spare ids of a model whose embedding is padded."""
        return self._rust.id_to_token(token) or ""

    def to_json(self) -> str:
        return self._rust.to_str()

    def _token_bytes(self, token: int) -> bytes:
        """What a token adds in the middle of a text. It may be only part of a character."""
        text = self._rust.decode([*self._anchor, token], False).removeprefix(self._rust.decode(self._anchor, False))
        if "\ufffd" not in text:
            return text.encode()
        piece = self.piece(token)
        if re.fullmatch("<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        return bytes(map(_BYTE_OF.__getitem__, piece)) if _BYTE_OF.keys() >= set(piece) else text.encode()


def _as_llama_is_read(text: str, config: dict[str, Any]) -> str:
    """Transformers takes only the vocabulary from a Llama model's SentencePiece file, and puts spaces in by itself.

    Older files do that in a normalizer, under which `<s>` is not found in the middle of a text.
    """
    spec = json.loads(text)
    if not spec["model"].get("byte_fallback"):
        return text
    scheme = "never" if config.get("add_prefix_space") is False else "always" if config.get("legacy") else "first"
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    return json.dumps(spec | {"normalizer": None, "pre_tokenizer": spaces})
