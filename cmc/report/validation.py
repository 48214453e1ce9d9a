"""What the circuit and its components do under intervention."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from cmc.engine.intervals import Estimate
from cmc.engine.validation import TOP
from cmc.report.blocks import Block, Cell, Chart, Note, Table, estimate
from cmc.report.style import GREY, GUIDE, SERIES, legend, panels
from cmc.results.run import Run
from cmc.results.validation import Retraining, Validation
from cmc.study.control import Control
from cmc.study.settings import CUSTOM_METRIC

_SHARES = {
    "faithfulness": "faithfulness",
    "r": "r",
    "completeness_of_gap": "completeness (of gap)",
    "completeness": "completeness (of clean)",
}
_CHANGES = {
    "truth": "mean dTSLD, truth",
    "distractor": "mean dTSLD, distractor",
    "difference": "truth less distractor",
    "specific": "share that is specific to the truth",
    "r": "r of the truth's dTSLD with the distractor's",
    "r_length": "r of the truth's dTSLD with the difference in length",
}


def validation(run: Run) -> list[Block]:
    if run.settings.metric == CUSTOM_METRIC:
        return [
            Note("The metric was a Python function, so only `model.curve` and `model.effects` can test this circuit.")
        ]
    if not (result := run.validation):
        first = "" if run.attribution else " once its edges are scored"
        return [
            Note(f"The circuit has not been tested. For curves and exact effects{first}:", run.command("validate {}"))
        ]
    control = _control_tables(result.control) if result.control else []
    control += [_retraining_table(result, result.retraining)] if result.retraining else []
    return [_curves(result), *_curve_tables(run, result), *control, _ablations(run, result), _joint_table(result)]


def _estimates(ax: Axes, at: Sequence[float] | np.ndarray, estimates: Sequence[Estimate], **style: Any) -> None:
    """A line with a bar for each interval. What is withheld leaves a gap."""
    ax.plot(at, np.array([each.value for each in estimates], dtype=float), **style)
    low, high = np.array([each.interval or (np.nan, np.nan) for each in estimates]).T
    ax.vlines(at, low, high, color=style["color"], linewidth=2.5, alpha=0.3)


def _curves(result: Validation) -> Block:
    points = [point for check in result.checks.values() for point in check.curve]
    shares = [share for share in _SHARES if any(getattr(point, share) is not None for point in points)]
    if not shares:
        return Note("There is no curve to draw: the clean and corrupt prompts give nearly the same mean metric.")
    ks = np.array([point.k for point in result.curve])
    ranked = sum(not point.given for point in result.curve)  # they come first
    quoted_name, quoted_check = result.quoted
    figure, axes = panels(2.7, len(shares))
    for ax, share in zip(axes, shares, strict=True):
        for (name, check), style in zip(result.checks.items(), SERIES, strict=False):
            estimates = [estimate(point, share) for point in check.curve]
            if ranked:
                _estimates(ax, ks[:ranked], estimates[:ranked], label=f"{name} pairs ({check.pairs:,})", **style)
            if estimates[ranked:]:
                apart = style | {"marker": "*", "markersize": 8, "linestyle": ""}
                _estimates(ax, ks[ranked:], estimates[ranked:], label=f"given circuits, {name}", **apart)
        if quoted_check.random_curves:
            chance = np.array([quoted_check.random_share(row, share) for row in ks.argsort()], dtype=float)
            ax.plot(np.sort(ks), chance, "x--", color=GREY, label=f"random circuits ({quoted_name})")
        ax.axhline(1, **GUIDE)
        ax.set_xscale("symlog", linthresh=10)
        ax.set(
            xlabel=f"{result.unit.capitalize()} in the circuit",
            ylabel="r over pairs" if share == "r" else _SHARES[share].capitalize(),
            xlim=(ks.min() / 1.5 - 1, ks.max() * 1.5 + 1),
        )
        if ks.max() < 10 * ks.min():
            ax.set_xticks([ks.min(), ks.max()])
        ax.xaxis.set_major_formatter("{x:,.0f}")
    legend(figure)
    caption = (
        f"Faithfulness is the share of the clean-{result.baseline} gap that the circuit restores alone, and r is the "
        f"correlation of that with the gap, pair by pair{_with_opposite(result)}. Completeness is what "
        "removing the circuit takes away, as a share of that gap, or of the clean value as in the paper. Bars are 95% "
        "bootstrap intervals."
    )
    return Chart("curves", "Faithfulness and completeness", caption, figure)


def _with_opposite(result: Validation) -> str:
    return ", on buckets 1 and 2 together" if result.opposite_pairs else ""


def _curve_tables(run: Run, result: Validation) -> list[Table]:
    shares = _SHARES | ({"opposite": "faithfulness, other bucket"} if result.opposite_pairs else {})
    rows: list[list[Cell]] = [
        [
            *(name, point.given or run.origin(point), point.k, point.connected),
            *(estimate(point, share) for share in shares),
            *(check.random_share(row, share) for share in ("faithfulness", "completeness_of_gap")),
        ]
        for name, check in result.checks.items()
        for row, point in enumerate(check.curve)
    ]
    columns = {"pairs": "", "circuit": "", result.unit: ",", "on a path": ","}
    columns |= dict.fromkeys([*shares.values(), "random faithfulness", "random completeness (of gap)"], ".2f")
    caption = (
        "“On a path” counts those on a path from input to logits. A share is withheld where its denominator is "
        "near zero. It is over 1 where the metric moves by more than the denominator, and negative where it moves in "
        "the opposite direction."
    )
    tables = [Table("curves", "The curves in numbers", caption, columns, rows, folded=True)]
    mib: list[list[Cell]] = [
        [name, check.mib["cpr"], check.mib["cmd"]] for name, check in result.checks.items() if check.mib
    ]
    if mib:
        caption = "CPR is the area under the faithfulness curve, and rewards overshoot. CMD is its distance from 1."
        tables.append(Table("mib", "MIB's summaries", caption, {"pairs": "", "CPR": ".3f", "CMD": ".3f"}, mib))
    return tables


def _retraining_table(result: Validation, again: Retraining) -> Table:
    name, check = result.quoted
    rows: list[list[Cell]] = [
        [own.k, overlap, *(estimate(point, share) for point in (own, *others) for share in ("faithfulness", "r"))]
        for own, overlap, *others in zip(check.curve, again.overlaps, again.reseeded, again.shuffled, strict=False)
    ]
    columns = {"edges": ",", "shared with the other seed": ".0%"}
    columns |= {share + which: ".2f" for which in ("", ", other seed", ", shuffled") for share in ("faithfulness", "r")}
    caption = (
        f"On the {name} pairs. The ranking was learned twice more: from another seed, and with each pair's target "
        "swapped for another pair's. All three start from the same scores, and are judged against the true gaps."
    )
    return Table("retraining", "Control: the ranking, learned again", caption, columns, rows)


def _control_tables(control: Control) -> list[Table]:
    changes = control.dtsld
    caption = (
        f"On {changes.answers:,} wrong answers of all buckets. A distractor is a wrong answer with as many tokens "
        "as the truth. The specific share is 1 less the distractor's total dTSLD in the run's bucket over the truth's, "
        "with each put in its bucket by its own dTSLD."
    )
    rows: list[list[Cell]] = [[name, getattr(changes, key)] for key, name in _CHANGES.items()]
    tables = [
        Table("distractor-dtsld", "Control: dTSLD with a distractor", caption, {"measure": "", "value": ".3f"}, rows)
    ]
    if control.edges and control.components:
        tops = {f"{control.k:,} edges": control.edges, f"{TOP} components": control.components}
        rows = [[name, o.same_records, o.halves, *o.across, o.specific] for name, o in tops.items()]
        headings = (
            "truth and distractor",
            "the truth's halves",
            "half 1 and distractor half 2",
            "half 2 and distractor half 1",
            "specific to the truth",
        )
        caption = (
            f"The share in common, on {control.pairs:,} discovery records. The three columns of halves each compare "
            "different records in equal numbers, so they are equal if nothing is specific to the truth."
        )
        columns = {"top": ""} | dict.fromkeys(headings, ".0%")
        tables.append(Table("distractor-overlap", "Control: the distractor's circuit", caption, columns, rows))
    return tables


def _ablations(run: Run, result: Validation) -> Chart:
    tops = [joint.top for joint in result.joint]
    figure, (alone, together) = panels(2.9, 2)
    for n, (name, check) in enumerate(result.checks.items()):
        at, style = [top + 0.24 * (n - (len(result.checks) - 1) / 2) for top in tops], SERIES[n]
        singles, joint = (
            [Estimate(each.effect, each.interval) for each in getattr(check, key)[: len(tops)]]
            for key in ("components", "joint")
        )
        _estimates(alone, at, singles, linestyle="", **style)
        _estimates(together, at, joint, label=f"{name} pairs", **style)
        sums = [each.sum_of_singles for each in check.joint]
        together.plot(at, sums, "--", color=style["color"], linewidth=0.8, label=f"sum of singles, {name}")
    names = [each.name for each in result.components[: len(tops)]]
    alone.set_xticks(tops, names, rotation=45, ha="right", rotation_mode="anchor")
    alone.set_xlabel("Component, ablated alone")
    together.set(xlabel="Top components, ablated together", xticks=tops)
    for ax in (alone, together):
        ax.axhline(0, **GUIDE)
        ax.set_ylabel(f"Change in {run.metric}")
    legend(figure)
    caption = (
        f"An ablation replaces a component's output at {result.ablated_at} by {result.stand_in}. On the discovery "
        f"pairs, the whole {result.baseline} run changes the metric by {result.corrupt - result.clean:+.3g}."
    )
    return Chart("ablations", "Single and joint ablations", caption, figure)


def _joint_table(result: Validation) -> Table:
    rows: list[list[Cell]] = [
        [name, joint.top, single.name, Estimate(joint.effect, joint.interval), joint.sum_of_singles]
        for name, check in result.checks.items()
        for single, joint in zip(check.components, check.joint, strict=False)
    ]
    columns = {"pairs": "", "top": "d", "adds": "", "joint effect": "+.4f", "sum of singles": "+.4f"}
    return Table("ablations", "Joint ablations in numbers", "", columns, rows, folded=True)
