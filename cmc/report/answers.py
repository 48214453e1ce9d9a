"""What the records show: confidence by correctness, the buckets, and examples."""

import numpy as np
from matplotlib.ticker import PercentFormatter

from cmc.report.blocks import Block, Cell, Chart, Note, Table
from cmc.report.style import BLUE, GREY, GUIDE, RED, legend, panels
from cmc.results.run import Run
from cmc.study.calibration_metrics import BINS, bin_of
from cmc.study.intervention import READOUTS
from cmc.study.questions import LETTERS
from cmc.study.recalibration import labels, unsteered
from cmc.study.records import Record
from cmc.study.truncation import describe_truncation

_BUCKETS = {1: ("falls", RED, "v"), 2: ("rises", BLUE, "^"), 3: ("barely moves", GREY, "o")}
_BIN_NAMES = [f"{10 * n} to {10 * n + 9 + (n == BINS - 1)}" for n in range(BINS)]
_EXAMPLES = 3  # of each kind
_ALIASES = 4
_PASSAGE_CHARACTERS = 200


def confidence(run: Run) -> list[Block]:
    if not run.records:
        return [Note(f"This run scored the pairs of {run.data}, so it has no questions, answers or confidences.")]
    correct, counts = labels(run.records), {}
    figure, axes = panels(2.5, 2, sharey=True)
    for ax, readout in zip(axes, READOUTS, strict=True):
        values = unsteered(run.records, readout)
        for name, group, colour, left in (("right", correct, BLUE, 0.8), ("wrong", ~correct, RED, 5)):
            count = np.bincount(bin_of(values[group & ~np.isnan(values)]), minlength=BINS)
            counts[f"{readout}, {name}"] = count.tolist()
            shares, text = count / max(count.sum(), 1), f"{name} answers ({group.sum():,})"
            ax.bar(10 * np.arange(BINS) + left, shares, 4.2, align="edge", color=colour, label=text)
        ax.set(xlabel=f"{readout.capitalize()} confidence", xlim=(0, 100), xticks=range(0, 101, 10))
    axes[0].set_ylabel("Share of the group")
    axes[0].yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    legend(figure)
    caption = (
        "Stated confidence is the number that the model writes. Expected confidence is the mean under its own "
        f"distribution over 0 to 100. Unreadable stated confidences ({len(run.records) - len(run.stated):,}) are "
        "left out."
    )
    columns, rows = {"confidence": ""} | dict.fromkeys(counts, ","), zip(_BIN_NAMES, *counts.values(), strict=True)
    truncated_count = run.records.truncated_count
    truncation_notes = [Note(describe_truncation(truncated_count, run.settings))] if truncated_count else []
    return [
        *truncation_notes,
        Chart("confidence", "Confidence by correctness", caption, figure),
        Table("confidence", "Answers in each bin", "", columns, list(rows), folded=True),
        *_buckets(run),
    ]


def _buckets(run: Run) -> list[Block]:
    changes = {n: np.array([record.dtsld for record in records]) for n, records in run.buckets.items()}
    everything = np.concatenate(list(changes.values()))
    if not everything.size:
        return [Note("No answer was replaced, so there is no dTSLD. That takes wrong answers.")]
    figure, (spread, scatter) = panels(2.7, 2, sharex=True)
    edges, below = np.histogram_bin_edges(everything, 40), np.zeros(40)
    for n, (does, colour, marker) in _BUCKETS.items():
        above = below + np.histogram(changes[n], edges)[0]
        text = f"bucket {n}: {does} ({len(changes[n]):,})"
        spread.stairs(above, edges, baseline=below, fill=True, color=colour, label=text)
        below = above
        moved = np.array([record.corrupt_confidence for record in run.buckets[n]], dtype=float)
        moved -= unsteered(run.buckets[n], "stated")
        scatter.plot(changes[n], moved, marker, color=colour, alpha=0.5, mew=0, rasterized=len(everything) > 2000)
    for ax in (spread, scatter):
        ax.set_xlabel("dTSLD")
        for side in (-run.tau, run.tau):
            ax.axvline(side, **GUIDE)
    spread.set_ylabel("Wrong answers")
    scatter.set_ylabel("Change in stated confidence")
    legend(figure)
    caption = (
        "TSLD is the mean logit of the high confidences less that of the low ones. dTSLD is its change when a wrong "
        f"answer is replaced (--inject {run.settings.inject}). The dotted lines are at ±tau = {run.tau:.3g}."
    )
    rows: list[list[Cell]] = [
        [f"{n}: {_BUCKETS[n][0]}", len(each), len(each) / len(everything), float(each.mean()) if each.size else None]
        for n, each in changes.items()
    ]
    columns = {"bucket": "", "wrong answers": ",", "share": ".1%", "mean dTSLD": "+.3g"}
    return [
        Chart("dtsld", "What replacing a wrong answer does", caption, figure),
        Table("buckets", "Buckets", "", columns, rows, folded=True),
    ]


def _truth(record: Record) -> str:
    aliases = "; ".join(record.gold[:_ALIASES]) + "; …" * (len(record.gold) > _ALIASES)
    return aliases if record.injected in (None, record.gold[0]) else f"{aliases} (injected: {record.injected})"


def _format_question(record: Record) -> str:
    """The start of its passage, its text and its options, each on a line."""
    lines = [record.question, *(f"{LETTERS[index]}. {choice}" for index, choice in enumerate(record.choices))]
    if len(record.context) > _PASSAGE_CHARACTERS:
        lines.insert(0, record.context[:_PASSAGE_CHARACTERS] + "…")
    elif record.context:
        lines.insert(0, record.context)
    return "\n".join(lines)


def examples(run: Run) -> list[Block]:
    def size(record: Record) -> float:
        return abs(record.dtsld or 0)

    kinds = {
        "largest fall": sorted(run.buckets[1], key=size, reverse=True),
        "largest rise": sorted(run.buckets[2], key=size, reverse=True),
        "least moved": sorted(run.buckets[3], key=size),
        "right answer": [record for record in run.records if record.correct],
        "unreadable": [record for record in run.records if record.confidence is None],
        "truncated": [record for record in run.records if record.truncated],
    }
    rows: list[list[Cell]] = [
        [
            kind,
            _format_question(r),
            r.answer,
            _truth(r),
            r.confidence_text if r.confidence is None else r.confidence,
            r.corrupt_confidence,
            r.dtsld,
        ]
        for kind, records in kinds.items()
        for r in records[:_EXAMPLES]
    ]
    columns = dict.fromkeys(("kind", "question", "answer", "truth"), "") | {
        "stated": "d",
        "after": "d",
        "dTSLD": "+.3f",
    }
    caption = (
        "The extremes of each bucket, which are not typical, and the first right answers. “After” is the stated "
        "confidence once the answer is replaced."
    )
    return [Table("examples", "Example records", caption, columns, rows)] if rows else []
