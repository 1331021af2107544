"""The wording that a language model needs around its input: a chat template whose roles tell the texts apart."""

import re
import secrets
from pathlib import Path
from typing import Any

from paged_common.text.tokenizer import Tokenizer
from paged_inference_engine.api import RequestError
from paged_inference_engine.files.task import Embedder, TokenScorer

from ..chat.template import ChatTemplate
from .recipe import Recipe

TURN_START, TURN_END = "<|im_start|>", "<|im_end|>"
# What Qwen3-Reranker was trained on. Its first release has only the template of the chat model that it came from.
QWEN3_RERANKER = """\
{% set text = namespace(system="Given a web search query, retrieve relevant passages that answer the query") %}
{% if messages[0].role == "system" %}{% set text.system = messages[0].content %}{% endif %}
<|im_start|>system
Judge whether the Document meets the requirements based on the Query and the Instruct provided. \
Note that the answer can only be "yes" or "no".<|im_end|>
<|im_start|>user
<Instruct>: {{ instruction or text.system }}
<Query>: {{ messages[-2].content }}
<Document>: {{ messages[-1].content }}<|im_end|>
<|im_start|>assistant
<think>

</think>{{ "\\n\\n" }}"""

_MARK = secrets.token_hex(16)  # stands for the last text. No other text can spell it


class Wording:
    def __init__(self, template: ChatTemplate, variables: dict[str, Any]) -> None:
        self._template, self._variables = template, variables

    def around(self, prompt: str, query: str | None, variables: dict[str, Any]) -> tuple[str, str]:
        """What goes before and after that query's document, or, with no query, a single text."""
        before, mark, after = self.render(prompt, query, _MARK, variables).partition(_MARK)
        if not mark:
            role = "user" if query is None else "document"
            raise RequestError(f"the chat template drops the role {role}: give another with --chat-template", "model")
        return before, after

    def render(self, prompt: str, query: str | None, text: str, variables: dict[str, Any]) -> str:
        turns = [("user", text)] if query is None else [("query", query), ("document", text)]
        messages = [{"role": role, "content": content} for role, content in [("system", prompt)] * bool(prompt) + turns]
        variables = self._variables | variables
        opens_reply = bool(variables.pop("add_generation_prompt", False))
        return self._template.render(messages, add_generation_prompt=opens_reply, variables=variables)


def wordings(
    folder: Path, recipe: Recipe, tokenizer: Tokenizer, override: str | Path | None
) -> tuple[Wording | None, Wording | None]:
    """For single texts, and for pairs. With None, the tokenizer's own special tokens are all that they get."""
    template = ChatTemplate.load(folder, tokenizer, override)
    own = Wording(template, recipe.template_variables) if template else None
    for_texts = own if recipe.templated else None
    if isinstance(recipe.task, Embedder):
        return for_texts, None
    if template and (recipe.templated or override or re.search("""["']document["']""", template.source)):
        return None, own
    if isinstance(recipe.task, TokenScorer) and recipe.model_type.startswith("qwen3"):
        return None, Wording(ChatTemplate(QWEN3_RERANKER, {}), recipe.template_variables)
    return None, None
