"""Explain a circuit's top components.

1. The scores already say where each one acts, what it reads, and which of an MLP's neurons count.
2. One forward pass over the pairs reads their attention and their outputs (`engine.reading`).
3. Each MLP's top neurons are patched, on a quarter of the pairs.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import or_
from typing import Protocol

import torch
from torch import Tensor

from cmc.engine.attribution import Attribution, sample_of
from cmc.engine.effects import effects
from cmc.engine.graph import Graph
from cmc.engine.intervals import MIN_SAMPLES, Bootstrap, copies_of
from cmc.engine.pairs import Pair
from cmc.engine.reading import Guide, Reading, Sample, estimates, read
from cmc.engine.roles import Roles, by_position, tokens_by_slot
from cmc.engine.task import Task
from cmc.errors import InputError
from cmc.models.decoder import Decoder
from cmc.models.memory import Budget
from cmc.results.explanation import (
    Attended,
    Component,
    ExamplePair,
    Explanation,
    Extreme,
    Input,
    Layer,
    Neuron,
    OnExample,
    Source,
    TopNeurons,
)
from cmc.study.roles import excerpt
from cmc.study.tasks import NamedTask

_TOKENS, _SOURCES, _EXTREMES = 8, 4, 3  # how many are listed
_PATCHED_SHARE, _MOST_PATCHED = 0.25, 64  # of the pairs
_AGREEMENT = 0.25  # with less, the pairs' outputs mostly cancel, and their mean's tokens are noise
_ROUNDING = 1e-5  # of the final hidden state's size

Decode = Callable[[list[int]], str]
Tokens = tuple[list[str], list[str]]  # those that are promoted, and those that are suppressed


class Runner(Protocol):
    """Runs the model on the pairs, at once or in chunks that resume."""

    def read(self, guides: Sequence[Guide], components: list[str], groups: int) -> Iterable[Reading]:
        """`reading.read` of every pair."""

    def patch(self, indices: list[int], ablations: Tensor, neurons: Tensor) -> Tensor:
        """`effects` on these pairs."""


@dataclass(frozen=True)
class AtOnce:
    model: Decoder
    budget: Budget
    task: Task

    def read(self, guides: Sequence[Guide], components: list[str], groups: int) -> Iterable[Reading]:
        return [self.budget.spend(partial(read, self.model, self.task, guides, components, groups))]

    def patch(self, indices: list[int], ablations: Tensor, neurons: Tensor) -> Tensor:
        run = partial(effects, self.model, self.task[indices].pairs, self.task[indices].metric, ablations)
        return self.budget.spend(lambda memory: run(neurons=neurons, memory=memory))


def chosen_components(graph: Graph, ranked: Iterable[str], top: int, more: str | Iterable[str]) -> list[str]:
    """The first of the ranked components and those that are named, by rank."""
    named = {more} if isinstance(more, str) else set(more)
    for name in named:
        graph.row(name)
    if not (names := [name for rank, name in enumerate(ranked) if rank < top or name in named]):
        raise InputError("There is nothing to explain. Raise --top, or name a component.")
    return names


def explain(
    model: Decoder,
    decode: Decode,
    task: NamedTask,
    roles: Sequence[Roles],
    found: Attribution,
    names: list[str],
    runner: Runner,
) -> Explanation:
    """`found` has the scores of the task's pairs, and `roles` those of each pair's slots."""
    graph, heads = found.graph, [name for name in names if name.startswith("a")]
    queries = {name: _queries(found, task.pairs, roles, name) for name in heads}
    positions = dict.fromkeys(by_position(max(task.pairs, key=lambda pair: pair.prefix + pair.span)))
    groups = [dict[str, int](), {label: n for n, label in enumerate(positions)}]  # the index of each role and position

    def guide(index: int) -> Guide:
        labels, example = (roles[index], by_position(task.pairs[index])), task.examples[index]
        bins = [
            [known.setdefault(label, sum(map(len, groups))) for label in own]
            for known, own in zip(groups, labels, strict=True)
        ]
        high = example.high[:1] if task.metric_name == "log-prob" else example.high
        sample = samples.index(index) if index in samples else None
        return Guide(high, example.low, bins, [queries[name][2][index] for name in heads], copies[index], sample)

    samples, copies = found.samples, copies_of(found.keys).tolist()
    guides, width = list(map(guide, range(len(task)))), sum(map(len, groups))
    reading = reduce(or_, runner.read(guides, names, width))
    top_neurons = _top_neurons(found, [name for name in names if name not in heads], runner)
    mean = reading.written[0] / len(task)
    squares = (reading.written[2].sum(1) / sum(copies)).tolist()
    tokens, answers, intervals = _tokens(model, decode, mean), estimates(reading.answers, found.keys), found.intervals()
    on_examples = [_tokens(model, decode, sample.written) for sample in reading.samples]

    def line(index: int) -> str:
        return excerpt(task.pairs[index], roles[index], decode)

    def component(at: int, name: str) -> Component:
        row = graph.row(name)
        by_pair = found.outgoing[:, row - 1]
        order = list({int(found.keys[n]): n for n in by_pair.argsort(descending=True, stable=True).tolist()}.values())
        highest, lowest = (
            [Extreme(n, float(by_pair[n]), line(n)) for n in o[:_EXTREMES]] for o in (order, order[::-1])
        )
        agreement = min(1.0, float(mean[at].square().sum()) / squares[at]) if squares[at] else 1.0
        listed = tokens[at]
        if by_example := agreement < _AGREEMENT:
            up, down = (_in_turn([own[at][side] for own in on_examples]) for side in (0, 1))
            listed = up, down
        own = Component(
            name=name,
            score=float(found.scores[row].sum()),
            interval=intervals[name],
            direct=float(found.scores[row, -1]),
            promotes=listed[0],
            suppresses=listed[1],
            agreement=agreement,
            by_example=by_example,
            correct=answers[2 * at] if all(each.high for each in guides) else None,
            incorrect=answers[2 * at + 1] if all(each.low for each in guides) else None,
            inputs=_inputs(found, row),
            highest=highest,
            lowest=lowest,
        )
        if name not in heads:
            scores = found.neurons[graph.locate(name)[0]]
            ranked = scores.abs().argsort(descending=True, stable=True)
            neurons = list(map(Neuron, ranked.tolist(), scores[ranked].tolist()))
            return replace(own, neurons=neurons, top_neurons=top_neurons.get(name))
        both = estimates(reading.attention[:, heads.index(name)], found.keys, (0, 1))
        attends, by_offset = ([Attended(to, both[n], both[width + n]) for to, n in known.items()] for known in groups)
        attends.sort(key=lambda each: -(each.clean.value or 0))
        query, share, _ = queries[name]
        return replace(own, query=query, query_share=share, attends=attends, attends_by_position=by_offset)

    def example(sample: Sample, tokens: list[Tokens]) -> ExamplePair:
        index = samples[sample.place]
        pair, scores = task.pairs[index], found.sampled[sample.place]
        attention = dict(zip(heads, sample.attention, strict=True))
        components = {
            name: OnExample(
                scores[graph.row(name) - 1, -pair.span :].tolist(),
                *listed,
                queries[name][2][index] if name in heads else None,
                attention.get(name, {}),
            )
            for name, listed in zip(names, tokens, strict=True)
        }
        texts = [[None if token is None else decode([token]) for token in side] for side in tokens_by_slot(pair)]
        ends = float(found.clean[index]), float(found.corrupt[index])
        return ExamplePair(index, line(index), texts, list(roles[index]), *ends, components)

    lens = estimates(reading.lens, found.keys)
    return Explanation(
        pairs=len(task),
        unequal=sum(pair.unequal for pair in task.pairs),
        metric=task.metric_name,
        components=[component(at, name) for at, name in enumerate(names)],
        layers=[Layer(layer, *lens[3 * layer : 3 * layer + 3]) for layer in range(graph.layers + 1)],
        examples=list(map(example, reading.samples, on_examples)),
    )


def _queries(
    found: Attribution, pairs: Sequence[Pair], roles: Sequence[Roles], head: str
) -> tuple[str, float, list[int]]:
    """The role in which the head most often scores most, how often it does, and each pair's slot to attend from.

    That is where it scores most if that slot has the role, and otherwise the last slot that has it, if any does.
    """
    offsets = found.peaks[:, found.graph.row(head) - 1].tolist()
    peaks = [max(pair.prefix, pair.prefix + pair.span + offset) for pair, offset in zip(pairs, offsets, strict=True)]
    ((role, count),) = Counter(own[peak] for own, peak in zip(roles, peaks, strict=True)).most_common(1)

    def slot(pair: Pair, own: Roles, peak: int) -> int:
        return next((at for at in (peak, *range(len(own) - 1, pair.prefix - 1, -1)) if own[at] == role), peak)

    return role, count / len(pairs), list(map(slot, pairs, roles, peaks))


def _inputs(found: Attribution, row: int) -> list[Input]:
    graph, inputs = found.graph, []
    for column in (graph.owners == row).nonzero()[:, 0].tolist():
        scores, name = found.scores[:, column], graph.destinations[column]
        strongest = scores.abs().argsort(descending=True, stable=True)[:_SOURCES].tolist()
        sources = [Source(graph.sources[n], float(scores[n])) for n in strongest if scores[n]]
        inputs.append(Input(name[-2] if name.endswith(">") else "input", float(scores.sum()), sources))
    return inputs


def _top_neurons(found: Attribution, mlps: list[str], runner: Runner) -> dict[str, TopNeurons]:
    """An MLP whose score is zero has none."""
    graph, chosen, counts = found.graph, torch.zeros_like(found.neurons, dtype=torch.bool), {}

    def half(values: Tensor) -> Tensor:
        values, order = values.double().sort(descending=True, stable=True)
        return order[: int((values.cumsum(0) >= values.sum() / 2).byte().argmax()) + 1]

    for name in mlps:
        layer, _ = graph.locate(name)
        if total := (scores := found.neurons[layer]).sum():
            top = half(scores * total.sign())
            chosen[layer, top], counts[name] = True, (len(top), float(scores[top].sum()), len(half(scores.abs())))
    if not counts:
        return {}
    pairs = min(max(int(_PATCHED_SHARE * len(found.keys)), MIN_SAMPLES), _MOST_PATCHED)
    indices = sample_of(found.keys, pairs)
    ablations = torch.eye(len(graph.components), dtype=torch.bool)[[graph.row(name) - 1 for name in counts]]
    changes, bootstrap = runner.patch(indices, ablations, chosen), Bootstrap(found.keys[indices].tolist())
    return {
        name: TopNeurons(*own, bootstrap.mean(by_pair.tolist()), len(indices))
        for (name, own), by_pair in zip(counts.items(), changes, strict=True)
    }


def _tokens(model: Decoder, decode: Decode, written: Tensor) -> list[Tokens]:
    """For each row, the tokens whose logits it raises most, and those that it lowers most. Mere rounding has none."""
    sizes, least = written.norm(dim=1, keepdim=True), _ROUNDING * float(model.final_norm.gain.norm())
    logits = model.logits((written / sizes.clamp(min=1e-30)).float().to(model.device))  # a small row could underflow
    up, down = (logits.topk(_TOKENS, largest=largest).indices.tolist() for largest in (True, False))
    return [
        ([decode([token]) for token in raised], [decode([token]) for token in lowered]) if size > least else ([], [])
        for raised, lowered, size in zip(up, down, sizes.flatten().tolist(), strict=True)
    ]


def _in_turn(lists: list[list[str]]) -> list[str]:
    """Each list's first token, then each one's second, and so on."""
    return list(dict.fromkeys(token for same_rank in zip(*filter(None, lists), strict=True) for token in same_rank))[
        :_TOKENS
    ]
