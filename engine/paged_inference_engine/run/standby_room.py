"""Works out what a standby takes of its worker's card, and whether the model can spare that."""

import torch

from ..api import Limits, SetupError
from ..api.errors import TooLittleMemory
from ..machine.gpu import Card, usable_card
from ..machine.host_memory import GIB
from ..machine.settled import Settled
from ..spec.model import ModelSpec
from .budget import forecast_limits, limits_in, measure_room, paging_of, standby_bytes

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
    standing_by = config.model_copy(update={"has_standby": True, "standby_is_asked_for": is_asked_for})
    cost = standby_bytes(spec, config)
    with_it = forecast_limits(spec, standing_by, memory)
    without = forecast_limits(spec, config, memory)
    if is_asked_for:
        if with_it.context <= 0 < without.context:
            problem = f"a standby would take its {cost / GIB:.1f} GiB from the KV cache"
            raise TooLittleMemory(f"too little memory: {problem}; use --no-standby")
    elif reason := _why_it_costs_too_much(cost, with_it, without):
        return config, f"Starting no standby, since {reason}"
    return standing_by, None


def check_room_for_standby(spec: ModelSpec, config: Settled, device: torch.device, in_regions: int) -> None:
    """Raises `TooLittleMemory` if a standby that nobody asked for costs too much after all.

    The forecast knows neither of other programs on the card, nor of the adapters' places.
    """
    if device.type != "cuda" or not config.has_standby or config.standby_is_asked_for:
        return
    geometry = paging_of(spec, config).geometry
    alone = config.model_copy(update={"has_standby": False})
    room_with_it = measure_room(spec, config, geometry, device, in_regions)
    room_without = measure_room(spec, alone, geometry, device, in_regions)
    with_it = limits_in(room_with_it, spec, config)
    without = limits_in(room_without, spec, alone)
    if reason := _why_it_costs_too_much(room_without - room_with_it, with_it, without):
        raise TooLittleMemory(reason)


def _why_it_costs_too_much(cost: float, with_it: Limits, without: Limits) -> str | None:
    if without.context <= 0:
        return "the card has no room for one"
    lost_share = 1 - with_it.pages / without.pages
    if with_it.context < without.context:
        loss = f"leave {max(0, with_it.context)} tokens of context, and not {without.context}"
    elif lost_share > LARGEST_SHARE_OF_POOL:
        loss = f"be {lost_share:.0%} of the KV cache"
    else:
        return None
    remedy = "A worker's death then costs a restart; to have one, give --standby"
    return f"its {cost / GIB:.1f} GiB would {loss}. {remedy}"
