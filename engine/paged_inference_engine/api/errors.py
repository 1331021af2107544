"""These errors are raised when an engine cannot start, or cannot serve a request."""


class SetupError(Exception):
    """The model, a setting or the machine rules out starting. The message is one line and names the remedy."""


class ImagesUnavailable(SetupError):
    """The model's vision tower or its image processor cannot be used. Whoever catches this still serves its text."""


class DraftUnavailable(SetupError):
    """A draft head cannot be used. Whoever catches this serves the model without it."""


class TooLittleMemory(SetupError):
    """The device has no room for the weights and one sequence."""


class RequestError(ValueError):
    """One request cannot be served. `param` names the field at fault."""

    def __init__(self, message: str, param: str) -> None:
        super().__init__(message)
        self.param = param


class PromptTooLong(RequestError):
    """The prompt does not fit.

    Clients recover by matching words. LangChain and Claude Code look for "prompt is too long", and inspect-ai looks for
    "maximum context length".
    """

    def __init__(self, detail: str) -> None:
        super().__init__(f"prompt is too long: {detail} (maximum context length exceeded)", "prompt")
