"""Edge attribution patching with integrated gradients (EAP-IG), and its relatives: secant attribution, EAP and GIM.

    score(u -> v) = sum over positions of (out_u(clean) - out_u(corrupt)) . mean over k of d metric / d in_v (x_k)
    x_k = embed(corrupt) + alpha_k (embed(clean) - embed(corrupt))

averaged over pairs. A positive score means that the edge raises the metric on the clean prompt.

1. Lay a batch of pairs on a grid, after their cached prefixes (`pairs`).
2. Run every x_k (`methods`) and both ends in one forward pass, keeping each source's difference (`Trace`).
3. Run one backward pass, and score each layer's incoming edges as it goes by (`score_edges`).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from cmc.arguments import validate_arguments
from cmc.engine.backward import EndRuns, Scored, Trace, score_edges, with_ends
from cmc.engine.circuit import Circuit
from cmc.engine.graph import Graph
from cmc.engine.intervals import Interval, copies_of, margin
from cmc.engine.methods import CONVERGED, METHODS, Method, Rule, Steps, check_method, flat_at_clean, rounds
from cmc.engine.metric import Metric, OfLogits, gradient_of, minus_kl, secant_of
from cmc.engine.pairs import Grid, Pair, grids
from cmc.engine.path import ENDS
from cmc.engine.validation import top_circuits
from cmc.errors import InputError
from cmc.models.decoder import Decoder
from cmc.models.isolation import isolated
from cmc.models.memory import batches, default_budget

Progress = Callable[[int], object]  # told how many more items are done

# The fields of an `Attribution` with a row for each pair.
BY_PAIR = ("clean", "corrupt", "from_input", "steps", "keys", "outgoing", "incident", "peaks")
SAMPLED = 6  # pairs, whose scores are kept token by token
_FLOAT16_SCALE = 64.0  # lifts small gradients out of float16's subnormal range
_ROUNDING = 1e-5  # a shortfall that no number of steps removes
_FLAT = 1e-3  # of the gap: if no node scores more, the gradient was only rounding


@dataclass(frozen=True)
class Attribution:
    """On the CPU. Per-pair values are in the order in which the pairs were given."""

    graph: Graph
    scores: Tensor  # [sources, destinations], the mean over pairs; zero where there is no edge
    positions: Tensor  # [components, span]: their outgoing scores by position, the last token's last
    clean: Tensor  # each pair's metric, [pairs]
    corrupt: Tensor
    from_input: Tensor  # each pair's sum over the edges that leave `input`
    steps: Tensor  # how many each pair took
    keys: Tensor  # duplicates share theirs
    outgoing: Tensor  # each pair's score of each component, [pairs, components]
    incident: Tensor  # the same with its incoming edges too
    peaks: Tensor  # the slot at which it scores most in magnitude, counted back from the last, which is -1
    sampled: Tensor  # `positions` of each of the `samples` alone: [samples, components, span]
    neurons: Tensor  # each MLP's outgoing score, split among its neurons: [layers, neurons]
    moments: Tensor  # of the scores over pairs, for `margins`: [2, sources, destinations]
    learned: int | None = None  # the size of a mask, whose `scores` only rank the edges

    @property
    def shortfall(self) -> Tensor:
        """What each pair's edges from `input` miss of its clean-corrupt gap. It vanishes as steps grow."""
        return self.clean - self.corrupt - self.from_input

    @property
    def samples(self) -> list[int]:
        """The indices of a few distinct pairs. Their keys choose them, so their scores and their order do not."""
        return sample_of(self.keys)

    @property
    def margins(self) -> Tensor | None:
        """Each edge's 95% interval over pairs is its score plus or minus this. None for a mask, or too few pairs."""
        return None if self.learned else margin(self.scores, self.moments, self.keys)

    @isolated
    @validate_arguments
    def intervals(self, incident: bool = False) -> dict[str, Interval | None]:
        """The 95% interval of each component's score, or None with too few pairs."""
        scores = (self.incident if incident else self.outgoing).double()
        mean, weighted = scores.mean(0), copies_of(self.keys)[:, None] * scores
        reach = margin(mean, torch.stack([weighted, weighted * scores]).mean(1), self.keys)
        if reach is None:
            return dict.fromkeys(self.graph.components)
        bounds = zip((mean - reach).tolist(), (mean + reach).tolist(), strict=True)
        return dict(zip(self.graph.components, bounds, strict=True))

    def join(self, later: "Attribution") -> "Attribution":
        """The attribution of these pairs and those together. No pair may have a duplicate in the other part."""
        weight = len(later.clean) / (len(self.clean) + len(later.clean))
        span = max(self.positions.shape[1], later.positions.shape[1])
        positions = _widen(self.positions, span).lerp(_widen(later.positions, span), weight)
        by_pair: dict[str, Any] = {name: torch.cat([getattr(self, name), getattr(later, name)]) for name in BY_PAIR}
        scores, moments = self.scores.lerp(later.scores, weight), self.moments.lerp(later.moments, weight)
        keys = torch.cat([part.keys[part.samples] for part in (self, later)])
        sampled = torch.cat([_widen(part.sampled, span) for part in (self, later)])[sample_of(keys)]
        neurons = self.neurons.lerp(later.neurons, weight)
        return Attribution(self.graph, scores, positions, sampled=sampled, neurons=neurons, moments=moments, **by_pair)

    @validate_arguments
    def circuit(self, edges: int | None = None, greedy: bool = False) -> Circuit:
        """The top edges by magnitude. A mask knows how many.

        With `greedy`, they are chosen back from the logits, as `Graph.greedy_ranking` says.
        """
        if (edges := self.learned if edges is None else edges) is None:
            raise InputError("Give the circuit's number of edges.")
        return Circuit.of(self.graph, top_circuits(self.graph, self.scores.abs(), [edges], greedy)[0])

    @property
    def node_scores(self) -> Tensor:
        """What ranks the heads and MLPs, in the graph's order."""
        return self.positions.sum(1)

    @validate_arguments
    def node_circuit(self, nodes: int) -> Circuit:
        """Every edge out of `input` and the top heads and MLPs."""
        return Circuit.of(self.graph, top_circuits(self.graph, self.node_scores.abs(), [nodes], level="node")[0])

    @validate_arguments
    def top_components(self, count: int = 10) -> dict[str, float]:
        """The heads and MLPs with the largest outgoing scores, by magnitude."""
        scores = zip(self.graph.components, self.positions.sum(1).tolist(), strict=True)
        return dict(sorted(scores, key=lambda each: -abs(each[1]))[:count])


