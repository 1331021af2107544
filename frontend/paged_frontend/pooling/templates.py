"""Words the input of a language model that embeds or scores, with a chat template whose roles tell the texts apart."""

import re
import secrets
from pathlib import Path
from typing import Any, NamedTuple

from paged_common.text.tokenizer import Tokenizer
from paged_inference_engine.api import RequestError
from paged_inference_engine.files.task import Embedder

from ..chat.template import ChatTemplate
from .recipe import Recipe

_MARK = secrets.token_hex(16)  # This stands for the last text. No other text can spell it.
_READS_DOCUMENTS = re.compile("""["']document["']""")


class Wording:
    def __init__(self, template: ChatTemplate, variables: dict[str, Any]) -> None:
        self._template = template
        self._variables = variables

    def around(self, prompt: str, query: str | None, variables: dict[str, Any]) -> tuple[str, str]:
        """Returns what goes before and after that query's document or, with no query, a single text."""
        before, mark, after = self.render(prompt, query, _MARK, variables).partition(_MARK)
        if not mark:
            role = "user" if query is None else "document"
            raise RequestError(f"the chat template drops the role {role}: give another with --chat-template", "model")
        return before, after

    def render(self, prompt: str, query: str | None, text: str, variables: dict[str, Any]) -> str:
        turns = [("system", prompt)] if prompt else []
        turns += [("user", text)] if query is None else [("query", query), ("document", text)]
        messages = [{"role": role, "content": content} for role, content in turns]
        variables = self._variables | variables
        opens_reply = bool(variables.pop("add_generation_prompt", False))
        return self._template.render(messages, add_generation_prompt=opens_reply, variables=variables)


class Wordings(NamedTuple):
    """An input that has no wording gets only the tokenizer's own special tokens."""

    for_texts: Wording | None = None
    for_pairs: Wording | None = None


def load_wordings(folder: Path, recipe: Recipe, tokenizer: Tokenizer, override: str | Path | None) -> Wordings:
    template = ChatTemplate.load(folder, tokenizer, override)
    own = Wording(template, recipe.template_variables) if template else None
    if isinstance(recipe.task, Embedder):
        return Wordings(for_texts=own if recipe.templated else None)
    if template and (recipe.templated or override or _READS_DOCUMENTS.search(template.source)):
        return Wordings(for_pairs=own)
    if recipe.trained_pair_template:
        return Wordings(for_pairs=Wording(ChatTemplate(recipe.trained_pair_template, {}), recipe.template_variables))
    return Wordings()
