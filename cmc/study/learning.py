"""Learn a ranking on a run's pairs. Each training step is a job of its own, so that training resumes."""

import time
from collections.abc import Sequence
from functools import partial
from weakref import WeakKeyDictionary

from torch import Tensor

from cmc.api import Model
from cmc.engine import mask
from cmc.engine.attribution import Attribution
from cmc.engine.soft import Loss, Measured, SoftCircuits, Targets
from cmc.engine.task import Example
from cmc.study.settings import Settings
from cmc.study.tasks import pairs_of, task_of
from cmc.study.work import Work, progress

# While a ranking trains, each process keeps its latest corrupt runs here, beside the budget that it fits in.
_training = WeakKeyDictionary[Model, tuple[int, SoftCircuits]]()


def learn(
    model: Model,
    work: Work,
    label: str,
    settings: Settings,
    examples: Sequence[Example],
    found: Attribution,
    seed: int,
    shuffled: bool = False,
) -> tuple[mask.Mask, float]:
    """`learn_mask`, and the seconds that its steps took."""
    assert settings.edges
    metric, seconds = settings.metric_name, 0.0

    def measure(batch: Sequence[int], edges: Tensor, weights: Tensor, loss: Loss, targets: Targets | None) -> Measured:
        nonlocal seconds
        job = partial(_measure, metric=metric, edges=edges, weights=weights, loss=loss, targets=targets)
        items = [(row, examples[index]) for row, index in enumerate(batch)]
        parts = list(work("", job, items, lambda item: item[1].pair.prefix + 6 * item[1].pair.span, len(items)))
        seconds += sum(took for _, took in parts)
        advance(len(edges) > 1)
        return Measured.joined([Measured(*part) for part, _ in parts])

    try:
        with progress(label, mask.STEPS) as advance:
            learned = mask.learn_mask(found, pairs_of(examples, metric), settings.edges, measure, seed, shuffled)
    finally:
        forget_training(model)
    return learned, seconds


def forget_training(model: Model) -> None:
    _training.pop(model, None)


def _measure(
    model: Model,
    items: Sequence[tuple[int, Example]],
    metric: str,
    edges: Tensor,
    weights: Tensor,
    loss: Loss,
    targets: Targets | None,
) -> tuple[tuple[Tensor, ...], float]:
    """Each item is a row of the `targets`, with its pair."""
    rows, memory, started = [row for row, _ in items], model.budget.size, time.perf_counter()
    task, own = task_of(model.decoder, [each for _, each in items], metric), targets and targets.only(rows)
    if model not in _training or _training[model][0] != memory:
        _training[model] = memory, SoftCircuits(model.decoder, memory)
    measured = _training[model][1].measure(task.pairs, task.metric, edges, weights, loss, own)
    return tuple(measured), time.perf_counter() - started
