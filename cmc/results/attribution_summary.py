"""What a reader needs to know about a run's scores: `attribution.json`. A key that has a default is newer than 0.1."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from cmc.engine.attribution import Attribution
from cmc.engine.graph import Graph
from cmc.engine.intervals import MIN_SAMPLES, Bootstrap, Interval
from cmc.engine.methods import Rule, Steps, bias
from cmc.engine.pairs import Pair
from cmc.engine.validation import TOP, choose_circuit_size, get_max_circuit_size
from cmc.results.folder import ATTRIBUTION, RunFolder
from cmc.results.pairs import Selection
from cmc.results.serial import OMIT_NONE, Json, parse
from cmc.study.settings import Settings, scoring_method

_TOP_EDGES = 20


@dataclass(frozen=True, kw_only=True)
class ComponentScore:
    name: str
    score: float  # `outgoing` or `incident`, whichever the run ranks by
    interval: Interval | None = None
    outgoing: float
    incident: float


@dataclass(frozen=True)
class EdgeScore:
    name: str
    score: float
    interval: Interval | None = None


@dataclass(frozen=True)
class Stability:
    """Of the top components, when the pairs are resampled."""

    kept: float  # how many of them stay among the top, on average
    least: int  # and in 95% of the resamples
    shares: dict[str, float]  # for each, by rank, the share of the resamples in which it stays


@dataclass(frozen=True, kw_only=True)
class Convergence:
    from_input: float  # the mean sum of the edges that leave `input`, which should be the mean gap
    gaps: list[float]  # for each pair, as are the next two
    shortfalls: list[float]
    steps: list[int] = field(default_factory=list)
    bias: float | None  # the share of the gap that the mean scores miss, if it is too much


@dataclass(frozen=True, kw_only=True)
class MaskSummary:
    edges: int
    connected: int | None = None  # of them, those on a path from `input` to `logits`
    sizes: tuple[int, int] | None = None  # the range that it was trained on. Before 0.5, a mask had only its own.
    candidates: int | None = None  # the edges that it ranks
    losses: list[float] = field(default_factory=list)  # each training step's


@dataclass(frozen=True)
class Position:
    """A place in the pairs, which are aligned at their ends."""

    offset: int  # -1 is the last token
    pairs: int  # that differ here or earlier
    token: str  # the commonest on their clean side
    share: float  # of them that have this token
    differs: float  # and whose two sides differ here


@dataclass(frozen=True, kw_only=True)
class AttributionSummary:
    pairs: int
    distinct: int
    metric: str
    clean: float  # the mean metric
    corrupt: float
    method: str
    steps: Steps
    rule: Rule
    seconds: float  # of scoring and training, summed over the processes
    layers: int
    heads: int
    edges: int
    circuit_size: int | None = None  # edges in the circuit that the run reports, unless it learned a mask
    ranked_by: str
    components: list[ComponentScore]  # by rank
    stability: Stability | None = None
    top_edges: list[EdgeScore]
    convergence: Convergence | None  # None for a method whose scores need not sum to the gap
    mask: MaskSummary | None = None
    cut_answers: int | None = field(default=None, metadata=OMIT_NONE)  # that go on after the token that is scored
    tau: float | None = None
    equal_length_pair_count: int | None = None  # of `pairs`, if they were matched for length
    width: int | None = None  # of the residual stream
    positions: list[Position] = field(default_factory=list)  # the columns of `Attribution.positions`

    @staticmethod
    def of(found: Attribution, priority: Tensor, settings: Settings, seconds: float) -> "AttributionSummary":
        """The part that follows from the scores. `priority` picks the top edges by its magnitude."""
        graph, by_incident = found.graph, settings.protocol == "paper"
        outgoing, incident = graph.outgoing(found.scores), graph.incident(found.scores)
        ranked, intervals, margins = incident if by_incident else outgoing, found.intervals(by_incident), found.margins

        def component(row: int) -> ComponentScore:
            name, own, both = graph.components[row], outgoing[row].item(), incident[row].item()
            score = ranked[row].item()
            return ComponentScore(name=name, score=score, interval=intervals[name], outgoing=own, incident=both)

        def edge(index: int) -> EdgeScore:
            value = found.scores.flatten()[index].item()
            reach = None if margins is None else margins.flatten()[index].item()
            return EdgeScore(graph.edge_name(index), value, None if reach is None else (value - reach, value + reach))

        return AttributionSummary(
            pairs=len(found.clean),
            distinct=len(found.keys.unique()),
            metric=settings.metric_name,
            clean=found.clean.mean().item(),
            corrupt=found.corrupt.mean().item(),
            method=settings.method,
            steps=settings.steps,
            rule=settings.rule,
            seconds=seconds,
            layers=graph.layers,
            heads=graph.heads,
            edges=graph.edges,
            circuit_size=get_max_circuit_size(graph) if settings.protocol == "paper" else choose_circuit_size(graph),
            ranked_by="incident" if by_incident else "outgoing",
            components=list(map(component, ranked.abs().argsort(descending=True, stable=True).tolist())),
            stability=stability(graph, found.incident if by_incident else found.outgoing, found.keys),
            top_edges=list(map(edge, graph.ranking(priority.abs())[:_TOP_EDGES].tolist())),
            convergence=_convergence(found) if scoring_method(settings.method).sums_to_gap else None,
        )

    @staticmethod
    def load(folder: RunFolder) -> "AttributionSummary":
        raw: Json = {"metric": folder.settings().metric_name} | folder.read_json(ATTRIBUTION)
        with folder.reading(ATTRIBUTION):
            if "distinct" not in raw:  # release 0.2 left out these two, which can be worked out
                keys = [example.pair.key for example in Selection.load(folder).discovery]
                raw["distinct"] = len(set(keys))
                if check := raw["convergence"]:
                    check["bias"] = bias(check["shortfalls"], check["gaps"], keys)
            return parse(AttributionSummary, raw)


def _convergence(found: Attribution) -> Convergence:
    gaps, shortfalls = (found.clean - found.corrupt).tolist(), found.shortfall.tolist()
    from_input, missed = found.from_input.mean().item(), bias(shortfalls, gaps, found.keys.tolist())
    return Convergence(from_input=from_input, gaps=gaps, shortfalls=shortfalls, steps=found.steps.tolist(), bias=missed)


def stability(graph: Graph, by_pair: Tensor, keys: Tensor) -> Stability | None:
    """From each pair's component scores, [pairs, components]. None with too few pairs."""
    bootstrap = Bootstrap(keys.tolist())
    if bootstrap.distinct < MIN_SAMPLES:
        return None
    tops = np.argsort(-np.abs(bootstrap.weights @ by_pair.double().numpy()), kind="stable")[:, :TOP]
    stays = (tops[1:, :, None] == tops[0]).any(1)
    shares = {graph.components[row]: share for row, share in zip(tops[0], stays.mean(0).tolist(), strict=True)}
    return Stability(float(stays.sum(1).mean()), int(np.quantile(stays.sum(1), 0.05, method="lower")), shares)


def positions(pairs: Sequence[Pair], decode: Callable[[list[int]], str]) -> list[Position]:
    """What stands at each of the columns of `Attribution.positions`."""
    laid, places = [list(zip(*pair.slots(pair.span), strict=True)) for pair in pairs], []
    for offset in range(-max(map(len, laid)), 0):
        slots = [each[offset] for each in laid if len(each) >= -offset]
        ((token, count),) = Counter(clean.token for _, clean in slots).most_common(1)
        differing = sum((corrupt.token, corrupt.kind) != (clean.token, clean.kind) for corrupt, clean in slots)
        places.append(Position(offset, len(slots), decode([token]), count / len(slots), differing / len(slots)))
    return places
