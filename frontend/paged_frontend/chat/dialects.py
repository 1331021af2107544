"""How each family of models writes tool calls. One description serves the grammar, the parser and the history."""

from collections.abc import Container
from dataclasses import dataclass

THINK, END_THINK = "<think>", "</think>"


@dataclass(frozen=True, slots=True)
class Dialect:
    """Calls are written as: begin, then head + arguments + tail for each with `between` between, then end."""

    marker: str  # announces calls, anywhere in a reply
    begin: str
    between: str
    end: str
    head: str = '{"name": "%s", "arguments": '
    tail: str = "}"
    repeat: str = "*"  # how many calls a grammar lets follow the first

    @property
    def bare(self) -> bool:
        """A reply may also open with a call and no marker."""
        return not self.begin.startswith(self.marker)

    @property
    def opening(self) -> str:
        """What all replies that start with a call have in common."""
        return self.begin + self.head.split("%s")[0]

    def write(self, calls: list[tuple[str, str]]) -> str:
        written = (self.head % name + arguments + self.tail for name, arguments in calls)
        return self.begin + self.between.join(written) + self.end


HERMES = Dialect("<tool_call>", "<tool_call>\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>")  # Qwen too
LLAMA = Dialect("<|python_tag|>", "", "; ", "", head='{"name": "%s", "parameters": ')
MISTRAL = Dialect("[TOOL_CALLS]", "[TOOL_CALLS][", ", ", "]")
MISTRAL_ARGS = Dialect("[TOOL_CALLS]", "[TOOL_CALLS]", "[TOOL_CALLS]", "", head="%s[ARGS]", tail="")
# Ours, taught in the prompt when the template knows no tools. Such models may never close the list by themselves.
PLAIN = Dialect("<tool_call>", "[", ", ", "]", repeat="{0,3}")


def dialect_of(template: str) -> Dialect:
    if "[TOOL_CALLS]" in template:
        return MISTRAL_ARGS if "[ARGS]" in template else MISTRAL
    if "<tool_call>" in template:
        return HERMES
    if "<|start_header_id|>" in template and "tool_calls" in template:
        return LLAMA
    return PLAIN


def has_thought_tokens(added: Container[str]) -> bool:
    """Only then can a grammar leave room for a thought."""
    return THINK in added and END_THINK in added
