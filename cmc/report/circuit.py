"""The circuit's core as an arc diagram: nodes in the order in which they run, so that no edge crosses a node."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from cmc.engine.intervals import Estimate
from cmc.report.blocks import Block, Cell, Chart, Note, Table
from cmc.report.style import BLUE, RED, legend, panels
from cmc.results.attribution import AttributionResult
from cmc.results.run import Run

_COMPONENTS, _ARCS = 14, 34  # as many as the eye can follow
_BOX = 0.11  # half a node's width, where the figure's is 2


class Edge(NamedTuple):
    source: str
    target: str
    port: str  # q, k or v if the target is a head
    score: float


def circuit(run: Run) -> list[Block]:
    if not run.attribution:
        return []
    scores, graph, reach = run.attribution, run.attribution.graph, run.attribution.estimate_margins
    priority = scores.scores.abs()
    ranked = (
        graph.ranking(priority)[: scores.size] if run.choice == "top" else graph.greedy_ranking(priority, scores.size)
    )
    named = list(zip(map(graph.edge_name, ranked.tolist()), scores.estimates.flatten()[ranked].tolist(), strict=True))
    margins = [None] * len(named) if reach is None else reach.flatten()[ranked].tolist()
    rows: list[list[Cell]] = [
        [rank, name, Estimate(score, None if margin is None else (score - margin, score + margin))]
        for rank, ((name, score), margin) in enumerate(zip(named, margins, strict=True), 1)
    ]
    which = "learned" if scores.summary.mask else run.choice
    columns = {"rank": "d", "edge": "", "score": "+.4f"}
    key = f"{graph.connected(graph.circuit(ranked)):,} of them lie on a path from input to logits."
    if reach is not None:
        key += " An interval does not allow for its edge having been picked as one of the largest."
    table = Table("circuit", f"The circuit's {len(ranked):,} edges", key, columns, rows, 25, folded=True)

    edges = [_parse(name, score) for name, score in named if score]
    nodes = _nodes(scores, edges)
    drawn = core([edge for edge in edges if edge.source in nodes and edge.target in nodes])
    if not drawn:
        return [Note("No edge with a score joins the top components, so there is nothing to draw."), table]
    joined = {(arc.source, arc.target) for arc in drawn}
    inside = [abs(edge.score) for edge in edges if (edge.source, edge.target) in joined]
    caption = (
        f"The strongest links among the top components: {len(inside)} of the {which} {len(ranked):,} edges, with "
        f"{sum(inside) / sum(abs(edge.score) for edge in edges):.0%} of their score magnitude. Signal flows upward. "
        "An arc's width shows its score. An arc into a head sums its q, k and v edges, and names the strongest. "
        "Where the two prompts differ in length, a k edge from input also carries the shift in position."
    )
    return [Chart("circuit", "The core of the circuit", caption, _draw(nodes, drawn, run.metric)), table]


def _parse(name: str, score: float) -> Edge:
    source, destination = name.split("->")
    target, _, port = destination.partition("<")
    return Edge(source, target, port[:1], score)


def _nodes(scores: AttributionResult, edges: list[Edge]) -> list[str]:
    """The top components that the circuit touches, between `input` and `logits`."""
    touched = {node for edge in edges for node in (edge.source, edge.target)}
    top = [name for name in scores.components if name in touched][:_COMPONENTS]
    return ["input", *sorted(top, key=scores.graph.components.index), "logits"]


def core(edges: list[Edge]) -> list[Edge]:
    """One arc for each two nodes: every node's strongest way in and out, then the strongest of the rest."""
    parallel = defaultdict(list)
    for edge in sorted(edges, key=_weakness):
        parallel[edge.source, edge.target].append(edge)
    arcs = sorted((same[0]._replace(score=sum(e.score for e in same)) for same in parallel.values()), key=_weakness)
    ways_in, ways_out = {arc.target: arc for arc in arcs[::-1]}, {arc.source: arc for arc in arcs[::-1]}
    needed = {*ways_in.values(), *ways_out.values()}
    return sorted(sorted(arcs, key=lambda arc: arc not in needed)[:_ARCS], key=_weakness)


def _weakness(edge: Edge) -> float:
    return -abs(edge.score)


def _width(share: float) -> float:
    return 0.5 + 5 * share


def _draw(nodes: list[str], arcs: list[Edge], metric: str) -> Figure:
    figure, (ax,) = panels(0.9 + 0.29 * len(nodes))
    angle, strongest = np.linspace(0, np.pi, 81), abs(arcs[0].score) or 1
    longest = max(nodes.index(arc.target) - nodes.index(arc.source) for arc in arcs)
    for arc in arcs:
        low, high = nodes.index(arc.source) + 0.12, nodes.index(arc.target) - 0.12
        side, colour = (1, RED) if arc.score > 0 else (-1, BLUE)
        x = side * (_BOX + 0.84 * ((high - low) / max(longest, 6)) ** 0.85 * np.sin(angle))
        y = low + (high - low) * (1 - np.cos(angle)) / 2
        width = _width(abs(arc.score) / strongest)
        ax.plot(x, y, color=colour, linewidth=width, alpha=0.75, solid_capstyle="butt")
        if arc.port:
            disc = {"boxstyle": "circle,pad=0.12", "facecolor": "white", "edgecolor": colour, "linewidth": 0.6}
            ax.text(x[40], y[40], arc.port, ha="center", va="center", fontsize=7, bbox=disc)
        else:
            ax.plot(x[40], y[40], "^", color=colour, markersize=3 + 1.5 * width, markeredgewidth=0)
    fills = {"a": "#FBE8B6", "m": "#D5EEE3"}
    colours = [fills.get(node[0], "#E8E8E8") for node in nodes]
    ax.barh(range(len(nodes)), 2 * _BOX, 0.7, -_BOX, color=colours, edgecolor="#444444", linewidth=0.6, zorder=3)
    for row, node in enumerate(nodes):
        ax.text(0, row, node, ha="center", va="center", fontsize=8.5, zorder=4)
    ax.text(-0.55, len(nodes) - 0.3, f"Lowers {metric}", color=BLUE, ha="center", fontsize=9)
    ax.text(0.55, len(nodes) - 0.3, f"Raises {metric}", color=RED, ha="center", fontsize=9)
    for share in (1, 0.3, 0.1):
        ax.plot([], [], color="#444444", linewidth=_width(share), label=f"|score| {share * strongest:.2g}")
    legend(figure)
    ax.set(xlim=(-1, 1), ylim=(-0.5, len(nodes) + 0.2))
    ax.set_axis_off()
    return figure
