"""Which heads and MLPs score."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator

from cmc.engine.intervals import Estimate
from cmc.engine.validation import TOP, Effect
from cmc.report.blocks import Block, Cell, Chart, Note, Table
from cmc.report.positions import positions
from cmc.report.style import BLUE, DIVERGING, GREY, GUIDE, ORANGE, RED, legend, panels
from cmc.results.attribution import AttributionResult
from cmc.results.run import Run
from cmc.results.validation import Check

_SHOWN = 15  # components


def components(run: Run) -> list[Block]:
    if not run.attribution:
        return [Note("No edges have been scored. To find the circuit:", run.command("attribute --from {} --out {}"))]
    return [
        _heatmap(run, run.attribution),
        _top(run, run.attribution),
        _table(run, run.attribution),
        *positions(run, run.attribution),
    ]


def _heatmap(run: Run, scores: AttributionResult) -> Chart:
    graph = scores.graph
    by_layer = np.array([scores.components[name] for name in graph.components]).reshape(graph.layers, -1)
    heads, mlps = by_layer[:, :-1].T, by_layer[:, -1]
    figure, (above, below) = panels(3.9, rows=2, sharex=True, height_ratios=[1, 2.6])
    above.bar(range(graph.layers), mlps, color=[RED if score > 0 else BLUE for score in mlps])
    above.axhline(0, **GUIDE)
    above.set_ylabel("MLP's score")
    limit = np.abs(heads).max() or 1
    mesh = below.pcolormesh(range(graph.layers), range(graph.heads), heads, cmap=DIVERGING, vmin=-limit, vmax=limit)
    for layer, head in map(graph.locate, list(scores.components)[:TOP]):
        if head is not None:
            below.add_patch(Rectangle((layer - 0.5, head - 0.5), 1, 1, fill=False, linewidth=1))
    below.set(xlabel="Layer", ylabel="Head")
    for axis in (below.xaxis, below.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True))
    figure.colorbar(mesh, ax=below, label="Head's score", pad=0.02)
    caption = (
        f"A score is the sum over a component's {scores.summary.ranked_by} edges. Red raises {run.metric} on the "
        f"clean prompt, and blue lowers it. Outlined heads are among the top {TOP} components."
    )
    return Chart("heatmap", "Scores by layer and head", caption, figure)


def _effects(check: Check | None) -> dict[str, Effect]:
    return {each.name: each for each in check.components} if check else {}


def _whiskers(ax: Axes, at: np.ndarray, intervals: Sequence[Sequence[float] | None]) -> None:
    ax.vlines(at, *np.array([each or (np.nan, np.nan) for each in intervals]).T, color="black", linewidth=0.8)


def _top(run: Run, scores: AttributionResult) -> Chart:
    names, effects = list(scores.components)[:_SHOWN], _effects(run.validation)
    figure, (ax,) = panels(2.6)
    at, shift = np.arange(len(names)), 0.2 * bool(effects)
    ax.bar(at - shift, [scores.components[name] for name in names], 0.4, color=GREY, label="score (estimated)")
    _whiskers(ax, at - shift, [scores.component(name).interval for name in names])
    caption = "Ranked by the magnitude of the score. Lines are 95% intervals."
    if run.validation:
        drops = [-effects[name].effect for name in names]
        ax.bar(at + shift, drops, 0.4, color=ORANGE, label="minus the effect (exact)")
        _whiskers(ax, at + shift, [[-end for end in effects[name].interval or ()] for name in names])
        legend(figure)
        caption += f" Both are on the discovery pairs. The effect is of an ablation at {run.validation.ablated_at}."
        if run.validation.ablation != "corrupt":
            caption += f" It sets the output to {run.validation.stand_in}, so it is not what the score estimates."
        elif run.validation.positions == "last":
            caption += (
                " The score counts every position, so a component that acts on earlier tokens has a smaller effect."
            )
    ax.axhline(0, **GUIDE)
    ax.set_xticks(at, names, rotation=45, ha="right", rotation_mode="anchor")
    ax.set(xlabel="Component", ylabel=f"Contribution to\n{run.metric}")
    return Chart("components", "Top components", caption, figure)


def _table(run: Run, scores: AttributionResult) -> Table:
    effects = {name: _effects(check) for name, check in run.validation.checks.items()} if run.validation else {}
    stays = scores.summary.stability.shares if scores.summary.stability else {}
    columns = {"rank": "d", "component": "", "score": "+.4f", f"stays in top {TOP}": ".0%"}
    columns |= {"acts on": "", "at last token": ".0%"}
    columns |= {f"effect, {name}": "+.4f" for name in effects}
    quoted_name, quoted_check = run.validation.quoted if run.validation else ("", None)
    has_all_positions = quoted_check is not None and quoted_check.has_all_positions_effects
    if has_all_positions:
        columns[f"effect at all positions, {quoted_name}"] = "+.4f"
    rows: list[list[Cell]] = []
    for rank, name in enumerate(scores.components, 1):
        site = scores.locate_component(name)
        row: list[Cell] = [rank, name, scores.component(name), stays.get(name)]
        row += [site.get_label(run.settings) if site else None, scores.at_last_token(name)]
        row += [Estimate(by_name[name].effect, by_name[name].interval) for by_name in effects.values()]
        if has_all_positions:
            effect = effects[quoted_name][name]
            row.append(Estimate(effect.all_positions_effect, effect.all_positions_interval))
        rows.append(row)
    caption = (
        "m3 is layer 3's MLP, and a3.h5 is its head 5. “Stays” is the share of the resamples of the pairs. “Acts on” "
        "names the tokens that hold the largest part of the score. “At last "
        "token” is a share of the outgoing score, which is outside 0% to 100% where the last token and the earlier "
        "ones have opposite signs."
    )
    if run.validation:
        caption += (
            f" An effect is the change in {run.metric} when the component's output at {run.validation.ablated_at} "
            f"is replaced by {run.validation.stand_in}."
        )
    return Table("components", "Scores and effects" if effects else "Scores", caption, columns, rows, _SHOWN)
