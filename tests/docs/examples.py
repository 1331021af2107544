"""Finds the examples in the user docs: each `python` block, and each command of an `sh` block."""

import re
import subprocess
import textwrap
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]
NOT_PROGRAMS = {"", "text", "json", "toml", "yaml", "mermaid"}
ASSIGNMENTS = r"(?:\w+=(?:'[^']*'|\"[^\"]*\"|\S)*\s+)*"  # as in `PAGED_PORT=9000 paged serve`


@dataclass(frozen=True, kw_only=True)
class Example:
    page: str
    line: int
    language: str  # "python" or "sh"
    text: str
    printed: str | None = None  # a block with no language straight after a program shows what it prints

    def __str__(self):
        return f"{self.page}:{self.line}"

    @property
    def program(self):
        """The first word of a command, after any variables that it sets."""
        return "python" if self.language == "python" else re.match(rf"{ASSIGNMENTS}(\S*)", self.text)[1]


@cache
def examples_of(page):
    return find_examples(page, (ROOT / page).read_text(encoding="utf-8"))


def find_examples(page, markdown):
    tokens = MarkdownIt().parse(markdown)
    examples = []
    for token, following in zip(tokens, [*tokens[1:], None], strict=True):
        if token.type != "fence" or token.info in NOT_PROGRAMS:
            continue
        line = token.map[0] + 2
        assert token.info in ("python", "sh"), f"{page}:{line}: mark it as python, sh or one of {NOT_PROGRAMS}"
        if token.info == "sh":
            for offset, command in _split_commands(token.content):
                examples.append(Example(page=page, line=line + offset, language="sh", text=command))
        else:
            shows_output = following and following.type == "fence" and not following.info
            printed = following.content if shows_output else None
            text = textwrap.dedent(token.content)
            examples.append(Example(page=page, line=line, language="python", text=text, printed=printed))
    return examples


def _split_commands(script):
    """Yields each command with the index of its first line. Bash itself says where one ends."""
    lines = []
    for index, line in enumerate(script.splitlines()):
        if not lines and (not line.strip() or line.lstrip().startswith("#")):
            continue
        lines.append(line)
        command = "\n".join(lines)
        complaint = subprocess.run(["bash", "-n"], input=command, text=True, capture_output=True).stderr
        if not complaint and not line.endswith("\\"):
            yield index + 1 - len(lines), command.strip()
            lines = []
    assert not lines, f"this is not a whole command: {lines}"
