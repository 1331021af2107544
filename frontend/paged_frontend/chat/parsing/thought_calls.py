"""Finds the calls that a model makes without leaving its thought.

A call in a thought is usually a draft, which must not run. It is meant only if the model ends its reply after it. So
calls are held back until that is known: whatever else follows turns them into part of the thought.
"""

from dataclasses import replace

from .calls import Calling, CallReader, Found


class ThoughtCalls:
    def __init__(self, calling: Calling) -> None:
        self._parallel = calling.parallel
        self._reader = CallReader(replace(calling, parallel=True, formatted=False), in_thought=True)
        self._held: list[Found] = []

    def feed(self, text: str) -> str:
        """Returns the text that is certain to be thought."""
        return self._settle(self._reader.feed(text))

    def finish(self, ends_reply: bool) -> tuple[str, list[Found]]:
        """Returns the rest of the thought. If it `ends_reply` by the model's own will, its last calls are meant."""
        thought = self._settle(self._reader.feed("", last=True, truncated=not ends_reply))
        calls = [found for found in self._held if found.kind != "markup"]
        if not ends_reply or not calls or self._reader.unfinished:
            return thought + self._release(), []
        starts = [index for index, found in enumerate(calls) if found.kind == "name"]
        if not self._parallel and len(starts) > 1:
            del calls[starts[1] :]
        return thought, calls

    def _settle(self, all_found: list[Found]) -> str:
        pieces = []
        for found in all_found:
            if found.kind == "text":
                pieces += [self._release(), found.text]
            else:
                self._held.append(found)
        return "".join(pieces)

    def _release(self) -> str:
        markup = "".join(found.text for found in self._held if found.kind == "markup")
        self._held.clear()
        return markup