@isolated
def attribute(
    model: Decoder,
    pairs: Sequence[Pair],
    metric: Metric,
    *,
    method: str = "eap-ig",
    steps: Steps = 5,
    rule: Rule = "midpoint",
    memory: int | None = None,
    progress: Progress = lambda done: None,
) -> Attribution:
    """Score every edge. `memory` is the bytes that activations may take, whatever the number of pairs."""
    check_method(method, isinstance(metric, OfLogits) and metric.function is minus_kl)
    graph, budget = Graph.of(model), memory or default_budget(model.device)
    first, *further = rounds(method, steps, rule)
    integrate = partial(_integrate, metric=metric, method=METHODS[method], budget=budget)
    no_edge = ~graph.mask.to(model.device)

    keys = torch.tensor([pair.key for pair in pairs], dtype=torch.int64)
    copies = copies_of(keys).to(model.device)

    total, moments = torch.zeros(graph.shape, device=model.device), torch.zeros(2, *graph.shape, device=model.device)
    by_position = total.new_zeros(len(graph.components), max((pair.span for pair in pairs), default=0))
    by_pair, by_component = total.new_empty(4, len(pairs)), total.new_empty(2, len(pairs), len(graph.components))
    peaks = torch.empty(len(pairs), len(graph.components), dtype=torch.int64, device=model.device)
    samples, by_neuron = sample_of(keys), total.new_zeros(graph.layers, model.config.inner)
    sampled = total.new_zeros(len(samples), *by_position.shape)
    for grid in grids(model, pairs, partial(Trace.keeps(model, len(with_ends(first))).bytes, model), budget):
        (scores, positions, neurons), ends = integrate(grid, first, None)
        clean, corrupt = metric(torch.stack([ends.clean, ends.corrupt]), grid.indices, ends.clean).detach()
        taken, gap = torch.full_like(clean, 1 if METHODS[method].secant else len(first)), clean - corrupt
        for alphas in further:
            missed = (gap - scores[:, 0].sum(-1) / taken).abs()
            if rows := (missed > CONVERGED * gap.abs() + _ROUNDING).nonzero()[:, 0].tolist():
                few = grid.only(rows)
                more, _ = integrate(few, alphas, ends.only(rows, few))
                scores[rows] += more.edges
                positions[rows] += _widen(more.positions, grid.span)
                neurons[rows] += more.neurons
                taken[rows] += len(alphas)
        del ends
        for sums in scores.masked_fill_(no_edge, 0), positions, neurons:
            sums.div_(taken[:, None, None])
        grid.finite(scores.sum((1, 2)) + gap)
        for row, (index, pair) in enumerate(zip(grid.chosen, grid.pairs, strict=True)):
            if tuple(pair.clean) == tuple(pair.corrupt):  # equal rows of one product can round differently
                scores[row], positions[row], neurons[row], corrupt[row] = 0, 0, 0, clean[row]
            if index in samples:
                sampled[samples.index(index), :, -grid.span :] = positions[row]
        total += scores.sum(0)
        by_position[:, -grid.span :] += positions.sum(0)
        by_neuron += neurons.sum(0)
        peaks[grid.indices] = -1 - positions.flip(2).abs().argmax(2)  # a tie goes to the later slot, and not to padding
        by_pair[:, grid.indices] = torch.stack([clean, corrupt, scores[:, 0].sum(-1), taken])
        by_component[:, grid.indices] = torch.stack([graph.outgoing(scores), graph.incident(scores)])
        moments[0].view(-1).addmv_(scores.flatten(1).T, copies[grid.indices])
        moments[1].view(-1).addmv_(scores.square_().flatten(1).T, copies[grid.indices])
        progress(grid.batch)
    clean, corrupt, from_input, taken = by_pair.cpu()
    outgoing, incident = by_component.cpu()
    largest = outgoing.abs().amax(1) + from_input.abs() + _FLAT**2
    if METHODS[method].only_at_clean and largest.sum() < _FLAT * (clean - corrupt).abs().sum():
        raise flat_at_clean(method, "this metric")
    total, by_position, by_neuron, moments = (s.cpu() / len(pairs) for s in (total, by_position, by_neuron, moments))
    own = clean, corrupt, from_input, taken.long(), keys, outgoing, incident, peaks.cpu().int()
    return Attribution(graph, total, by_position, *own, sampled.cpu(), by_neuron, moments)


