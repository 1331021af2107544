"""Decides whether a worker's model goes with this frontend's copy of it.

The frontend makes prompts and fills in defaults from its own files. With another version's weights, the replies would
be those of a model that nobody published.
"""

from pathlib import Path

from paged_common.link.messages import Welcome
from paged_common.link.wire import BadMessage
from paged_common.settings import FrontendSettings
from paged_common.sources import identity


class Compatibility:
    def __init__(self, settings: FrontendSettings, model_dir: Path) -> None:
        self._traits = identity.traits(model_dir)
        self._conventions = identity.conventions(model_dir)
        # What the operator has replaced is not taken from the model, so the model's may be anything.
        if settings.chat_template or settings.tokenizer or settings.tokenizer_revision:
            del self._conventions[identity.CHAT_TEMPLATE]
        if settings.generation_config != "auto":
            del self._conventions[identity.SAMPLING_DEFAULTS]

    def check(self, welcome: Welcome) -> None:
        """Raises `BadMessage` with the difference and its remedy, if there is one."""
        if differences := identity.differing(self._traits, welcome.traits):
            raise BadMessage(
                f"it serves {welcome.model}, whose config or vocabulary differs from ours ({', '.join(differences)}): "
                "give the frontend and the worker the same model"
            )
        if differences := identity.differing(self._conventions, welcome.traits):
            raise BadMessage(
                f"it serves another version of the model, which differs from ours in its {' and '.join(differences)}: "
                "start a frontend on that version"
            )
