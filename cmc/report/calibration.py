"""How well each method's confidence matches correctness."""

import numpy as np

from cmc.report.abstention import selective
from cmc.report.blocks import Block, Cell, Chart, Note, Table, estimate, show
from cmc.report.style import GUIDE, SERIES, legend, panels
from cmc.results.calibration import Calibration
from cmc.results.run import Run
from cmc.study.abstention import CONFIDENCE, tightest
from cmc.study.intervention import READOUTS

INTERVENTIONS = ("mean_ablation", "steering", "adaptive_steering")

_METRICS = {"ece": "ECE", "brier": "Brier", "brier_skill": "Brier skill", "auroc": "AUROC"}


def calibration(run: Run) -> list[Block]:
    blocks: list[Block] = []
    if result := run.calibration:
        caption = (
            f"On {questions(result)}. “Baseline” is the model as it is, and “constant” always says the fit accuracy. "
            "Brier skill is the gain over that constant: a low ECE with no skill is empty. “Logistic” is adaptive "
            "steering's predictor with no steering, and “probability” is what `ask` gives. Metrics "
            "leave out unreadable confidences."
        )
        blocks += [
            _reliability(result),
            _table("calibration", "Interventions and baselines", caption, result),
            *_abstention(result),
            *_sweep(result),
        ]
    elif run.is_study:
        first = "" if run.attribution else " once its edges are scored"
        blocks.append(Note(f"The circuit has not been steered. To recalibrate{first}:", run.command("recalibrate {}")))
    else:
        blocks.append(Note("Recalibration needs the confidence circuit of a dataset, which this run does not have."))
    if run.random_control:
        caption = f"The same interventions on {', '.join(run.random_control.components)}."
        blocks.append(_table("control", "Control: random components", caption, run.random_control, brief=True))
    if run.transfer:
        caption = f"The intervention of {run.transfer.options['apply']}, on this run's {questions(run.transfer)}."
        blocks.append(_table("transfer", "Transfer from another run", caption, run.transfer, brief=True))
    return blocks


def questions(result: Calibration) -> str:
    kind = {"split": "test questions", "paper": "questions", "unseen": "questions that its fit never saw"}
    return f"{result.questions['test']:,} {kind[result.protocol]}"


def in_words(method: str) -> str:
    return method.replace("_", " ")


def _table(name: str, title: str, caption: str, result: Calibration, brief: bool = False) -> Table:
    rows: list[list[Cell]] = [
        [m.readout, in_words(m.name), *(estimate(m, metric) for metric in _METRICS), m.unreadable]
        for m in result.methods
        if m.name in ("baseline", "constant", "probability", *INTERVENTIONS) or not brief
    ]
    columns = {"readout": "", "method": ""} | dict.fromkeys(_METRICS.values(), ".3f") | {"unreadable": ".1%"}
    return Table(name, title, caption, columns, rows)


def _reliability(result: Calibration) -> Chart:
    figure, axes = panels(3.5, 2)
    tuned = {each.name for each in result.methods} & {"adapter"}
    for ax, readout in zip(axes, READOUTS, strict=True):
        ax.plot([0, 1], [0, 1], **GUIDE)
        for name, style in zip(("baseline", *INTERVENTIONS, *tuned), SERIES, strict=False):
            bins = [(b.confidence, b.accuracy, b.count) for b in result.method(name, readout).bins]
            x, y, counts = np.array([each for each in bins if each[2]]).reshape(-1, 3).T
            ax.plot(x, y, markersize=3, linewidth=0.9, label=in_words(name), **style)
            ax.scatter(x, y, 9 + 200 * counts / result.questions["test"], alpha=0.6, lw=0, clip_on=False, **style)
        limits = (-0.04, 1.04)
        ax.set(xlabel=f"{readout.capitalize()} confidence / 100", ylabel="Accuracy", xlim=limits, ylim=limits)
    legend(figure)
    caption = (
        f"On {questions(result)}, in ten bins. Points under the diagonal are overconfident. A marker's area grows with "
        "its bin's count, so the smallest are mostly noise."
    )
    return Chart("reliability", "Reliability curves", caption, figure)


def _abstention(result: Calibration) -> list[Block]:
    if not (own := result.selective):
        return []
    figure, (ax,) = panels(2.6)
    for name, curve, style in zip(
        ("probability", "the model's expected confidence"), (own.curve, own.baseline), SERIES, strict=False
    ):
        label = f"by {name} (area {show(curve.area.value, '.3f')})"
        ax.plot(curve.coverage, np.array([each.value for each in curve.risk]), label=label, markevery=5, **style)
        bounds = np.array([each.interval or (np.nan, np.nan) for each in curve.risk])
        ax.fill_between(curve.coverage, *bounds.T, color=style["color"], alpha=0.2, linewidth=0)
    ax.axhline(1 - result.accuracy["test"], label="at random", **GUIDE)
    ax.set(xlabel="Coverage: the share that is answered", ylabel="Risk: their error", xlim=(0, 1), ylim=(0, 1.02))
    legend(figure)
    rows: list[list[Cell]] = [
        [p.threshold, p.answered, p.coverage, p.wrong, tightest([p]).max_error] for p in own.thresholds
    ]
    columns = {"least probability": ".2f", "answered": ",", "coverage": ".1%", "wrong": ",", "error is at most": ".3f"}
    caption = f"On the distinct, familiar ones of the {questions(result)}. "
    caption += f"The bounds hold together with {CONFIDENCE:.0%} confidence."
    return [
        Chart("risk", "Risk against coverage", " ".join(selective(result, own)) + " Bands are 95% intervals.", figure),
        Table("thresholds", "Thresholds for abstaining", caption, columns, rows, folded=True),
    ]


def _sweep(result: Calibration) -> list[Block]:
    sweep = result.sweep or []
    alphas, broken = (np.array([getattr(point, key) for point in sweep]) for key in ("alpha", "broken"))
    figure, (ax,) = panels(2.6)
    for readout, style in zip(READOUTS, SERIES, strict=False):
        ece, best = np.array([point.ece[readout] for point in sweep], dtype=float), result.alpha[readout]
        ax.plot(alphas, ece, label=f"{readout} (best alpha {best:g})", **style)
        ax.plot(best, ece[alphas == best], "o", color=style["color"], markersize=11, fillstyle="none")
        if broken.any():
            ax.plot(alphas[broken], ece[broken], "kx", markersize=7, label="broken output")
    if alphas[-1] > 1:
        ax.set_xscale("symlog", linthresh=1, base=2, linscale=1)
        ax.set_xticks([0, 0.5, *2.0 ** np.arange(int(np.log2(alphas[-1])) + 1)])
        ax.xaxis.set_major_formatter("{x:g}")
    ax.set(xlabel="Steering strength, alpha", ylabel="ECE")
    ax.axhline(0, **GUIDE)
    legend(figure)
    caption = (
        f"Steering {', '.join(result.components)} on {result.options['sweep_size']:,} fit questions. Rings mark "
        "the chosen alphas. An alpha that breaks the output, so that the model stops writing numbers, is never chosen."
    )
    rows: list[list[Cell]] = [
        [p.alpha, *(p.ece[r] for r in READOUTS), p.unreadable, p.digit_mass, "yes" if p.broken else "no"] for p in sweep
    ]
    columns = {"alpha": "g"} | {f"ECE, {readout}": ".3f" for readout in READOUTS}
    columns |= {"unreadable": ".1%", "digit mass": ".1%", "broken": ""}
    return [
        Chart("sweep", "The alpha sweep", caption, figure),
        Table("sweep", "The sweep in numbers", "", columns, rows, folded=True),
    ]
