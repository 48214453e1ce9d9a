"""The circuits and summaries of the Mechanistic Interpretability Benchmark (MIB, arXiv 2504.13151).

With f the faithfulness of the pruned circuit that has a fraction x of the edges or nodes:

    CPR = area under f(x), ranked by signed score        CMD = area under |1 - f(x)|, ranked by magnitude
"""

import torch
from torch import Tensor

from cmc.engine.graph import Graph
from cmc.engine.validation import Ends, Level, top_circuits

MIB_FRACTIONS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)


def build_mib_circuits(graph: Graph, priority: Tensor, level: Level = "edge") -> list[Tensor]:
    """Return the pruned circuit of the highest priorities at each of `MIB_FRACTIONS`.

    `priority` is [sources, destinations] for edges, or [sources] for nodes, since MIB ranks `input` as a node.
    """
    if level == "edge":
        circuits = top_circuits(graph, priority, [int(fraction * graph.edges) for fraction in MIB_FRACTIONS])
    else:
        ranks = priority.argsort(descending=True, stable=True).argsort()
        circuits = [graph.mask & (ranks < int(fraction * len(ranks)))[:, None] for fraction in MIB_FRACTIONS]
    return [graph.prune_circuit(circuit) for circuit in circuits]


def orient_scores(scores: Tensor, mean_gap: float) -> Tensor:
    """Return scores that are positive where they add to `mean_gap`, whichever answer the metric calls correct."""
    return scores if mean_gap >= 0 else -scores


def compute_mib_summary(ends: Ends, by_signed_score: Tensor, by_magnitude: Tensor) -> dict[str, float | None]:
    """Return CPR and CMD, from the metrics [circuits, pairs] of `build_mib_circuits` under each ranking."""
    if not ends.has_gap:
        return {"cpr": None, "cmd": None}

    def compute_faithfulness(metrics: Tensor) -> Tensor:
        return (metrics.mean(1) - float(ends.corrupt.mean())) / float(ends.gap.mean())

    fractions = torch.tensor(MIB_FRACTIONS)
    cpr = torch.trapezoid(compute_faithfulness(by_signed_score), fractions)
    cmd = torch.trapezoid((1 - compute_faithfulness(by_magnitude)).abs(), fractions)
    return {"cpr": cpr.item(), "cmd": cmd.item()}
