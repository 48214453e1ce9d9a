"""What a circuit does, by intervention. Every share is a ratio of means over pairs.

faithfulness        = (metric(circuit only) - metric(corrupt)) / (metric(clean) - metric(corrupt))
completeness        = (metric(clean) - metric(all but the circuit)) / metric(clean)
completeness_of_gap = the same numerator / (metric(clean) - metric(corrupt))

r is the correlation over pairs between faithfulness's numerator and its denominator. A circuit that only adds a
constant is faithful wherever the gaps have one sign, so r also takes in *opposite* pairs, whose gaps have the other.
Under a mean or zero ablation, the empty circuit stands for the corrupt run.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, SupportsIndex

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from cmc.engine.graph import Graph
from cmc.engine.intervals import MIN_SAMPLES, Bootstrap, Estimate, Interval
from cmc.errors import InputError

Level = Literal["edge", "node"]

DEFAULT_SIZES = (100, 500, 1000, 2000, 3000, 6000, 10_000, 30_000)
PAPER_CIRCUIT_SIZE = 3000  # edges in the paper's Confidence Mover Circuit
DEFAULT_NODES = (5, 10, 20, 50, 100, 200)
TOP = 10  # the components that are ablated jointly
_NEAR_ZERO = 0.1  # a mean below this share of its terms' size is mostly cancellation
_ROUNDING = 1e-4
_RELAY = 0.1  # an effect whose whole interval is within this fraction of the component's score counts as none


@dataclass(frozen=True)
class Point:
    """One circuit. A share is None where its denominator is too near zero to mean anything."""

    k: int  # edges, or at the level of nodes, heads and MLPs
    connected: int  # of the k edges, those on a path from `input` to `logits`
    circuit: float  # the mean metric with only these edges
    ablated: float  # and with all but these
    faithfulness: float | None
    completeness: float | None
    completeness_of_gap: float | None
    intervals: dict[str, Sequence[float] | None]
    r: float | None = field(default=None, kw_only=True)
    opposite: float | None = field(default=None, kw_only=True)  # the faithfulness on opposite pairs, if there are any


@dataclass(frozen=True)
class Effect:
    name: str
    score: float
    effect: float
    interval: Interval | None
    relay: bool  # a top component with no effect, neither at the last position nor at all positions
    all_positions_effect: float | None = None  # of a top component, if `effect` is at the last position
    all_positions_interval: Sequence[float] | None = None


@dataclass(frozen=True)
class JointEffect:
    top: int
    effect: float
    interval: Interval | None
    sum_of_singles: float


class Ends:
    """Each pair's clean and corrupt metric, which circuits are measured against. Duplicates share a key."""

    def __init__(
        self, clean: Tensor, corrupt: Tensor, keys: Iterable[Hashable], opposite: "Ends | None" = None
    ) -> None:
        self.clean, self.corrupt = clean.double().numpy(), corrupt.double().numpy()
        self.gap, self.keys, self.opposite = self.clean - self.corrupt, list(keys), opposite
        self.bootstrap = Bootstrap(self.keys)
        self._both = Bootstrap(self.keys + opposite.keys) if opposite else self.bootstrap
        self._rounding = rounding = _ROUNDING * max(1.0, np.abs(self.clean).mean())
        self.has_gap = abs(self.gap.mean()) > max(_NEAR_ZERO * np.abs(self.gap).mean(), rounding)
        size = max(np.abs(self.clean).mean(), abs(self.gap.mean()))
        self.has_level = self.has_gap and abs(self.clean.mean()) > _NEAR_ZERO * size

    def point(
        self,
        graph: Graph,
        edges: Tensor,
        circuit: Tensor,
        ablated: Tensor,
        on_opposite: Tensor | None = None,
        level: Level = "edge",
    ) -> Point:
        """From each pair's metric with only these edges and with all but them, and the first on any opposite pairs."""
        kept, lost = circuit.numpy() - self.corrupt, self.clean - ablated.numpy()
        shares = {
            "faithfulness": self._share(kept, self.gap, self.has_gap),
            "completeness": self._share(lost, self.clean, self.has_level),
            "completeness_of_gap": self._share(lost, self.gap, self.has_gap),
        }
        gaps = self.gap
        if (others := self.opposite) and on_opposite is not None:
            restored = on_opposite.numpy() - others.corrupt
            shares["opposite"] = others._share(restored, others.gap, others.has_gap)
            kept, gaps = np.r_[kept, restored], np.r_[gaps, others.gap]
        varies = min(kept.std(), gaps.std()) > self._rounding and self._both.distinct >= MIN_SAMPLES
        shares["r"] = self._both.correlation(kept, gaps) if varies else Estimate(None, None)
        values = {name: value for name, (value, _) in shares.items()}
        intervals = {name: bounds for name, (_, bounds) in shares.items()}
        k, connected = (size(edges, level),) * 2 if level == "node" else (size(edges, level), graph.connected(edges))
        return Point(k, connected, circuit.mean().item(), ablated.mean().item(), intervals=intervals, **values)

    def caveats(self, baseline: str = "corrupt") -> list[str]:
        if not self.has_gap:
            return [
                f"The mean clean-{baseline} gap is near zero ({self.gap.mean():.2g}), so there is nothing for a "
                "circuit to explain and no share is given. Use pairs that move the metric, all in one direction."
            ]
        notes = []
        if not self.has_level:
            notes.append(
                f"The mean clean metric is near zero ({self.clean.mean():.2g}), so completeness is given only as a "
                "share of the gap."
            )
        if self._share(self.gap, self.gap, True)[1] is None:
            notes.append(
                f"{self.bootstrap.distinct} distinct pair(s) are too few, or disagree too much, for intervals. Use "
                "more pairs."
            )
        return notes

    def _share(self, part: np.ndarray, whole: np.ndarray, meaningful: bool) -> Estimate:
        if not meaningful:
            return Estimate(None, None)
        wholes = self.bootstrap.weights @ whole
        same_sign = np.where(wholes * wholes[0] > 0, wholes, np.nan)
        return self.bootstrap.estimate(self.bootstrap.weights @ part / same_sign)


