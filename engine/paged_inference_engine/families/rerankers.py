"""Holds what a frontend must know of a family to build a pooling model's inputs, such as a query with a document."""

from ..files.json_files import Json
from ..files.task import Task, TokenScorer

# These are ChatML's marks, which Qwen3-Reranker's wording uses.
TURN_START = "<|im_start|>"
TURN_END = "<|im_end|>"
# Qwen3-Reranker was trained on this. Its first release has only the template of the chat model that it came from.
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


def trained_pair_template(config: Json, task: Task) -> str | None:
    """Returns the chat template that this family's rerankers were trained on, for one whose files lack it."""
    is_qwen3 = str(config.get("model_type")).startswith("qwen3")
    return QWEN3_RERANKER if is_qwen3 and isinstance(task, TokenScorer) else None


def reads_token_types(config: Json) -> bool:
    """Says whether the model is told which text of a pair a token is in. RoBERTa has that embedding, but is not."""
    return config.get("model_type") == "bert"


def positionless_token(config: Json) -> int | None:
    """Returns the token that the model skips as it numbers positions, which the engine never does."""
    return config.get("pad_token_id", 1) if config.get("model_type") in ("roberta", "xlm-roberta") else None
