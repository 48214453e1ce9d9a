"""Token positions as a user names them."""

from collections.abc import Collection, Sequence
from numbers import Integral
from typing import Annotated, Any

from cmc.engine.pairs import Pair
from cmc.errors import InputError

_POSITIONS_DESCRIPTION = "a number, a list of them, or a list with one such list for each pair"
Places = Annotated[int | Sequence[int] | Sequence[Sequence[int]], _POSITIONS_DESCRIPTION]


def positions_of(pairs: Sequence[Pair], places: Places) -> list[set[int]]:
    """Each pair's positions from the start of its clean prompt. A negative place counts from the end."""
    given: Any = places.tolist() if hasattr(places, "tolist") else places
    given = [given] if isinstance(given, Integral) else list(given)
    lists = [given] * len(pairs) if all(isinstance(place, Integral) for place in given) else given
    if len(lists) != len(pairs) or not given or not all(isinstance(own, Collection) for own in lists):
        raise InputError(f"Give `positions` as {_POSITIONS_DESCRIPTION}.")
    positions = []
    for index, (pair, own) in enumerate(zip(pairs, lists, strict=True)):
        length = len(pair.prompts.clean)
        if wrong := [place for place in own if not isinstance(place, Integral) or not -length <= int(place) < length]:
            raise InputError(f"{pair.name or f'pair {index}'}: its {length} tokens have no position {wrong[0]!r}.")
        positions.append({int(place) % length for place in own})
    return positions
