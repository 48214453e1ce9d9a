"""How each intervention and baseline is calibrated: `calibration.json`, `control.json` and `transfer.json`."""

from dataclasses import dataclass, field

from cmc.engine.intervals import Estimate
from cmc.results.folder import RunFolder
from cmc.results.frames import Tabular, flat
from cmc.results.kept import KeptResult
from cmc.results.serial import OMIT_NONE, Json
from cmc.study.abstention import Promise, RiskCoverage
from cmc.study.calibration_metrics import CalibrationMetrics


@dataclass(frozen=True)
class _Named:
    name: str
    readout: str


@dataclass(frozen=True)
class MethodCalibration(CalibrationMetrics, _Named):
    """One method's metrics, for its stated or its expected confidence."""

    @property
    def row(self) -> Json:
        return {key: value for key, value in flat(self).items() if key != "bins"}


@dataclass(frozen=True)
class SweepPoint:
    alpha: float
    broken: bool
    unreadable: float
    digit_mass: float
    ece: dict[str, float | None]  # by readout


@dataclass(frozen=True)
class AdaptiveSteering:
    components: list[str]
    alphas: list[float]
    expected: list[float]  # the mean expected confidence at each alpha


@dataclass(frozen=True)
class Selective:
    """What `ask`'s probability is worth for choosing which test questions to answer."""

    method: str  # that gives the probability
    curve: RiskCoverage
    baseline: RiskCoverage  # by the model's own expected confidence
    unfamiliar: Estimate | None  # the share that is flagged
    thresholds: list[Promise]  # on the distinct questions
    guarantees: str | None = None  # the digest of the intervention whose new answers these bounds hold for, if any


@dataclass(frozen=True, repr=False)
class Calibration(KeptResult, Tabular):
    protocol: str  # split, paper, or unseen for another run's intervention
    questions: dict[str, int]  # how many are `fit` and `test`
    distinct: dict[str, int]  # how many distinct test answers are `right` and `wrong`
    accuracy: dict[str, float]  # on `fit` and `test`
    grader: str
    components: list[str]  # that mean ablation and steering edit
    alpha: dict[str, float]  # steering's, by readout
    adaptive: AdaptiveSteering
    methods: list[MethodCalibration]
    sweep: list[SweepPoint] | None = field(default=None, metadata=OMIT_NONE)  # these two only if it was fitted here
    signal_auroc: dict[str, float] | None = field(default=None, metadata=OMIT_NONE)
    selective: Selective | None = field(default=None, metadata=OMIT_NONE)  # since 0.6

    def method(self, name: str, readout: str) -> MethodCalibration:
        return {(each.name, each.readout): each for each in self.methods}[name, readout]

    def _rows(self) -> list[Json]:
        return [each.row for each in self.methods]

    def __repr__(self) -> str:
        names = {each.name for each in self.methods}
        return f"<Calibration of {len(names)} methods on {self.questions['test']:,} questions>"

    @staticmethod
    def _upgraded(raw: Json, folder: RunFolder) -> Json:
        right = round(raw["accuracy"]["test"] * raw["questions"]["test"])  # release 0.2 counted duplicates too
        return {"distinct": {"right": right, "wrong": raw["questions"]["test"] - right}} | raw
