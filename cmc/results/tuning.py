"""How the adapter was made, and how its confidence is calibrated: `tuning.json`."""

from dataclasses import dataclass

from cmc.engine.intervals import Estimate
from cmc.results.calibration import MethodCalibration
from cmc.results.frames import Tabular
from cmc.results.kept import KeptResult
from cmc.results.serial import Json

ADAPTERS = "adapter", "adapter_control"  # on the circuit, and on as many components outside it


@dataclass(frozen=True, kw_only=True, repr=False)
class Tuning(KeptResult, Tabular):
    places: dict[str, list[str]]  # of each adapter: `m3` is an MLP, and `a3` a layer's q and o projections
    parameters: int
    questions: dict[str, int]  # how many it was trained on (`fit`), and judged on (`test`)
    methods: list[MethodCalibration]
    advantage: Estimate | None  # the stated confidence's Brier skill, less the control's on the same questions

    def _rows(self) -> list[Json]:
        return [each.row for each in self.methods]

    def __repr__(self) -> str:
        return f"<Tuning of {self.parameters:,} parameters on {' '.join(self.places['adapter'])}>"
