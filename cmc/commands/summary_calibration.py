"""What `recalibrate` prints."""

from collections.abc import Iterator, Sequence

from cmc.commands.text import paragraph, table, with_interval
from cmc.report.abstention import selective
from cmc.report.findings_calibration import against_the_control
from cmc.results.calibration import Calibration, MethodCalibration
from cmc.results.run import Run
from cmc.results.tuning import Tuning
from cmc.study.intervention import READOUTS

_KEY = "Brackets hold 95% bootstrap intervals. Metrics leave out unreadable confidences."
_QUESTIONS = {
    "split": "Reported on {test:,} test questions; baselines fitted on {fit:,} others",
    "paper": "The paper's protocol: chosen and reported on the same {fit:,} questions",
    "unseen": "Reported on the {test:,} questions that the fit never saw; each split's baselines fitted on the other",
}


def calibration(result: Calibration) -> str:
    origin = "from {apply}" if "apply" in result.options else "components by {components}; {sweep_size} questions swept"
    lines = [
        _QUESTIONS[result.protocol].format_map(result.questions),
        f"  Accuracy           {result.accuracy['test']:.1%} ({result.grader} grader)",
        f"  Interventions      {origin.format_map(result.options)}",
        f"  Steering           {' '.join(result.components)}",
        "                     alpha " + ", ".join(f"{alpha:g} ({name})" for name, alpha in result.alpha.items()),
        f"  Adaptive steering  {' '.join(result.adaptive.components)}",
    ]
    if result.signal_auroc == {}:
        lines.append("  Note: too few right or wrong answers to learn from. Adaptive steering aims at the mean.")
    lines += _tables(result.methods)
    lines += ["", *map(paragraph, selective(result, result.selective))] if result.selective else []
    return "\n".join([*lines, "", _KEY])


def tuning(run: Run, result: Tuning) -> str:
    lines = [
        f"Trained {result.parameters:,} parameters on {result.questions['fit']:,} fit questions, and judged them on "
        f"{result.questions['test']:,} test questions",
        *(f"  {name:<17}{' '.join(places)}" for name, places in result.places.items()),
    ]
    beside = (
        [each for each in run.calibration.methods if each.name in ("baseline", "logistic")] if run.calibration else []
    )
    return "\n".join(
        [*lines, *_tables([*beside, *result.methods]), "", paragraph(against_the_control(result)), "", _KEY]
    )


def _tables(methods: Sequence[MethodCalibration]) -> Iterator[str]:
    metrics = {"ece": "ECE", "brier": "Brier", "brier_skill": "Brier skill", "auroc": "AUROC"}
    for readout in READOUTS:
        rows = [
            [m.name, *(with_interval(getattr(m, k), m.intervals[k], ".3f") for k in metrics), f"{m.unreadable:.1%}"]
            for m in methods
            if m.readout == readout
        ]
        yield f"\n{readout.capitalize()} confidence\n{table(['method', *metrics.values(), 'unreadable'], rows)}"
