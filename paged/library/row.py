"""One prompt of a call to `LLM`, and the record that it ends as."""

from dataclasses import dataclass, replace

from paged_frontend.generations.choice import Event
from paged_frontend.generations.logprobs import with_alternatives
from paged_frontend.generations.reply import Kind, Reply, Syntax

from .inputs import Options
from .results import Completion, FinishReason, Result, ToolCall, Usage
from .running import Run


@dataclass(frozen=True, slots=True)
class Row:
    options: Options
    runs: list[Run]  # one for each choice
    syntax: Syntax | None  # of a chat's replies

    def result(self) -> Result:
        """Once, when all of its runs are done."""
        events = [run.choice.read() for run in self.runs]
        choices = [self._completion(theirs[-1], run.error) for run, theirs in zip(self.runs, events, strict=True)]
        scores = next((event.logprobs for event in events[0] if event.scored), None)
        first, most = self.runs[0].choice, self.options.prompt_logprobs
        return Result(
            choices=choices,
            prompt_tokens=first.job.tokens,
            prompt_logprobs=None if most is None else [None, *with_alternatives(scores, most)],
            usage=Usage(
                prompt_tokens=first.prompt_tokens,
                cached_tokens=first.cached_tokens,
                completion_tokens=sum(len(choice.tokens) for choice in choices),
            ),
        )

    def _completion(self, event: Event, error: str | None) -> Completion:
        if event.scored:  # nothing was generated
            event = Event(event.index, finish=event.finish)
        text, reasoning, calls = event.text, "", []
        finish: FinishReason | None = event.finish
        if self.syntax:
            reply = Reply(self.syntax)
            reply.take(replace(event, finish=event.finish or "length"))  # an error cuts it short too
            text, reasoning, finish = _joined(reply, "text"), _joined(reply, "reasoning"), reply.finish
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
