"""These changes make a conversation fit a template. None loses any text, and none edits its argument."""

import hashlib
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from itertools import count, groupby, takewhile
from operator import itemgetter
from typing import Any

from paged_common.text.json_text import to_json

from ..form import one_turn
from ..formats import Dialect, Thinking
from ..images import marks_in, without_marks
from ..parsing.thoughts import ThoughtSplitter
from ..template import Message

Reshape = Callable[[list[Message]], Iterable[Message]]

SYSTEM_ROLES = "system", "developer"
_FILLERS = {"user": {"role": "user", "content": "..."}, "assistant": {"role": "assistant", "content": "OK."}}


def reshaped(messages: list[Message], steps: Iterable[Reshape]) -> list[Message]:
    for step in steps:
        messages = list(step(messages))
    return messages


def calls_of(message: Message) -> list[dict[str, Any]]:
    return message.get("tool_calls") or []


# These keep the same messages, and spell their fields as the template wants them.


def developer_as_system(messages: list[Message]) -> Iterator[Message]:
    return (message | {"role": "system"} if message["role"] == "developer" else message for message in messages)


def nine_character_ids(messages: list[Message]) -> Iterator[Message]:
    def shorten(id: str) -> str:
        return id if len(id) == 9 else hashlib.sha256(id.encode()).hexdigest()[:9]

    for message in messages:
        if message["role"] == "tool":
            yield message | {"tool_call_id": shorten(message.get("tool_call_id") or "")}
        else:
            yield message | {"tool_calls": [call | {"id": shorten(call["id"])} for call in calls_of(message)]}


def numbered_ids(messages: list[Message]) -> Iterator[Message]:
    """Gives calls the ids that Kimi writes. Its template prints a call's id, and names the tool nowhere else."""
    numbers = count()
    unanswered: dict[str, deque[str]] = {}  # A client may give several calls one id.
    for message in messages:
        if calls_of(message):
            unanswered = defaultdict(deque)
            calls = []
            for call in calls_of(message):
                id = f"functions.{call['function']['name']}:{next(numbers)}"
                unanswered[call["id"]].append(id)
                calls.append(call | {"id": id})
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool" and (ids := unanswered.get(message.get("tool_call_id") or "")):
            message = message | {"tool_call_id": ids.popleft()}
        yield message


def null_beside_calls(messages: list[Message]) -> Iterator[Message]:
    return (each | {"content": each["content"] or None} if calls_of(each) else each for each in messages)


def arguments_as_text(messages: list[Message]) -> Iterator[Message]:
    return _with_arguments(messages, lambda value: value if isinstance(value, str) else to_json(value))


def arguments_as_objects(messages: list[Message]) -> Iterator[Message]:
    """Wraps in an object any arguments that a model once wrote, and that are not JSON."""
    return _with_arguments(messages, lambda value: value if isinstance(value, dict) else {"arguments": value})


def thought_as_field(messages: list[Message]) -> Iterator[Message]:
    """Moves each thought to `thinking`. Text beside a call joins it, since such templates refuse to be given both."""
    for message in messages:
        thought = message.get("reasoning_content")
        if thought and calls_of(message):
            yield message | {"content": "", "thinking": f"{thought}\n\n{message['content']}".rstrip()}
        elif thought:
            yield message | {"thinking": thought}
        else:
            yield message


def thought_as_block(messages: list[Message]) -> Iterator[Message]:
    for message in messages:
        if thought := message.get("reasoning_content"):
            blocks = [{"type": "thinking", "thinking": thought}, {"type": "text", "text": message["content"]}]
            message = message | {"content": blocks}
        yield message


# These move system text.


def one_system_message(messages: list[Message]) -> list[Message]:
    system, rest = split_system(messages)
    return [one_turn(system, "\n\n"), *rest] if system else rest


def late_system_as_user(messages: list[Message]) -> list[Message]:
    """A late system message becomes a user's where it stands, so that the prompt before it stays cached."""
    system, rest = split_system(messages)
    return system + [each | {"role": "user"} if each["role"] in SYSTEM_ROLES else each for each in rest]


def system_as_user(messages: list[Message]) -> list[Message]:
    system, rest = split_system(messages)
    if not system:
        return rest
    first = rest[:1] if rest and rest[0]["role"] == "user" else []
    return [one_turn(system + first, "\n\n") | {"role": "user"}, *rest[len(first) :]]


def system_as_user_unless_user_is_last(messages: list[Message]) -> list[Message]:
    """This suits a template that writes the system text into the last turn, and only if that is the user's."""
    return messages if messages and messages[-1]["role"] == "user" else system_as_user(messages)


def split_system(messages: list[Message]) -> tuple[list[Message], list[Message]]:
    system = list(takewhile(lambda message: message["role"] in SYSTEM_ROLES, messages))
    return system, messages[len(system) :]


# These change the turns.


def some_user_turn(messages: list[Message]) -> list[Message]:
    return messages if any(message["role"] == "user" for message in messages) else user_first(messages)


def user_first(messages: list[Message]) -> list[Message]:
    system, rest = split_system(messages)
    return messages if rest and rest[0]["role"] == "user" else [*system, _FILLERS["user"], *rest]


