"""A learned ranking (after Edge Pruning, arXiv 2406.16778): one order of all edges, whose first k are a circuit.

1. Each edge has a logit, which starts at minus the log of its rank by `_importance`.
2. A step draws a size k. Edges get the weight sigmoid((logit - the k-th logit) / temperature), which sharpens.
3. That soft circuit (`soft`) runs on a few pairs, and `_loss` draws it toward their clean runs.
4. The gradient moves the edges near the k-th, each alone and together with those that share its source or destination.
"""

import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean

import torch
from torch import Tensor

from cmc.engine.attribution import Attribution
from cmc.engine.graph import Graph
from cmc.engine.pairs import Pair
from cmc.engine.soft import Loss, Measured, SoftCircuits, Targets
from cmc.engine.task import Task
from cmc.errors import InputError
from cmc.models.decoder import Decoder
from cmc.models.isolation import isolated

STEPS = 240
_STEPS_A_BATCH = 3  # at different sizes, which share the batch's corrupt run
_TOKENS_A_BATCH, _FEWEST_PAIRS, _MOST_PAIRS = 80, 2, 8
_SMALL_SIZES = 1.5  # 1 would draw k log-uniformly. Small circuits are harder to find, and cheaper to run.
_SPARE_EDGES = 1500  # a step runs the first 2k edges and this many more
_WHOLE_READERS = 5.0  # how much more an edge into an MLP or `logits` counts at the start
_TEMPERATURES = 0.5, 0.1
_REACH = 0.5  # the temperature at which the gradient is taken, so that a sharp circuit still moves its neighbours
_EDGE_RATE, _NODE_RATE = 0.4, 0.1  # the most that a logit moves in a step
_BANDS = 6  # sizes at which the mean error is tracked
_BIAS_WEIGHT = 2.0  # the error alone would shrink the circuit's effect wherever it cannot fit a pair
_DRIFT_WEIGHT = 0.3  # one number a pair is so little to fit that, alone, it is fitted by accident
_GOLDEN = (5**0.5 - 1) / 2  # its multiples spread evenly over 0 to 1

# From some pairs' indices and the other arguments of `SoftCircuits.measure` to its result.
Measure = Callable[[Sequence[int], Tensor, Tensor, Loss, Targets | None], Measured]


@dataclass(frozen=True)
class Mask:
    ranking: Tensor  # every edge's flat index
    sizes: tuple[int, int]  # the least and the most edges that it was trained at
    losses: list[float]  # each step's mean squared error, in units of the mean squared gap

    def rescore(self, scores: Tensor) -> Tensor:
        """The scores with their magnitudes dealt out in the learned order, so that the top k are its first k."""
        if not scores.any():
            return scores
        own, steps = scores.flatten()[self.ranking], torch.arange(len(self.ranking), dtype=torch.int32)
        rising = own.abs().clamp(min=torch.finfo(own.dtype).tiny).sort().values.view(torch.int32)
        untied = ((rising - steps).cummax(0).values + steps).view(torch.float32)  # the next integer is the next float
        return scores.flatten().index_copy(0, self.ranking, untied.flip(0).copysign(own)).view_as(scores)


