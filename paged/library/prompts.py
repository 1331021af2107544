"""One prompt of a call to `LLM`, and the record that it ends as."""

from dataclasses import dataclass, replace

from paged_frontend.generations.choice import Event
from paged_frontend.generations.logprobs import with_alternatives
from paged_frontend.generations.reply import Kind, Reply, Syntax

from .inputs import Options
from .results import Completion, FinishReason, Result, ToolCall, Usage
from .running import LocalChoice


@dataclass(frozen=True, slots=True)
class PreparedPrompt:
    options: Options
    choices: list[LocalChoice]
    syntax: Syntax | None  # This says how to read a chat's replies.

    def result(self) -> Result:
        """Reads the choices into a record. Call it once, when all of them are done."""
        events = [local.choice.read() for local in self.choices]
        completions = [self._completion(own[-1], local.error) for local, own in zip(self.choices, events, strict=True)]
        scores = next((event.logprobs for event in events[0] if event.scored), None)
        first = self.choices[0].choice
        most = self.options.prompt_logprobs
        return Result(
            choices=completions,
            prompt_tokens=first.job.tokens,
            prompt_logprobs=None if most is None else [None, *with_alternatives(scores, most)],
            usage=Usage(
                prompt_tokens=first.prompt_tokens,
                cached_tokens=first.cached_tokens,
                completion_tokens=sum(len(completion.tokens) for completion in completions),
            ),
        )

    def _completion(self, event: Event, error: str | None) -> Completion:
        if event.scored:  # Nothing was generated.
            event = Event(event.index, finish=event.finish)
        text = event.text
        reasoning = ""
        calls = []
        finish: FinishReason | None = event.finish
        if self.syntax:
            reply = Reply(self.syntax)
            reply.take(replace(event, finish=event.finish or "length"))  # An error cuts it short too.
            text = _joined(reply, "text")
            reasoning = _joined(reply, "reasoning")
            finish = reply.finish
            blocks = (block for block in reply.blocks if block.kind == "call")
            calls = [ToolCall(id=f"call_{block.id}", name=block.name, arguments=block.text) for block in blocks]
        most = self.options.logprobs
        return Completion(
            text=text,
            reasoning=reasoning,
            tool_calls=calls,
            tokens=event.tokens,
            logprobs=None if most is None else list(with_alternatives(event.logprobs, most)),
            finish_reason=finish if finish and not error else "error",
            error=error,
        )


def _joined(reply: Reply, kind: Kind) -> str:
    return "".join(block.text for block in reply.blocks if block.kind == kind)