def joined_turns(messages: list[Message]) -> Iterator[Message]:
    for speaker, run in groupby(messages, _speaker):
        turns = list(run)
        if speaker:
            yield one_turn(turns, "\n\n")
        else:
            yield from turns


def alternating_turns(messages: list[Message]) -> Iterator[Message]:
    """Puts a filler wherever one side speaks twice, even with calls and results between."""
    last = None
    for message in joined_turns(user_first(messages)):
        if speaker := _speaker(message):
            if speaker == last:
                yield _FILLERS["assistant" if speaker == "user" else "user"]
            last = speaker
        yield message


def no_empty_replies(messages: list[Message]) -> Iterator[Message]:
    return (message for message in messages if _speaker(message) != "assistant" or message["content"])


def thoughts_out_of_text(messages: list[Message], thinking: Thinking) -> Iterator[Message]:
    for message in messages:
        if message["role"] == "assistant" and message["content"].lstrip().startswith(tuple(thinking.tags)):
            pieces = ThoughtSplitter(thinking, "start").feed(message["content"], last=True)
            thought = "".join(piece.text for piece in pieces if piece.part == "thought")
            answer = "".join(piece.text for piece in pieces if piece.part == "answer")
            message = message | {"content": answer, "reasoning_content": thought or None}
        yield message


# These change calls and results.


def one_call_each(messages: list[Message]) -> Iterator[Message]:
    """Gives each call a message, followed by its own result, since such templates match the two by their places."""
    for message, results in _with_results(messages):
        by_id: dict[str | None, deque[Message]] = defaultdict(deque)
        for result in results:
            by_id[result.get("tool_call_id")].append(result)
        calls = calls_of(message)
        if len(calls) < 2:
            yield from (message, *results)
            continue
        for index, call in enumerate(calls):
            holder = message if index == 0 else {"role": "assistant", "content": ""}
            yield holder | {"tool_calls": [call]}
            if own := by_id.get(call["id"] or None):
                yield own.popleft()
        yield from (result for left in by_id.values() for result in left)


def text_before_calls(messages: list[Message]) -> Iterator[Message]:
    for message in messages:
        if calls_of(message) and message["content"].strip():
            yield message | {"tool_calls": []}
            message = {"role": "assistant", "content": "", "tool_calls": calls_of(message)}
        yield message


def calls_in_words(messages: list[Message], dialect: Dialect, only_beside_text: bool = False) -> Iterator[Message]:
    """Writes calls into the text of their message, as the model would have written them."""
    for message in arguments_as_objects(messages):
        calls = [(call["function"]["name"], call["function"]["arguments"]) for call in calls_of(message)]
        if calls and (message["content"].strip() or not only_beside_text):
            message = message | {"content": f"{message['content']}\n{dialect.write(calls)}".lstrip(), "tool_calls": []}
        yield message


def results_in_words(messages: list[Message]) -> Iterator[Message]:
    for role, run in groupby(messages, itemgetter("role")):
        turns = list(run)
        if role == "tool":
            yield _told(turns)
        else:
            yield from turns


def images_after_results(messages: list[Message]) -> Iterator[Message]:
    """Moves the images in tools' results to a user's message after them. A word stays in each one's place."""
    for role, run in groupby(messages, itemgetter("role")):
        marks = []
        for message in run:
            if role == "tool" and isinstance(message["content"], str):
                marks += marks_in(message["content"])
                message = message | {"content": without_marks(message["content"])}
            yield message
        if marks:
            yield {"role": "user", "content": "".join(marks)}


def stray_results_in_words(messages: list[Message]) -> Iterator[Message]:
    """Turns the results that do not come straight after calls into a user's message."""
    for message, results in _with_results(messages):
        if message["role"] == "tool":
            yield _told([message, *results])
        else:
            yield from (message, *results)


def _told(results: Iterable[Message]) -> Message:
    """Words results as a user's message. Without its last sentence, small models call again for ever."""
    texts = (each["content"] if isinstance(each["content"], str) else to_json(each["content"]) for each in results)
    told = "".join(f"The tool returned: {text}\n" for text in texts)
    return {"role": "user", "content": f"{told}Use that to answer me in plain words."}


def _with_results(messages: list[Message]) -> list[tuple[Message, list[Message]]]:
    """Pairs each message with the results that follow it, if it has calls or is itself a stray result."""
    groups: list[tuple[Message, list[Message]]] = []
    for message in messages:
        if message["role"] == "tool" and groups:
            leader, results = groups[-1]
            if calls_of(leader) or leader["role"] == "tool":
                results.append(message)
                continue
        groups.append((message, []))
    return groups


def _with_arguments(messages: list[Message], change: Callable[[Any], Any]) -> Iterator[Message]:
    def changed(call: dict[str, Any]) -> dict[str, Any]:
        return call | {"function": call["function"] | {"arguments": change(call["function"]["arguments"])}}

    return (each | {"tool_calls": list(map(changed, calls_of(each)))} if calls_of(each) else each for each in messages)


def _speaker(message: Message) -> str | None:
    """Returns the role of a plain turn of the user or the assistant, and None for any other message."""
    return message["role"] if message["role"] in _FILLERS and not calls_of(message) else None
