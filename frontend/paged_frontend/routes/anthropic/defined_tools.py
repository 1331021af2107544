"""Anthropic's API defines these tools, and its clients run them. A request names only the type, so schemas are ours.

The arguments have the names that clients expect. Claude is trained on these tools, but other models must be told.
"""

from collections.abc import Callable
from typing import Any

from ..shared.body import JsonObject

_UNDO_UNTIL = "20250124"  # the editor's last version that has `undo_edit`
_INSERT_TEXT_SINCE = "20250728"  # before this version, the editor's `insert` took its text in `new_str`


def definition(tool: JsonObject) -> JsonObject | None:
    """Returns the `description` and `input_schema` of a tool with a type such as `bash_20250124`, if it is known."""
    kind, _, version = str(tool.get("type")).rpartition("_")
    return _DEFINERS[kind](tool, version) if kind in _DEFINERS else None


def _bash(tool: JsonObject, version: str) -> JsonObject:
    return _defined(
        "Runs a command in a bash session and returns what it prints. The folder and variables last between calls.",
        required=[],
        command=_text("The command line. Leave it out only to restart."),
        restart={"type": "boolean", "description": "True starts a fresh session, in place of running a command."},
    )


def _text_editor(tool: JsonObject, version: str) -> JsonObject:
    commands = ["view", "create", "str_replace", "insert"]
    description = "Reads, creates and edits text files."
    fields = _file_fields()
    if version <= _UNDO_UNTIL:
        commands.append("undo_edit")
        description += " undo_edit takes back a file's last change."
    if version < _INSERT_TEXT_SINCE:
        del fields["insert_text"]
        fields["new_str"] = _text(
            "For str_replace, the text that takes the place of old_str. For insert, the new text."
        )
    return _defined(description, required=["command", "path"], command=_one_of(commands), **fields)


def _memory(tool: JsonObject, version: str) -> JsonObject:
    return _defined(
        "Keeps your notes between conversations, as files in the folder /memories. View that folder before you start a "
        "task, and write down there what you will need later. Every command but rename needs path.",
        required=["command"],
        command=_one_of(["view", "create", "str_replace", "insert", "delete", "rename"]),
        **_file_fields(),
        old_path=_text("For rename, the present path."),
        new_path=_text("For rename, the path to move it to."),
    )


def _wait(tool: JsonObject, version: str) -> JsonObject:
    description = "Pauses until a call that is still running has a result. Use it when you have nothing else to do."
    if isinstance(longest := tool.get("max_wait_seconds"), int):
        description += f" One wait lasts at most {longest} seconds."
    timeout = {"type": "integer", "description": "Go on after this many seconds, even with no result."}
    return _defined(description, required=[], timeout_seconds=timeout)


def _file_fields() -> dict[str, JsonObject]:
    return {
        "path": _text("The path of a file. For view, it may be a folder, which is then listed."),
        "view_range": {
            "type": "array",
            "items": {"type": "integer"},
            "description": "For view, the first and last line to show. Lines count from 1, and -1 is the last.",
        },
        "file_text": _text("For create, the whole content of the file."),
        "old_str": _text("For str_replace, the exact text to replace. It must occur just once in the file."),
        "new_str": _text("For str_replace, the text that takes its place."),
        "insert_line": {"type": "integer", "description": "For insert, the line to insert after. 0 is the top."},
        "insert_text": _text("For insert, the new text."),
    }


def _text(description: str) -> JsonObject:
    return {"type": "string", "description": description}


def _one_of(commands: list[str]) -> JsonObject:
    return {"type": "string", "enum": commands, "description": "What to do."}


def _defined(description: str, required: list[str], **properties: Any) -> JsonObject:
    schema = {"type": "object", "properties": properties, "required": required}
    return {"description": description, "input_schema": schema}


_DEFINERS: dict[str, Callable[[JsonObject, str], JsonObject]] = {
    "bash": _bash,
    "text_editor": _text_editor,
    "memory": _memory,
    "wait": _wait,
}
