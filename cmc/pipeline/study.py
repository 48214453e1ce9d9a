"""A study: one method for each command. `cmc.new_study` and `cmc.open_study` make one."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from cmc.api import Model
from cmc.arguments import validate_arguments
from cmc.engine.ablation import Ablation
from cmc.engine.effects import Positions
from cmc.engine.pairs import refuse_activated
from cmc.engine.validation import Level, check_sizes
from cmc.errors import InputError
from cmc.models.isolation import isolated
from cmc.pipeline import calibration, explanation, tuning, validation
from cmc.pipeline.adapter_files import remove_stale_adapter
from cmc.pipeline.attribution import make_attribution, tokenize_pairs
from cmc.pipeline.export import export_circuit
from cmc.pipeline.plan import Inputs
from cmc.pipeline.records import load_checked_records, make_records, reusable
from cmc.pipeline.reports import keeping_up, write_page, write_report
from cmc.results.attribution import AttributionResult
from cmc.results.calibration import Calibration
from cmc.results.comparison import Comparison
from cmc.results.explanation import Explanation
from cmc.results.folder import ATTRIBUTION, CALIBRATION, COMPARISON, RECORDS, RunFolder
from cmc.results.pairs import Selection
from cmc.results.records import Records
from cmc.results.run import Run
from cmc.results.tuning import Tuning
from cmc.results.validation import Validation
from cmc.study.elicit import Interview
from cmc.study.elicit_jobs import check_grades
from cmc.study.selection import select, tau_of
from cmc.study.settings import EXPLAINED, ElicitSettings, Settings, check_options

# A stage's result, the user's pairs as tokens, or a sentence about a file that was removed or written again.
Event = Records | Selection | AttributionResult | Validation | Explanation | Calibration | Tuning | str
Listener = Callable[["Study", Event], object]


def notes_to_stderr(study: "Study", event: Event) -> None:
    if isinstance(event, str):
        print(event, file=sys.stderr)


@dataclass(frozen=True, eq=False)
class Study:
    """Each stage saves its result in the folder and returns it. Calling it again resumes it, or loads what it made."""

    settings: Settings
    model: Model
    folder: RunFolder
    inputs: Inputs = field(default_factory=Inputs)
    listener: Listener = notes_to_stderr  # is told each event as it happens; the commands print them

    def __repr__(self) -> str:
        return f"<Study of {self.settings.model} in {self.folder.path}>"

    @validate_arguments
    def results(self) -> Run:
        """All that the folder holds."""
        return Run.load(self.folder)

    @isolated
    @validate_arguments
    def elicit(self) -> Records:
        """Ask the questions, and record answers, grades and confidences."""
        if not self.settings.has_questions:
            raise InputError(
                "That run scored a file of pairs or a built-in task, so it has no questions to ask. Give --dataset."
            )
        with self._writing(ElicitSettings):
            if not self.folder.has(RECORDS):
                make_records(self.model, self.folder, self.settings, self.inputs.questions, self.inputs.earlier)
            records = Records.load(self.folder)
            if self.folder.has_early_records:
                check_grades(records, self.settings.grader, str(self.folder.path))
            self.listener(self, records)
            return records

    @isolated
    @validate_arguments
    def attribute(self) -> AttributionResult:
        """Elicit, unless the study is of the user's own pairs, and score every edge."""
        model, folder, settings, inputs = self.model, self.folder, self.settings, self.inputs
        refuse_activated(not folder.has(ATTRIBUTION) and model.checkpoint.is_activated)
        own = None
        if inputs.pairs:
            own = tokenize_pairs(model, settings, inputs.pairs, inputs.guessed_metric, not folder.has(ATTRIBUTION))
            self.listener(self, own)
        with self._writing(Settings):
            records = self.elicit() if settings.has_questions else Records()
            if not folder.has(ATTRIBUTION) and (own or records):
                if records:
                    records = load_checked_records(folder)
                folder.forget(ATTRIBUTION)
                selection = own or select(records, Interview.of(model.tokenizer, settings), settings)
                tau, cut = tau_of(records, settings) if records else None, None
                if settings.metric in ("logit-diff", "prob-diff"):
                    cut = sum(pair.cut(model.tokenizer, model.checkpoint.config) for pair in inputs.pairs)
                make_attribution(model, folder, settings, selection, inputs.earlier, tau, cut)
            found = AttributionResult.load(folder)
            self.listener(self, found)
            return found

    @isolated
    @validate_arguments
    def validate(
        self,
        k: Sequence[int] | None = None,
        *,
        greedy: bool = False,
        ablation: Ablation | None = None,
        level: Level | None = None,
        circuit: str | Path | None = None,
        mib: bool | None = None,
        random_circuits: int | None = None,
        max_pairs: int | None = None,
        positions: Positions | None = None,
        control: bool | None = None,
    ) -> Validation:
        """Measure circuits of k edges and every component's effect, and run the controls."""
        options: dict[str, Any] = {"random_circuits": random_circuits, "max_pairs": max_pairs, "positions": positions}
        options |= {"ablation": ablation, "level": level}
        check_options(**options)
        with self._writing():
            switches = {"greedy": greedy or None, "mib": mib, "control": control}
            result = validation.validate(self.model, self.folder, k, circuit, **switches, **options)
            self.listener(self, result)
            return result

    @isolated
    @validate_arguments
    def explain(self, top: int = EXPLAINED, components: str | Iterable[str] = ()) -> Explanation:
        """Say what the top components and any named ones read and write, and write `explore.html`."""
        check_options(top=top)
        with self._writing():
            result = explanation.explain(self.model, self.folder, top, components, partial(self.listener, self))
            write_page(self.folder)
            self.listener(self, result)
            return result

    @isolated
    @validate_arguments
    def recalibrate(
        self,
        components: str = "score",
        *,
        sweep_size: int | None = None,
        apply: str | Path | None = None,
        protocol: str | None = None,
        split_seed: int | None = None,
    ) -> Calibration:
        """Fit the interventions, or `apply` another run's, and measure them beside the baselines."""
        check_options(components=components, sweep_size=sweep_size, protocol=protocol)
        model, folder, settings = self.model, self.folder, self.settings
        with self._writing():
            if reason := calibration.why_not(folder, fitting=not apply):
                raise InputError(reason)
            if protocol not in (None, settings.protocol):
                raise InputError(
                    f"{folder.path} was made with --protocol {settings.protocol}, which decided its circuit. First run "
                    f"`attribute --from {folder.path} --protocol {protocol} --out NEW`, then recalibrate NEW."
                )
            if split_seed is not None and split_seed != (settings.split_seed or 0):
                if apply:
                    raise InputError("--apply judges every question that its fit never saw, so drop --split-seed.")
                return self._on_another_split(split_seed, components, sweep_size)
            if apply:
                result = calibration.transfer(model, folder, settings, apply)
            else:
                result = calibration.fit(model, folder, settings, components, sweep_size)
            self.listener(self, result)
            return result

    @isolated
    @validate_arguments
    def tune(self, control: bool = False) -> Tuning:
        """Write `adapter/`, with which the model states a calibrated confidence. It recalibrates first if need be.

        With `control`, an adapter of the same size on components outside the circuit is trained and judged too.
        """
        with self._writing():
            if reason := calibration.why_not(self.folder, fitting=True):
                raise InputError(reason)
            tuning.check(self.model, self.folder, self.settings)
            if not Calibration.load(self.folder, CALIBRATION):
                self.recalibrate()
            result = tuning.tune(self.model, self.folder, self.settings, control)
            self.listener(self, result)
            return result

    @isolated
    @validate_arguments
    def report(self, *others: str | Path) -> Path:
        """Write `report.html` with its figures and tables, and return its path. Other runs are compared with this."""
        with self._writing():
            return write_report([self.folder, *map(RunFolder, others)])

    @validate_arguments
    def run(
        self,
        k: Sequence[int] | None = None,
        *,
        mib: bool | None = None,
        random_circuits: int | None = None,
        positions: Positions | None = None,
        control: bool | None = None,
        components: str = "score",
        sweep_size: int | None = None,
    ) -> Run:
        """`attribute`, `validate`, `explain`, `recalibrate` if it applies, and `report`, under one lock."""
        check_sizes(self.model.graph, k or ())
        check_options(
            random_circuits=random_circuits, positions=positions, components=components, sweep_size=sweep_size
        )
        with self._writing(Settings):
            self.attribute()
            self.validate(k, mib=mib, random_circuits=random_circuits, positions=positions, control=control)
            self.explain()
            if reason := calibration.why_not(self.folder, fitting=True):
                self.listener(self, f"Not recalibrated: {reason}")
            else:
                self.recalibrate(components, sweep_size=sweep_size)
            self.report()
            return self.results()

    @isolated
    @validate_arguments
    def compare(self, *others: str | Path, k: int | None = None) -> Comparison:
        """How the top components and the top k edges of this run and the others overlap."""
        check_options(k=k)
        if not others:
            raise InputError("Give two or more runs to compare.")
        with self._writing():
            folders = [self.folder, *map(RunFolder, others)]
            runs = [(str(folder.path), AttributionResult.load(folder)) for folder in folders]
            if apart := [name for name, found in runs if found.graph != runs[0][1].graph]:
                raise InputError(
                    f"{runs[0][0]} and {apart[0]} are of models with different layers or heads, so share no edges."
                )
            size = k or min(found.size for _, found in runs)
            options = {"k": size, "runs": [[name, found.settings.identity] for name, found in runs]}
            return Comparison.keep(self.folder, COMPARISON, options, lambda _: Comparison.of(runs, size))

    @isolated
    @validate_arguments
    def export(self, to: str | Path, k: int | None = None, *, force: bool = False) -> Tensor:
        """Write the scores and a circuit of k edges as hannamw/EAP-IG's `.json` or `.pt`. Returns the circuit."""
        check_options(k=k)
        found = AttributionResult.load(self.folder)
        return export_circuit(self.model, found, to, k or found.size, force)

    def _on_another_split(self, seed: int, components: str, sweep_size: int | None) -> Calibration:
        """A run of its own from the same records. The circuit is found anew, because its pairs may now be test ones."""
        path, settings = self.folder.path, replace(self.settings, split_seed=seed or None)
        if settings.protocol == "paper":
            raise InputError(f"{path} follows the paper's protocol, which has no split. Drop --split-seed.")
        if not reusable(self.folder, settings):
            raise InputError(
                f"The records of {path} do not carry over to another split. Use `run --from {path} "
                f"--split-seed {seed} --out NEW`."
            )
        folder = RunFolder(path / "splits" / str(seed))
        other = replace(self, settings=settings, folder=folder, inputs=Inputs(earlier=self.folder))
        with other._writing(Settings):
            other.attribute()
            result = other.recalibrate(components, sweep_size=sweep_size)
        self.listener(self, f"Run folder: {folder.path}")
        return result

    @contextlib.contextmanager
    def _writing(self, begins: type[ElicitSettings] | None = None) -> Iterator[None]:
        """Hold the folder. A stage that `begins` a run names the settings that it depends on; the rest need a run."""
        folder = self.folder
        if folder.is_locked:  # by the stage that called this one
            yield
            return
        if not begins:
            folder.settings()  # refuses what is not a run, before the lock would create it
        with folder.claimed(self.settings, begins) if begins else folder.locked():
            if not begins:
                folder.refuse_mixing(self.settings, Settings)
            notify = partial(self.listener, self)
            with keeping_up(folder, notify), remove_stale_adapter(folder, notify):
                yield