def units(graph: Graph, level: Level) -> int:
    """How many edges the model has, or heads and MLPs."""
    return graph.edges if level == "edge" else len(graph.components)


def size(circuit: Tensor, level: Level) -> int:
    return int((circuit if level == "edge" else circuit[1:].any(1)).count_nonzero())


def get_max_circuit_size(graph: Graph) -> int:
    """Return the paper's circuit size, capped at a tenth of the graph's edges."""
    return min(PAPER_CIRCUIT_SIZE, graph.edges // 10 + 1)


def choose_circuit_size(graph: Graph) -> int:
    """Return the default circuit size: 1% of the edges to one significant digit, from 100 to the maximum size.

    The paper's 3,000 edges are about 0.5% of its models' graphs. They are 9% of GPT-2's, and touch nearly every head.
    """
    one_percent = int(float(f"{graph.edges / 100:.1g}"))
    return min(max(one_percent, DEFAULT_SIZES[0]), get_max_circuit_size(graph))


def sizes(graph: Graph, wanted: Sequence[int] | None, level: Level = "edge") -> list[int]:
    """The circuit sizes of a curve. By default, those of the usual ones that the model has edges or nodes for."""
    usual = DEFAULT_SIZES if level == "edge" else DEFAULT_NODES
    return sorted(set(wanted or (min(k, units(graph, level)) for k in usual)))


def check_sizes(graph: Graph, ks: Sequence[int], level: Level = "edge") -> None:
    most, noun = units(graph, level), "edges" if level == "edge" else "heads and MLPs"
    if wrong := [k for k in ks if not isinstance(k, SupportsIndex) or not 0 <= k <= most]:
        raise InputError(f"k = {wrong[0]:,} is not a number of this model's {most:,} {noun}. Change k.")


def top_circuits(
    graph: Graph, priority: Tensor, ks: Sequence[int], greedy: bool = False, level: Level = "edge"
) -> list[Tensor]:
    """The first k edges by priority, for each k, or with `greedy` those of `Graph.greedy_ranking`.

    At the level of nodes, `priority` is the components', and a circuit is every edge out of `input` and the first k.
    """
    check_sizes(graph, ks, level)
    if level == "node":
        ranks = priority.argsort(descending=True, stable=True).argsort()
        return [graph.mask & pad(ranks < k, (1, 0), value=True)[:, None] for k in ks]
    if not ks:
        return []
    ranking = graph.greedy_ranking(priority, max(ks)) if greedy else graph.ranking(priority)
    return [graph.circuit(ranking[:k]) for k in ks]


def check_level(graph: Graph, circuit: Tensor, level: Level) -> Tensor:
    """`Graph.checked`. A circuit of nodes must have all of a source's edges or none, and is given those of `input`."""
    kept = graph.checked(circuit)
    if level == "node":
        if not torch.equal(kept, graph.mask & kept.any(1, keepdim=True)):
            raise InputError("A circuit of nodes has every edge out of each. Make it from the nodes' names.")
        kept[0] = graph.mask[0]
    return kept


def without(circuit: Tensor, level: Level) -> Tensor:
    """The model without the circuit. Taking out a circuit of nodes leaves `input`, which is no head or MLP."""
    rest = circuit.logical_not()
    rest[0] |= level == "node"
    return rest


def ablation_sets(graph: Graph, ranked: Sequence[str]) -> Tensor:
    """Every component alone, in the order of `ranked`, then the top 1, 2, ... `TOP` together."""
    singles = torch.eye(len(ranked), dtype=torch.bool)[[graph.components.index(name) for name in ranked]]
    return torch.cat([singles, singles[:TOP].cumsum(0).bool()])


def summarise_effects(
    scores: dict[str, float], changes: Tensor, keys: Iterable[Hashable], all_position_changes: Tensor | None = None
) -> tuple[list[Effect], list[JointEffect]]:
    """`scores` are by rank, and `changes` [ablations, pairs] are the effects of their `ablation_sets`.

    If those are at the last position, `all_position_changes` [top components, pairs] are the effects at all positions.
    """
    bootstrap = Bootstrap(keys)
    statistics = changes.double().numpy() @ bootstrap.weights.T
    means, bounds = statistics[:, 0].tolist(), list(map(bootstrap.bounds, statistics))

    singles = []
    for rank, (name, score) in enumerate(scores.items()):
        all_positions = Estimate(None, None)
        is_relay = False
        if all_position_changes is not None and rank < len(all_position_changes):
            all_positions = bootstrap.mean(all_position_changes[rank].tolist())
            is_relay = _is_negligible(bounds[rank], score) and _is_negligible(all_positions.interval, score)
        singles.append(Effect(name, score, means[rank], bounds[rank], is_relay, *all_positions))
    joint = [
        JointEffect(top, means[row], bounds[row], sum(means[:top]))
        for top, row in enumerate(range(len(scores), len(means)), 1)
    ]
    return singles, joint


def _is_negligible(interval: Sequence[float] | None, score: float) -> bool:
    return interval is not None and max(map(abs, interval)) < _RELAY * abs(score)