def mask_size(graph: Graph, edges: int | None) -> int:
    """By default 0.1% of the graph, and on a tiny one enough to make a few paths."""
    edges = max(graph.edges // 1000, min(100, graph.edges // 4)) if edges is None else edges
    if not 0 < edges < graph.edges:
        raise InputError(f"A learned circuit has from 1 to {graph.edges - 1:,} edges in this model, not {edges:,}.")
    return edges


def learn_mask(
    found: Attribution, pairs: Sequence[Pair], edges: int, measure: Measure, seed: int = 0, shuffled: bool = False
) -> Mask:
    """`pairs` are those of `found`, and then any whose gaps have the other sign. The sizes take in `edges`.

    With `shuffled`, which is a control, each pair is trained toward another pair's change from corrupt to clean.
    """
    graph, rng, order = found.graph, random.Random(seed), found.graph.ranking(_importance(found))
    least = min(edges, max(graph.edges // 1000, 4))
    most = max(edges, graph.edges // 8, min(graph.edges // 2, 20_000))  # a step's cost grows with its size
    scale = (found.clean - found.corrupt).square().mean().sqrt().item()
    if not scale or not found.scores.any():
        return Mask(order, (least, most), [])
    batches = list(itertools.islice(_batches(pairs, len(found.clean), rng), -(-STEPS // _STEPS_A_BATCH)))
    targets = _shuffled(batches, measure, order[:1], rng) if shuffled else [None] * len(batches)

    logits, nodes = -torch.arange(1, len(order) + 1).double().log(), (order // graph.shape[1], order % graph.shape[1])
    biases, losses, start = torch.zeros(_BANDS, 2), [], rng.random()
    for step in range(STEPS):
        done, place = step / STEPS, ((start + step * _GOLDEN) % 1) ** _SMALL_SIZES
        k, near = int(least * (most / least) ** place), _nearness(place)
        values, top = logits.topk(min(2 * k + _SPARE_EDGES, len(order)))
        above = (values - values[k - 1 : k + 1].mean()).float()
        weights = (above / (_TEMPERATURES[0] * (_TEMPERATURES[1] / _TEMPERATURES[0]) ** done)).sigmoid()
        loss, at = partial(_loss, scale=scale, biases=(near @ biases).tolist()), step // _STEPS_A_BATCH
        errors, gaps, _, slopes = measure(batches[at], order[top], weights, loss, targets[at])

        errors, gaps = errors / scale, gaps if (given := targets[at]) is None else given.gaps
        for side, own in enumerate([errors[gaps <= 0], errors[gaps > 0]]):
            if len(own):
                biases[:, side] += 0.25 * near * (own.mean().clamp(-1, 1) - biases[:, side])
        losses.append(errors.square().mean().item())

        gate = (above / _REACH).sigmoid() * (-above / _REACH).sigmoid()
        gradient = gate * (slopes - gate @ slopes / gate.sum())  # the k-th logit moves too
        rate = (1 - 0.9 * done) * min(1, 2 * errors.abs().mean().item()) ** 0.5  # a good circuit is left nearly alone
        logits[top] -= rate * _EDGE_RATE * _clipped(gradient, int(k**0.5))
        for node in nodes:
            shared = torch.zeros(max(graph.shape)).index_add_(0, node[top], gradient)
            logits -= rate * _NODE_RATE * _clipped(shared, max(5, int(shared.count_nonzero()) // 20))[node]
    return Mask(order[logits.argsort(descending=True, stable=True)], (least, most), losses)


@isolated
def refine(model: Decoder, task: Task, found: Attribution, edges: int, seed: int = 0, *, memory: int) -> Mask:
    soft = SoftCircuits(model, memory)

    def measure(batch: Sequence[int], kept: Tensor, weights: Tensor, loss: Loss, targets: Targets | None) -> Measured:
        chosen = task[batch]
        return soft.measure(chosen.pairs, chosen.metric, kept, weights, loss, targets)

    return learn_mask(found, task.pairs, edges, measure, seed)


def _importance(found: Attribution) -> Tensor:
    """The root mean square of each edge's score over pairs. The mean misses an edge whose sign follows the pair's."""
    whole = torch.tensor([not name.endswith(">") for name in found.graph.destinations])
    return found.moments[1].sqrt() * torch.where(whole, _WHOLE_READERS, 1.0)


def _loss(error: Tensor, drift: Tensor, gap: Tensor, scale: float, biases: list[float]) -> Tensor:
    """`scale` is the size of the gaps. `biases` are the latest mean errors in that unit, for gaps of each sign.

    The two roots are quadratic near zero, and keep a wild pair from deciding the step.
    """
    error, bias = error / scale, torch.where(gap > 0, biases[1], biases[0])
    return (1 + error.square()).sqrt() + _BIAS_WEIGHT * bias * error + _DRIFT_WEIGHT * (1 + drift).sqrt()


def _clipped(gradient: Tensor, count: int) -> Tensor:
    """Scaled so that the largest `count` entries reach 1 in size, and clipped there."""
    unit = gradient.abs().topk(max(1, min(count, int(gradient.count_nonzero())))).values[-1]
    return (gradient / unit.clamp(min=1e-30)).clamp(-1, 1)


def _nearness(place: float) -> Tensor:
    """How much of a size belongs to each band, from its place in the range of sizes."""
    return (1 - (torch.arange(_BANDS) - place * (_BANDS - 1)).abs()).clamp(min=0)


def _batches(pairs: Sequence[Pair], own: int, rng: random.Random) -> Iterator[list[int]]:
    """Half of each is of the first `own` pairs and half of the rest, if there are any, so a constant helps neither."""
    size = min(max(round(_TOKENS_A_BATCH / fmean(pair.span for pair in pairs)), _FEWEST_PAIRS), _MOST_PAIRS)
    parts = [part for part in (range(own), range(own, len(pairs))) if part]

    def endless(part: range) -> Iterator[int]:
        while True:
            yield from rng.sample(part, len(part))

    streams = list(map(endless, parts))
    while True:
        yield sorted({next(stream) for stream in streams for _ in range(size // len(parts))})


def _shuffled(batches: list[list[int]], measure: Measure, edge: Tensor, rng: random.Random) -> list[Targets | None]:
    """Each batch's targets, when those of all the pairs are dealt out again."""
    used = sorted({index for batch in batches for index in batch})
    loss = partial(_loss, scale=1.0, biases=[0.0, 0.0])
    parts = [
        measure(used[at : at + _MOST_PAIRS], edge, torch.zeros(1), loss, None)
        for at in range(0, len(used), _MOST_PAIRS)
    ]
    own, dealt = Measured.joined(parts), dict(zip(used, rng.sample(range(len(used)), len(used)), strict=True))
    return [Targets(own.gaps, own.changes).only([dealt[index] for index in batch]) for batch in batches]
