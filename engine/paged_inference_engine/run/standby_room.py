"""Works out what a standby takes of its worker's card, and whether the model can spare that."""

from ..api import SetupError
from ..api.errors import TooLittleMemory
from ..machine.gpu import Card, usable_card
from ..machine.host_memory import GIB
from ..machine.settled import Settled
from ..spec.model import ModelSpec
from .budget import forecast_context, forecast_pages, standby_bytes

# Where the rate follows the size of the pool, a standby that nobody asked for may cost this share of it.
LARGEST_SHARE_OF_POOL = 0.05


def with_standby(
    spec: ModelSpec, config: Settled, card: Card | None, *, is_asked_for: bool
) -> tuple[Settled, str | None]:
    """Keeps room for a standby on such a card, or else on this machine's. If it does not, it also returns a notice."""
    if card is None:
        from ..machine.virtual_memory.cuda import why_processes_cannot_share

        if problem := why_processes_cannot_share():
            if is_asked_for:
                raise SetupError(f"{problem}: leave out --standby")
            return config, f"Starting no standby, since {problem}"
    memory = (card or usable_card(config)).memory
    with_it = config.model_copy(update={"has_standby": True})
    cost = f"its {standby_bytes(spec, config) / GIB:.1f} GiB"
    context = forecast_context(spec, with_it, memory)
    context_without = forecast_context(spec, config, memory)
    if is_asked_for:
        if context == 0 < context_without:
            raise TooLittleMemory(f"too little memory: a standby would take {cost} from the KV cache; use --no-standby")
        return with_it, None

    pages_without = forecast_pages(spec, config, memory)
    if context < context_without:
        return config, _notice(f"{cost} would leave {context} tokens of context, and not {context_without}")
    if not pages_without:
        return config, _notice("the card has no room for one")
    lost_share = 1 - forecast_pages(spec, with_it, memory) / pages_without
    if lost_share > LARGEST_SHARE_OF_POOL:
        return config, _notice(f"{cost} would be {lost_share:.0%} of the KV cache")
    return with_it, None


def _notice(reason: str) -> str:
    return f"Starting no standby, since {reason}. A worker's death then costs a restart; to have one, give --standby"