def sample_of(keys: Tensor, count: int = SAMPLED) -> list[int]:
    """The indices of so many distinct pairs. Keys are hashes, so this is a random sample."""
    listed = keys.tolist()
    return [listed.index(key) for key in sorted(set(listed))[:count]]


def _widen(positions: Tensor, span: int) -> Tensor:
    return pad(positions, (span - positions.shape[-1], 0))


def _integrate(
    grid: Grid, alphas: Sequence[float], ends: EndRuns | None, metric: Metric, method: Method, budget: int
) -> tuple[Scored, EndRuns]:
    """Each pair's scores, summed over these points. The ends run only if they are not given.

    Points that are too many for the budget take several passes.
    """
    prefix, share = max(pair.prefix for pair in grid.pairs), budget // grid.batch
    needs = (Trace.keeps(grid.model, n + 1).bytes(grid.model, prefix, grid.span) for n in range(len(alphas) + 2))
    room = len(ENDS) if method.secant else sum(size <= share for size in needs)
    first = max(
        (n for n in range(1, len(alphas) + 1) if (n if ends else len(with_ends(alphas[:n]))) <= room), default=1
    )
    scored, ends = _one_pass(grid, alphas[:first], ends, metric, method)
    for later in batches(alphas[first:], lambda few: len(few) <= room):
        for total, more in zip(scored, _one_pass(grid, later, ends, metric, method)[0], strict=True):
            total += more
    return scored, ends


def _one_pass(
    grid: Grid, alphas: Sequence[float], ends: EndRuns | None, metric: Metric, method: Method
) -> tuple[Scored, EndRuns]:
    trace = Trace(grid, alphas, ends)
    hidden = torch.unflatten(trace.hidden, 0, (-1, grid.batch))[: len(alphas)]
    d_hidden = (secant_of if method.secant else gradient_of)(metric, hidden, grid.indices, trace.end_runs.clean)
    scale = _FLOAT16_SCALE if grid.model.dtype == torch.float16 else 1.0
    scored = score_edges(trace, (d_hidden * scale).contiguous(), method)
    return Scored(*(each.div_(scale) for each in scored)), trace.end_runs
