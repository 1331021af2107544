"""Reads how a pooling model's inputs were tokenized in training, where tokenizer.json alone does not say.

Until Transformers 5, `add_bos_token` and `add_eos_token` in tokenizer_config.json went before the special tokens that
tokenizer.json adds. sentence-transformers passes its own `tokenizer_args` on top of both.
"""

from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from paged_common.text.tokenizer import PairFrame, Tokenizer
from paged_inference_engine.api import SetupError
from paged_inference_engine.files.end_tokens import read_tokenizer_config
from paged_inference_engine.files.json_files import Json, problem_in
from paged_inference_engine.files.task import TRANSFORMER_SETTINGS

from .inputs import Side

# These arguments would change how a text is split, so they may only repeat what tokenizer_config.json says.
SPLITTING = (
    *("add_prefix_space", "legacy", "split_special_tokens", "strip_accents", "tokenize_chinese_chars"),
    *("bos_token", "eos_token", "cls_token", "sep_token"),
)


class _Keys(BaseModel):
    model_config = ConfigDict(defer_build=True)

    model_max_length: float | None = Field(None, gt=0)  # A tokenizer with no limit has 1e30.
    truncation_side: Side | None = None
    add_bos_token: bool | None = None
    add_eos_token: bool | None = None
    do_lower_case: bool | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Tokenizing:
    longest: int | None  # in tokens. It is often less than the model has positions for
    lowercases: bool
    truncation_side: Side
    adds_bos: bool | None  # None leaves it to tokenizer.json
    adds_eos: bool | None

    def text_frame(self, tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
        """Returns the tokens that go before and after a single text."""
        opening, ending = tokenizer.special_tokens_around()
        return self._opening(opening, tokenizer), self._ending(ending, tokenizer)

    def pair_frame(self, tokenizer: Tokenizer) -> PairFrame:
        """Where the settings overrule tokenizer.json, each text of a pair is framed as a single text is."""
        frame = tokenizer.pair_frame()
        opening, ending = self.text_frame(tokenizer)
        if (opening, ending) == tokenizer.special_tokens_around():
            return frame
        return replace(frame, opening=opening, between=ending + opening, ending=ending)

    def _opening(self, tokens: list[int], tokenizer: Tokenizer) -> list[int]:
        bos = _special_token(tokenizer, "bos_token")
        if self.adds_bos is False:
            return [token for token in tokens if token not in bos]
        return bos if self.adds_bos and not tokens else tokens

    def _ending(self, tokens: list[int], tokenizer: Tokenizer) -> list[int]:
        eos = _special_token(tokenizer, "eos_token")
        if self.adds_eos is False:
            return [token for token in tokens if token not in eos]
        return eos if self.adds_eos and not tokens else tokens


def read_tokenizing(folder: Path, arguments: Json, *, max_seq_length: int | None, lowercases: bool) -> Tokenizing:
    """The last three parameters are what sentence_bert_config.json says."""
    config = read_tokenizer_config(folder)
    own = _validated(config, folder / "tokenizer_config.json")
    passed = _validated(arguments, folder / TRANSFORMER_SETTINGS)
    changed = [key for key in SPLITTING if key in config and arguments.get(key, config[key]) != config[key]]
    changed += [key for key in SPLITTING if key not in config and arguments.get(key)]
    if own.do_lower_case and passed.do_lower_case is False:
        changed.append("do_lower_case")
    if changed:
        problem = f"{folder / TRANSFORMER_SETTINGS} passes the tokenizer another {changed[0]}, which is not supported"
        raise SetupError(f"{problem}: load the model with sentence-transformers, and save it again")
    longest = passed.model_max_length or max_seq_length or own.model_max_length
    # Many tokenizers are saved with a False that their class never reads, so only a True counts there.
    return Tokenizing(
        longest=int(longest) if longest else None,
        lowercases=lowercases or bool(passed.do_lower_case),
        truncation_side=passed.truncation_side or own.truncation_side or "right",
        adds_bos=(own.add_bos_token or None) if passed.add_bos_token is None else passed.add_bos_token,
        adds_eos=(own.add_eos_token or None) if passed.add_eos_token is None else passed.add_eos_token,
    )


def _special_token(tokenizer: Tokenizer, name: str) -> list[int]:
    """Returns the token's id in a list, which is empty if the tokenizer has no such token."""
    text = tokenizer.special_tokens.get(name, "")
    return [tokenizer.added_ids[text]] if text in tokenizer.added_ids else []


def _validated(keys: Json, path: Path) -> _Keys:
    try:
        return _Keys.model_validate(keys)
    except ValidationError as errors:
        raise SetupError(f"{path} {problem_in(errors)}") from None
