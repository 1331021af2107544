"""Asks constraints for the tokens that each sampling row may give.

A draft's row needs the mask that would hold if the drafts up to it were accepted. So a constraint takes the drafts on
trial, one after another, and then drops them. The step cuts off any rows for which there is no mask.
"""

from contextlib import suppress

from ..api import Lookahead, RequestError
from .plan import Masks


def add_draft_masks(masks: Masks, constraints: dict[int, Lookahead], drafts: dict[int, list[int]]) -> None:
    """Extends each slot's masks, which have that of its first row. The other two arguments are by slot as well.

    All constraints take a draft before any is asked for a mask, which lets a worker compute their masks in one batch.
    """
    going_on = list(constraints)
    depth = 0
    while going_on:
        advanced = []
        for slot in going_on:
            has_draft = depth < len(drafts[slot])
            if has_draft and _takes(constraints[slot], drafts[slot][depth], masks[slot][depth]):
                advanced.append(slot)
        going_on = []
        for slot in advanced:
            with suppress(RequestError):  # A dead end after a draft is an error only if the reply really goes there.
                masks[slot].append(constraints[slot].mask())
                going_on.append(slot)
        depth += 1
    for constraint in constraints.values():
        constraint.drop_drafts()


def _takes(constraint: Lookahead, draft: int, mask: bytes | None) -> bool:
    byte, bit = divmod(draft, 8)
    is_allowed = mask is None or (byte < len(mask) and bool(mask[byte] >> bit & 1))
    return is_allowed and constraint.try_draft(draft)
