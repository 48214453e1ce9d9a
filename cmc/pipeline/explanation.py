"""The explanation stage."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from cmc.api import Model
from cmc.engine import reading
from cmc.engine.effects import effects
from cmc.engine.reading import Guide, Reading
from cmc.engine.roles import Roles, roles_of
from cmc.engine.task import Example
from cmc.pipeline.journal import Journal
from cmc.pipeline.validation import check_can_run
from cmc.results.attribution import AttributionResult
from cmc.results.explanation import Explanation
from cmc.results.folder import EXPLANATION, RunFolder
from cmc.results.pairs import Selection
from cmc.results.records import Records
from cmc.study import explaining
from cmc.study.discovery import halves_of, score_halves
from cmc.study.elicit import Interview
from cmc.study.roles import confidence_roles
from cmc.study.settings import Settings
from cmc.study.tasks import NamedTask, task_of
from cmc.study.work import Work


def explain(
    model: Model, folder: RunFolder, top: int, components: Iterable[str], say: Callable[[str], object]
) -> Explanation:
    stored = AttributionResult.load(folder)
    check_can_run(model, folder, stored, "explained here. In Python, give its task to `model.explain`")
    names, settings = explaining.chosen_components(stored.graph, stored.components, top, components), stored.settings
    options = {"components": names}

    def make(_: RunFolder) -> Explanation:
        examples, found = Selection.load(folder).discovery, stored.first_pass
        task = task_of(model.decoder, examples, settings.metric_name)
        if not len(found.neurons):
            say("This run is from before neurons were scored, so its pairs are scored again, for this alone.")
            found = score_halves(journal, "Scoring", settings, examples, halves_of(examples))[0]
        roles, runner = _roles(model, folder, settings, task), _InChunks(journal, settings.metric_name, examples)
        return explaining.explain(model.decoder, model.tokenizer.decode, task, roles, found, names, runner)

    with Journal(model, folder, "explanation", folder.provenance(options)) as journal:
        return Explanation.keep(folder, EXPLANATION, options, make)


def _roles(model: Model, folder: RunFolder, settings: Settings, task: NamedTask) -> list[Roles]:
    """A confidence prompt's roles need the record that it was made from."""
    roles: list[Roles] = list(map(roles_of, task.pairs, task.examples))
    if settings.has_questions and settings.task == "confidence":
        interview, names = Interview.of(model.tokenizer, settings), {pair.name for pair in task.pairs}
        made = {tuple(interview.second(r.asked, r.answer)): r for r in Records.load(folder) if r.source in names}
        for index, pair in enumerate(task.pairs):
            if record := made.get(tuple(pair.clean)):
                roles[index] = confidence_roles(interview, record.asked, record.answer, pair)
    return roles


@dataclass(frozen=True)
class _InChunks:
    work: Work
    metric: str
    examples: list[Example]

    def read(self, guides: Sequence[Guide], components: list[str], groups: int) -> Iterable[Reading]:
        job = partial(_read, metric=self.metric, components=components, groups=groups)
        items = list(zip(self.examples, guides, strict=True))
        return self.work("Explaining", job, items, lambda item: item[0].pair.prefix + 2 * item[0].pair.span)

    def patch(self, indices: list[int], ablations: Tensor, neurons: Tensor) -> Tensor:
        job = partial(_patch, metric=self.metric, ablations=ablations, neurons=neurons)
        chosen, rows = [self.examples[n] for n in indices], 3 + len(ablations) / 2
        return torch.cat(
            list(self.work("Patching neurons", job, chosen, lambda e: e.pair.prefix + rows * e.pair.span)), 1
        )


def _read(
    model: Model, items: Sequence[tuple[Example, Guide]], metric: str, components: list[str], groups: int
) -> Reading:
    task = task_of(model.decoder, [example for example, _ in items], metric)
    return reading.read(model.decoder, task, [guide for _, guide in items], components, groups, model.budget.size)


def _patch(model: Model, examples: Sequence[Example], metric: str, ablations: Tensor, neurons: Tensor) -> Tensor:
    task = task_of(model.decoder, examples, metric)
    return effects(model.decoder, task.pairs, task.metric, ablations, neurons=neurons, memory=model.budget.size)
