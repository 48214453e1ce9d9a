"""Tasks whose metric has a name, which is how a run folder holds it."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from cmc.engine.metric import LogitFunction, LogProbability, minus_kl, probability_difference
from cmc.engine.pairs import Pair
from cmc.engine.task import Example, Task
from cmc.models.decoder import Decoder
from cmc.results.serial import as_dict
from cmc.study.settings import CUSTOM_METRIC


@dataclass(frozen=True, kw_only=True, repr=False)
class NamedTask(Task):
    """A task that remembers its answers and its metric's name, so that its scores can be saved as a run."""

    examples: list[Example]
    metric_name: str

    @staticmethod
    def named(task: Task) -> "NamedTask":
        """A task that was built from the engine's own classes has no answers to save."""
        if isinstance(task, NamedTask):
            return task
        name = "kl" if task.is_kl else CUSTOM_METRIC
        return NamedTask(**as_dict(task), examples=list(map(Example, task.pairs)), metric_name=name)

    def __getitem__(self, chosen: int | slice | Sequence[int] | Tensor) -> "NamedTask":
        part, examples = super().__getitem__(chosen), [self.examples[index] for index in self._indices(chosen)]
        return NamedTask(**as_dict(part), examples=examples, metric_name=self.metric_name)


def task_of(decoder: Decoder, examples: Sequence[Example], metric: str | LogitFunction) -> NamedTask:
    """Every named metric but these three is a logit difference."""
    name = CUSTOM_METRIC if callable(metric) else metric
    if metric == "log-prob":
        task = Task(pairs_of(examples, name), LogProbability(decoder, [example.high for example in examples]))
    elif metric == "prob-diff":
        task = Task.of(decoder, examples, probability_difference([(e.high, e.low) for e in examples], decoder.device))
    else:
        task = Task.of(decoder, examples, metric if callable(metric) else minus_kl if metric == "kl" else None)
    return NamedTask(**as_dict(task), examples=list(examples), metric_name=name)


def pairs_of(examples: Sequence[Example], metric: str) -> list[Pair]:
    """As they are run. For a log-probability, the answer follows both prompts, up to its last token."""
    if metric != "log-prob":
        return [example.pair for example in examples]
    parts = ((each.pair, list(each.high[:-1])) for each in examples)
    return [Pair([*pair.clean, *more], [*pair.corrupt, *more], pair.name, len(more) + 1) for pair, more in parts]
