"""What each token of a pair is for, so that attention can be averaged over prompts of different lengths."""

from collections.abc import Sequence

from cmc.engine.pairs import Pair
from cmc.engine.task import Example

Roles = Sequence[str]  # one for each slot of a pair, from the start of its prefix

FIRST, LAST, CHANGED = "first token", "last token", "changed token"
OFFSETS = 32  # a token without a role goes by its position from the end, up to so far back
_FEW_ANSWERS = 8  # more are a class of tokens, such as years, of which a mention means little


def tokens_by_slot(pair: Pair) -> list[list[int | None]]:
    """Those of the clean side and of the corrupt side. A side has None in the slots that only the other fills."""
    return [[None if at is None else side[at] for at in places] for side, places in sides_of(pair)]


def sides_of(pair: Pair) -> list[tuple[Sequence[int], list[int | None]]]:
    """The clean prompt and then the corrupt one, each with the position that it has in every slot, if it has one."""
    laid = zip((pair.clean, pair.corrupt), reversed(pair.slots(pair.span)), strict=True)
    return [(side, [*range(pair.prefix), *(s.position if s.is_real else None for s in slots)]) for side, slots in laid]


def by_position(pair: Pair) -> list[str]:
    """-1 is the last slot."""
    offsets = range(-pair.prefix - pair.span, 0)
    return [f"position {offset}" if offset >= -OFFSETS else "earlier positions" for offset in offsets]


def roles_of(pair: Pair, example: Example) -> list[str]:
    """Those that any pair has. `pair` is the example's as it is run, and both sides take the clean one's roles."""
    answers = dict.fromkeys(example.high, "correct answer") | dict.fromkeys(example.low, "incorrect answer")
    roles, seen = by_position(pair), set[int]()
    roles[0] = FIRST
    for slot, (clean, corrupt) in enumerate(zip(*tokens_by_slot(pair), strict=True)):
        if clean in answers and len(example.high) + len(example.low) <= _FEW_ANSWERS:
            roles[slot] = f"{'repeated ' * (clean in seen)}{answers[clean]}"
            seen.add(clean)
        elif clean != corrupt:
            roles[slot] = CHANGED
    roles[-pair.read] = LAST
    return roles
