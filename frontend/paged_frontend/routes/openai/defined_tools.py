"""The Responses API defines these tools, and its clients run them. A request names only the type.

The model sees each as a function with the type's name and a schema of ours. A call's arguments become one field of an
item of its own type.
"""

from dataclasses import dataclass
from typing import Any, Literal

from ...chat.form import Tool
from ..shared.body import JsonObject

DefinedType = Literal["shell", "local_shell", "apply_patch"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Definition:
    description: str
    properties: dict[str, JsonObject]
    required: list[str]
    field: str  # the field of a call's item that holds the arguments
    blank: JsonObject  # what that field must have, even before the arguments have been written

    def tool(self, name: str) -> Tool:
        """The tool is strict, because SDKs read a call's item into a type with a fixed shape."""
        schema = {"type": "object", "properties": self.properties, "required": self.required}
        return Tool.of(name, self.description, schema | {"additionalProperties": False}, strict=True)

    def arguments_in(self, item: JsonObject) -> JsonObject:
        """Returns the arguments of an earlier call, without the fields that the model was not told of."""
        return {name: value for name, value in item.items() if name in self.properties and value is not None}


def _texts(description: str) -> dict[str, Any]:
    return {"type": "array", "items": {"type": "string"}, "description": description}


_TIMEOUT = {"type": "integer", "description": "Give up after this many milliseconds."}
_DIFF = (
    "For create_file, every line of the new file, each with + in front. For update_file, one or more hunks. A hunk "
    "opens with the line @@, and each of its lines has a space in front if it stays, - if it goes, or + if it is new. "
    "Give about three unchanged lines around each change, and no line numbers or file headers."
)

DEFINITIONS: dict[str, Definition] = {
    "shell": Definition(
        description="Runs shell commands on the user's machine, and returns what each prints and its exit code.",
        properties={
            "commands": _texts("Whole command lines, which run in this order."),
            "timeout_ms": _TIMEOUT,
            "max_output_length": {"type": "integer", "description": "Keep at most this many characters of output."},
        },
        required=["commands"],
        field="action",
        blank={"commands": []},
    ),
    "local_shell": Definition(
        description="Runs one program on the user's machine, and returns what it prints.",
        properties={
            "command": _texts('The program and its arguments, such as ["bash", "-lc", "ls | head"].'),
            "working_directory": {"type": "string", "description": "The folder to run it in."},
            "timeout_ms": _TIMEOUT,
        },
        required=["command"],
        field="action",
        blank={"type": "exec", "command": [], "env": {}},
    ),
    "apply_patch": Definition(
        description="Creates, changes or deletes one file.",
        properties={
            "type": {"type": "string", "enum": ["create_file", "update_file", "delete_file"]},
            "path": {"type": "string", "description": "The file's path, from the root of the workspace."},
            "diff": {"type": "string", "description": _DIFF},
        },
        required=["type", "path"],
        field="operation",
        blank={"type": "update_file", "path": "", "diff": ""},
    ),
}
