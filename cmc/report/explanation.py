"""What the top components read and write."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from cmc.engine.intervals import Estimate
from cmc.engine.validation import TOP
from cmc.report.blocks import Block, Cell, Chart, Note, Table
from cmc.report.findings_explanation import describe, parting
from cmc.report.style import GUIDE, SERIES, legend, panels
from cmc.results.explanation import Component, Explanation
from cmc.results.run import Run

_ROLES = 10  # as many as can be labelled
_SUM_TOLERANCE = 1e-9  # for rounding in a running sum of fractions


def explanation(run: Run) -> list[Block]:
    if not (result := run.explanation):
        return [Note("The top components are not explained yet:", run.command("explain {}"))] if run.attribution else []
    heads, mlps = ([each for each in result.components if getattr(each, key)] for key in ("attends", "top_neurons"))
    rows: list[list[Cell]] = [
        [each.name, "\n".join(f"{heading}: {text}" for heading, text in describe(each, result).items())]
        for each in result.components
    ]
    caption = f"On the {result.pairs:,} discovery pairs. Outputs are clean less corrupt, at the last token."
    return [
        _layers(run, result),
        *([_attention(heads)] if heads else []),
        *([_neurons(mlps[: len(SERIES)])] if mlps else []),
        Table(
            "explanations", "What each reads and writes", caption, {"component": "", "explanation": ""}, rows, TOP, True
        ),
    ]


def _band(ax: Axes, estimates: list[Estimate], label: str, series: int) -> None:
    ax.plot(np.array([each.value for each in estimates], dtype=float), label=label, **SERIES[series])
    bounds = np.array([each.interval or (np.nan, np.nan) for each in estimates])
    ax.fill_between(range(len(bounds)), *bounds.T, color=SERIES[series]["color"], alpha=0.2, linewidth=0)


def _layers(run: Run, result: Explanation) -> Chart:
    figure, (levels, gaps) = panels(2.5, columns=2)
    _band(levels, [layer.clean for layer in result.layers], "clean", 0)
    _band(levels, [layer.corrupt for layer in result.layers], "corrupt", 1)
    _band(gaps, [layer.gap for layer in result.layers], "clean less corrupt", 2)
    for ax, name in (levels, "Metric"), (gaps, "Gap"):
        ax.axhline(0, **GUIDE)
        ax.set(xlabel="Layers run", ylabel=name)
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    legend(figure)
    caption = (
        f"{parting(result, run.metric)} This is the logit lens, so a difference that later layers have yet to turn "
        "into logits does not show. Layers count from 0, so layer n's output is at n + 1 on the axis. Bands are 95% "
        "intervals."
    )
    return Chart("layers", "Where the two runs part", caption, figure)


def _attention(heads: list[Component]) -> Chart:
    """Every head has the same roles, in its own order."""
    attends = [{each.to: (each.clean.value, each.corrupt.value) for each in head.attends or ()} for head in heads[:15]]
    values = np.array([[own[role] for role in attends[0]] for own in attends], dtype=float)
    chosen = np.argsort(-values.max((0, 2)), kind="stable")[:_ROLES]
    roles = [list(attends[0])[n] for n in chosen]
    figure, axes = panels(1.7 + 0.17 * len(attends), columns=2, sharey=True)
    for side, (ax, title) in enumerate(zip(axes, ("Clean", "Corrupt"), strict=True)):
        mesh = ax.pcolormesh(
            range(len(roles)), range(len(attends)), values[:, chosen, side], cmap="Greens", vmin=0, vmax=1
        )
        ax.set_xticks(range(len(roles)), roles, rotation=45, ha="right", rotation_mode="anchor")
        ax.set(title=title, ylim=(len(attends) - 0.5, -0.5))
    axes[0].set_yticks(range(len(attends)), [f"{head.name}, from {head.query}" for head in heads[: len(attends)]])
    figure.colorbar(mesh, ax=axes, label="Attention", format=PercentFormatter(1), pad=0.02)
    caption = "The mean attention from the kind of token at which each head most often scores most."
    return Chart("attention", "Where the top heads attend", caption, figure)


def _neurons(mlps: list[Component]) -> Chart:
    """Plot the two running sums that `TopNeurons` counts on, and mark its counts."""
    figure, (score_axes, magnitude_axes) = panels(2.7, columns=2, sharey=True)
    for mlp, series in zip(mlps, SERIES, strict=False):
        assert mlp.neurons and mlp.top_neurons
        scores = np.array([neuron.score for neuron in mlp.neurons])
        label = f"{mlp.name}: {mlp.top_neurons.count:,} and {mlp.top_neurons.by_magnitude:,}"
        _plot_running_sum(score_axes, scores, mlp.top_neurons.count, label, series)
        _plot_running_sum(magnitude_axes, np.abs(scores), mlp.top_neurons.by_magnitude, label, series)
    for ax, title in (score_axes, "Of the MLP's score"), (magnitude_axes, "Of the summed magnitudes"):
        ax.axhline(0.5, **GUIDE)
        ax.set(title=title, xscale="log", xlabel="Neurons, largest contribution first", ylim=(0, 1.04))
        ax.xaxis.set_major_formatter("{x:,.0f}")
        ax.xaxis.set_minor_formatter("")
    score_axes.set(ylabel="Running sum")
    score_axes.yaxis.set_major_formatter(PercentFormatter(1))
    legend(figure)
    caption = (
        "Markers and the legend give the fewest neurons that reach 50% in each panel. On the left, a curve ends at "
        "100%, because the remaining neurons cancel each other."
    )
    return Chart("neurons", "How few neurons carry each top MLP", caption, figure)


def _plot_running_sum(ax: Axes, values: np.ndarray, marked_count: int, label: str, series: dict[str, Any]) -> None:
    """Plot the running sum of `values` as a fraction of their total, largest fraction first, until it reaches 1."""
    fractions = np.sort(values / values.sum())[::-1]
    running_sums = np.cumsum(fractions)
    point_count = min(int(np.count_nonzero(running_sums < 1 - _SUM_TOLERANCE)) + 1, len(values))
    counts = np.arange(1, point_count + 1)
    ax.plot(counts, np.minimum(running_sums[:point_count], 1), label=label, markevery=[marked_count - 1], **series)
