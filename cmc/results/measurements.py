"""What `Model.curve`, `Model.effects` and `Model.patch` return."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from cmc.engine.validation import Point
from cmc.results.frames import Tabular, TabularList
from cmc.results.serial import Json


@dataclass(frozen=True)
class Patched:
    effect: float  # the mean change in the metric
    interval: Sequence[float] | None
    by_pair: Tensor = field(repr=False)


class Curve(TabularList[Point]):
    """A `Point` for each circuit."""

    def __repr__(self) -> str:
        shares = ("no value" if point.faithfulness is None else f"{point.faithfulness:.2f}" for point in self)
        points = ", ".join(f"{share} at {point.k:,} edges" for share, point in zip(shares, self, strict=True))
        return f"<Curve with faithfulness {points}>"


class Effects(Tabular, dict[str, float]):
    """Each component's effect, by its name. Its table has the largest first."""

    def _rows(self) -> list[Json]:
        return [{"name": name, "effect": self[name]} for name in sorted(self, key=lambda name: -abs(self[name]))]

    def __repr__(self) -> str:
        largest = ", ".join(f"{row['name']} {row['effect']:+.3g}" for row in self._rows()[:3])
        return f"<Effects of {len(self):,} components; the largest are {largest}>"
