"""Score the edges and run circuits on a run's pairs, a chunk of pairs at a time."""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cmc.api import Model
from cmc.engine.attribution import BY_PAIR, Attribution, attribute
from cmc.engine.methods import first_pass, rounds
from cmc.engine.pairs import Constants, as_run
from cmc.engine.patching import Evaluation, evaluate
from cmc.engine.task import Example
from cmc.results.attribution import AttributionResult
from cmc.results.pairs import Selection
from cmc.study.learning import forget_training, learn
from cmc.study.settings import Settings
from cmc.study.tasks import task_of
from cmc.study.work import Work


def find_circuit(
    model: Model,
    work: Work,
    settings: Settings,
    selection: Selection,
    opposite: Sequence[Example],
    known: AttributionResult | None,
) -> AttributionResult:
    """`known` has these pairs' scores, if there are any. A mask also trains on the `opposite` pairs."""
    examples, mask, seconds = selection.discovery, None, 0.0
    if known:
        found, halves = known.first_pass, known.halves
    else:
        found, halves, seconds = score_halves(work, "Scoring", settings, examples, halves_of(examples))
    if settings.edges:
        mask, took = learn(model, work, "Learning the ranking", settings, [*examples, *opposite], found, settings.seed)
        seconds += took
    width = model.checkpoint.config.width
    return replace(
        AttributionResult.of(found, mask, settings, selection, seconds, width, model.tokenizer.decode), halves=halves
    )


def evaluated(
    work: Work,
    label: str,
    metric: str,
    examples: Sequence[Example],
    circuits: list[Tensor],
    constants: Constants | None = None,
) -> Evaluation:
    def tokens(example: Example) -> int:
        (pair,) = as_run([example.pair], constants)
        return pair.prefix + (2 + len(circuits)) * pair.span

    parts = work(label, partial(_evaluate, metric=metric, circuits=circuits, constants=constants), examples, tokens)
    return Evaluation(*(torch.cat(each, dim=-1) for each in zip(*parts, strict=True)))


def halves_of(examples: Sequence[Example]) -> list[int]:
    """0 or 1 for each, in turn. A duplicate joins its original."""
    order: dict[int, int] = {}
    return [order.setdefault(example.pair.key, len(order)) % 2 for example in examples]


def score_halves(
    work: Work, label: str, settings: Settings, examples: Sequence[Example], sides: Sequence[int]
) -> tuple[Attribution, Tensor, float]:
    """The attribution of all the pairs, each side's summed scores as [2, sources, destinations], and the seconds.

    The pairs of side 0 are scored first. Duplicates share a chunk, which their intervals need.
    """
    points = sum(2 * len(alphas) + 4 for alphas in rounds(first_pass(settings.method), settings.steps, settings.rule))

    def tokens(group: Sequence[Example]) -> int:
        return sum(example.pair.prefix + points * example.pair.span for example in group)

    found, halves, order, seconds = None, torch.empty(0), list[int](), 0.0
    for side in sorted(set(sides)):
        groups = defaultdict(list)
        for n in (n for n, own in enumerate(sides) if own == side):
            groups[examples[n].pair.key].append(n)
        order += [n for group in groups.values() for n in group]
        items = [[examples[n] for n in group] for group in groups.values()]
        for part, took in work(f"{label}, half {side + 1}", partial(_attribute, settings=settings), items, tokens):
            halves = halves if found else torch.zeros(2, *part.graph.shape)
            found, seconds = found.join(part) if found else part, seconds + took
            halves[side] += len(part.clean) * part.scores
    assert found
    by_pair: dict[str, Any] = {name: getattr(found, name)[torch.tensor(order).argsort()] for name in BY_PAIR}
    return replace(found, **by_pair), halves, seconds


def _attribute(model: Model, groups: Sequence[Sequence[Example]], settings: Settings) -> tuple[Attribution, float]:
    task = task_of(model.decoder, [example for group in groups for example in group], settings.metric_name)
    started = time.perf_counter()
    found = attribute(
        model.decoder,
        task.pairs,
        task.metric,
        method=first_pass(settings.method),
        steps=settings.steps,
        rule=settings.rule,
        memory=model.budget.size,
    )
    return found, time.perf_counter() - started


def _evaluate(
    model: Model, examples: Sequence[Example], metric: str, circuits: list[Tensor], constants: Constants | None
) -> tuple[Tensor, ...]:
    forget_training(model)
    task = task_of(model.decoder, examples, metric)
    values = evaluate(model.decoder, task.pairs, task.metric, circuits, constants=constants, memory=model.budget.size)
    return values.clean, values.corrupt, values.circuits
