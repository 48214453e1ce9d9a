"""What interventions showed about a circuit and its components: `validation.json`."""

from dataclasses import dataclass, field
from statistics import fmean
from typing import TYPE_CHECKING, Literal

from cmc.arguments import validate_arguments
from cmc.engine.ablation import Ablation
from cmc.engine.effects import Positions
from cmc.engine.validation import Effect, JointEffect, Level, Point
from cmc.errors import InputError
from cmc.results.folder import RunFolder
from cmc.results.frames import Tabular, flat, frame
from cmc.results.kept import KeptResult
from cmc.results.pairs import Selection
from cmc.results.serial import Json
from cmc.study.control import Control

if TYPE_CHECKING:
    from pandas import DataFrame


@dataclass(frozen=True)
class StoredPoint(Point):
    connected: int | None  # type: ignore[assignment]  # release 0.2 did not count these edges


@dataclass(frozen=True)
class CurvePoint(StoredPoint):
    given: str | None = None  # the name of the file that gave this circuit, if one did


@dataclass(frozen=True)
class Circuits:
    """Circuits on one set of pairs."""

    pairs: int
    distinct: int
    opposite_pairs: int = field(default=0, kw_only=True)  # of the other bucket, on which r and `opposite` also rest
    clean: float  # the mean metric
    corrupt: float
    curve: list[CurvePoint]
    random_curves: list[list[StoredPoint]]  # each has a random circuit of the size of each row of `curve`
    mib: dict[str, float | None] | None
    notes: list[str]

    def random_shares(self, row: int, share: str) -> list[float]:
        """A share's value in each random circuit that is as large as the one in this row of the curve."""
        return [value for curve in self.random_curves if (value := getattr(curve[row], share)) is not None]

    def random_share(self, row: int, share: str) -> float | None:
        return fmean(values) if (values := self.random_shares(row, share)) else None


@dataclass(frozen=True)
class Ablations:
    """Components on one set of pairs, in the order of their scores."""

    components: list[Effect]
    joint: list[JointEffect]

    @property
    def has_all_positions_effects(self) -> bool:
        """Whether the top components were also ablated at all positions, beside the last one."""
        return self.components[0].all_positions_effect is not None


@dataclass(frozen=True)
class Check(Ablations, Circuits):
    """All that was measured on one set of pairs."""


@dataclass(frozen=True)
class Retraining:
    """The controls of a learned ranking. Each list has an entry for each size, on the pairs that findings quote."""

    reseeded: list[CurvePoint]  # learned again from another seed
    overlaps: list[float]  # the share of the run's edges that are in that circuit too
    shuffled: list[CurvePoint]  # learned with each pair's gap swapped for another's, and judged against the true ones


@dataclass(frozen=True, repr=False)
class Validation(Check, KeptResult, Tabular):
    """Its own `Check` fields are those of the discovery pairs."""

    held_out: Check | None
    positions: Positions  # where components were ablated
    control: Control | None
    ablation: Ablation = "corrupt"
    level: Level = "edge"
    retraining: Retraining | None = None

    @property
    def unit(self) -> str:
        """What a circuit's k counts."""
        return f"{self.level}s"

    @property
    def stand_in(self) -> str:
        """What an ablated output is replaced by."""
        return {"corrupt": "the corrupt run's", "mean": "its mean", "zero": "zero"}[self.ablation]

    @property
    def baseline(self) -> str:
        """The run whose mean metric is `corrupt`."""
        return "corrupt" if self.ablation == "corrupt" else f"{self.ablation}-ablated"

    @property
    def checks(self) -> dict[str, Check]:
        """By the name of each set of pairs."""
        return {"discovery": self, "held-out": self.held_out} if self.held_out else {"discovery": self}

    @property
    def quoted(self) -> tuple[str, Check]:
        """The check that findings quote: the held-out one if there is one."""
        return next(reversed(self.checks.items()))

    @property
    def ablated_at(self) -> str:
        return "the last position" if self.positions == "last" else "every position"

    @validate_arguments
    def to_frame(self, table: Literal["curve", "effects"] = "curve") -> "DataFrame":
        """A row for each circuit or each component, on each set of pairs."""
        if table not in ("curve", "effects"):
            raise InputError(f"Unknown table {table!r}. Use curve or effects.")
        return frame(self._rows("curve" if table == "curve" else "components"))

    def _rows(self, field: str = "curve") -> list[Json]:
        return [{"pairs": name} | flat(row) for name, check in self.checks.items() for row in getattr(check, field)]

    def __repr__(self) -> str:
        pairs = " and ".join(f"{check.pairs:,} {name}" for name, check in self.checks.items())
        return f"<Validation of {len(self.curve)} circuits and {len(self.components):,} components on {pairs} pairs>"

    @staticmethod
    def _upgraded(raw: Json, folder: RunFolder) -> Json:
        if "positions" in raw:
            return raw
        selection, given = Selection.load(folder), "a file" if raw["options"]["circuit"] else None
        for check, examples in ((raw, selection.discovery), (raw["held_out"], selection.held_out)):
            if check:
                check["distinct"] = len({example.pair.key for example in examples[: check["pairs"]]})
                for curve in (check["curve"], *check["random_curves"]):
                    curve[:] = [point | {"connected": None, "given": given} for point in curve]
        raw["options"] |= {"k": []} if given else {}
        return raw | {"positions": "last", "control": None}
