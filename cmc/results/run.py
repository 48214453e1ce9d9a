"""All the results of one run, read without its model. `cmc.load_run` returns them."""

import shlex
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import PurePath
from statistics import fmean

from cmc.errors import InputError
from cmc.files import get_display_name
from cmc.models.isolation import isolated
from cmc.results.attribution import AttributionResult
from cmc.results.calibration import Calibration
from cmc.results.comparison import Comparison
from cmc.results.explanation import Explanation
from cmc.results.folder import (
    ATTRIBUTION,
    CALIBRATION,
    COMPARISON,
    CONTROL,
    EXPLANATION,
    RECORDS,
    TRANSFER,
    TUNING,
    VALIDATION,
    RunFolder,
)
from cmc.results.records import Records
from cmc.results.tuning import Tuning
from cmc.results.validation import CurvePoint, Validation
from cmc.study.buckets import bucket
from cmc.study.records import Record
from cmc.study.selection import tau_of
from cmc.study.settings import CUSTOM_METRIC, Settings

_METRICS = {
    "tsld": "TSLD",
    "logit-diff": "the logit difference",
    "prob-diff": "the probability difference",
    "log-prob": "the answer's log-probability",
    "kl": "minus the KL divergence",
    CUSTOM_METRIC: "the custom metric",
}


@dataclass(frozen=True, repr=False)
class Run:
    """The result of a stage that has not run is None, and a run of pairs has no records."""

    name: str
    path: str
    settings: Settings
    records: Records
    attribution: AttributionResult | None = None
    validation: Validation | None = None
    calibration: Calibration | None = None
    random_control: Calibration | None = None  # of the same interventions on random components
    transfer: Calibration | None = None  # of another run's intervention
    comparison: Comparison | None = None
    explanation: Explanation | None = None
    tuning: Tuning | None = None

    @staticmethod
    @isolated
    def load(folder: RunFolder, name: str | None = None) -> "Run":
        settings = folder.settings()
        if not folder.has(RECORDS) and not folder.has(ATTRIBUTION):
            raise InputError(
                f"{folder.path} has no results yet. Run the command that began it again, and it will resume."
            )
        return Run(
            name or folder.path.resolve().name,
            str(folder.path),
            settings,
            Records.load(folder) if folder.has(RECORDS) else Records(),
            AttributionResult.load(folder) if folder.has(ATTRIBUTION) else None,
            Validation.load(folder, VALIDATION),
            Calibration.load(folder, CALIBRATION),
            Calibration.load(folder, CONTROL),
            Calibration.load(folder, TRANSFER),
            Comparison.load(folder, COMPARISON),
            Explanation.load(folder, EXPLANATION),
            Tuning.load(folder, TUNING),
        )

    def __repr__(self) -> str:
        held = [field.name for field in fields(self)[3:] if getattr(self, field.name)]
        return f"<Run {self.path} of {self.model} on {self.data}, with {', '.join(held)}>"

    @property
    def model(self) -> str:
        return get_display_name(self.settings.model)

    @property
    def data(self) -> str:
        """A file that is named after a split, as in `mmlu/test`, keeps its folder's name."""
        built_in = "bundled questions" if self.settings.has_questions else f"the built-in task {self.settings.task}"
        path = PurePath(self.settings.pairs or self.settings.dataset or built_in)
        return "/".join(path.parts[-2:]) if path.stem in ("train", "dev", "validation", "test") else path.name

    @property
    def is_study(self) -> bool:
        """Whether the circuit is that of the confidence in a dataset's answers."""
        return not self.settings.pairs and self.settings.task == "confidence"

    @property
    def metric(self) -> str:
        return _METRICS.get(self.settings.metric_name, self.settings.metric_name)

    @cached_property
    def tau(self) -> float:
        return tau_of(self.records, self.settings)

    @cached_property
    def buckets(self) -> dict[int, list[Record]]:
        return {n: [record for record in self.records if bucket(record, self.tau) == n] for n in (1, 2, 3)}

    @property
    def accuracy(self) -> float | None:
        return fmean(record.correct for record in self.records) if self.records else None

    @property
    def stated(self) -> list[int]:
        return [record.confidence for record in self.records if record.confidence is not None]

    @property
    def own_row(self) -> int | None:
        """The row of the curve that is nearest to the run's circuit in size, but for those that a file gave."""
        size, curve = self.attribution.size if self.attribution else 0, self.validation.curve if self.validation else []
        if self.attribution and self.validation and self.validation.level == "node":
            size = len(self.attribution.components) // 10
        rows = (n for n, point in enumerate(curve) if not point.given)
        return min(rows, key=lambda n: abs(curve[n].k - size), default=None)

    @property
    def choice(self) -> str:
        """How edges are chosen from the scores, which the latest validation decides."""
        return "greedily chosen" if self.validation and self.validation.options.get("greedy") else "top"

    def origin(self, point: CurvePoint) -> str:
        """Where a validated circuit came from."""
        mask = self.attribution.summary.mask if self.attribution else None
        learned = mask and self.validation and self.validation.level == "edge" and (mask.sizes or point.k == mask.edges)
        return "given" if point.given else "learned" if learned else self.choice

    def again(self, flags: str = "") -> str:
        """The command that scores the same pairs anew."""
        return self.command(f"attribute --from {{}}{flags} --out NEW")

    def command(self, template: str) -> str:
        """A command line in which `{}` is this run."""
        return "cmc " + template.replace("{}", shlex.quote(self.path))
