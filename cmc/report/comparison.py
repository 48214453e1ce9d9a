"""Several runs side by side."""

import itertools
from collections.abc import Sequence

from matplotlib.ticker import PercentFormatter

from cmc.engine.validation import TOP
from cmc.report.blocks import Block, Cell, Chart, Note, Table, estimate
from cmc.report.calibration import in_words
from cmc.report.style import SERIES, label, legend, panels
from cmc.results.comparison import Comparison
from cmc.results.run import Run
from cmc.study.buckets import stated_correlation
from cmc.study.intervention import READOUTS


def comparison(runs: Sequence[Run], circuits: Sequence[Comparison]) -> list[Block]:
    """`circuits` has what `compare` finds for each group of runs that share a graph."""
    if len(runs) < 2:
        return []
    blocks: list[Block] = [_datasets(runs), _circuits(runs)]
    if any(run.calibration for run in runs):
        blocks.append(_calibrations(runs))
    if circuits:
        blocks += [_overlaps(circuits), _layers(circuits)]
    if len({run.attribution.graph for run in runs if run.attribution}) > 1:
        blocks.append(Note("Models with different layers or heads share no edges, so their circuits are not compared."))
    for run in runs[1:]:
        if not run.attribution:
            blocks.append(Note(f"{run.name} has no circuit:", run.command("attribute --from {} --out {}")))
        elif not run.validation:
            blocks.append(Note(f"{run.name} has not been validated:", run.command("validate {}")))
        if run.attribution and run.is_study and not run.calibration:
            blocks.append(Note(f"{run.name} has not been recalibrated:", run.command("recalibrate {}")))
    return blocks


def _datasets(runs: Sequence[Run]) -> Table:
    rows: list[list[Cell]] = [
        [
            *(run.name, run.model, run.data, run.settings.grader if run.records else None, len(run.records)),
            *(run.accuracy, sum(run.stated) / len(run.stated) if run.stated else None),
            stated_correlation(run.records),
        ]
        for run in runs
    ]
    columns = dict.fromkeys(("run", "model", "data", "grader"), "")
    columns |= {"questions": ",", "accuracy": ".1%", "mean stated": ".1f", "r": ".2f"}
    caption = "r is the correlation of dTSLD with the change in stated confidence."
    return Table("runs", "Across datasets", caption, columns, rows)


def _circuits(runs: Sequence[Run]) -> Table:
    rows: list[list[Cell]] = []
    for run in runs:
        name, check = run.validation.quoted if run.validation else (None, None)
        point = check.curve[run.own_row] if check and run.own_row is not None else None
        top = " ".join(list(run.attribution.components)[:TOP]) if run.attribution else None
        origin = run.origin(point) if point else None
        if origin and run.validation and (run.validation.ablation, run.validation.level) != ("corrupt", "edge"):
            origin += f" {run.validation.unit}, against the {run.validation.baseline} run"
        sizes = (point.k, point.connected) if point else (None, None)
        shares = (estimate(point, share) for share in ("faithfulness", "r", "completeness_of_gap"))
        pairs = run.attribution.summary.pairs if run.attribution else None
        rows.append([run.name, top, pairs, name, origin, *sizes, *shares])
    columns = {"run": "", f"top {TOP} components": "", "pairs": ",", "tested on": "", "circuit": "", "edges": ","}
    columns |= {"on a path": ",", "faithfulness": ".2f", "r": ".2f", "completeness (of gap)": ".2f"}
    return Table("runs-circuits", "Each run's circuit", "Each run's own report gives its caveats.", columns, rows)


def _calibrations(runs: Sequence[Run]) -> Table:
    methods = ("steering", "adaptive_steering")
    shown = [("baseline", "ece"), *itertools.product(methods, ("ece", "brier_skill"))]
    rows: list[list[Cell]] = [
        [
            run.name,
            run.settings.protocol,
            readout,
            *(getattr(run.calibration.method(m, readout), key) for m, key in shown),
        ]
        for run in runs
        if run.calibration
        for readout in READOUTS
    ]
    columns = dict.fromkeys(("run", "protocol", "readout"), "")
    columns |= {f"{in_words(method)} {'ECE' if key == 'ece' else 'skill'}": ".3f" for method, key in shown}
    caption = "Skill is the Brier skill over a constant. A low ECE with no skill is empty."
    return Table("runs-calibration", "Each run's calibration", caption, columns, rows)


def _overlaps(circuits: Sequence[Comparison]) -> Table:
    rows: list[list[Cell]] = [
        [*p.runs, len(p.components), " ".join(p.components), each.k, p.edges, each.edges_by_chance]
        for each in circuits
        for p in each.overlaps
    ]
    columns = {"run": "", "other run": "", f"shared of top {TOP}": "d", "shared components": "", "top edges": ","}
    columns |= {"shared edges": ".1%", "by chance": ".1%"}
    return Table("overlap", "Overlap of the circuits", "", columns, rows)


def _layers(circuits: Sequence[Comparison]) -> Chart:
    figure, axes = panels(0.4 + 2.1 * len(circuits), rows=len(circuits))
    styles = enumerate(itertools.cycle(SERIES), 1)
    for ax, each in zip(axes, circuits, strict=True):
        for run, (n, style) in zip(each.runs, styles, strict=False):
            shares = run.by_layer
            ax.plot(range(-1, len(shares) - 1), shares, label=f"{n}. {label(run.run, 28)}", **style)
        ax.set(xlabel="Layer that the edges leave", ylabel="Share of score magnitude", ylim=(0, None))
        ax.set_xticks([-1, *range(2, len(shares) - 1, 2)], ["input", *map(str, range(2, len(shares) - 1, 2))])
        ax.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    legend(figure, 3)
    caption = "Each circuit's top edges, by their source's layer."
    return Chart("runs-layers", "Where each circuit lies", caption, figure)
