"""The Python API: a model, with every step from texts to a validated circuit. `cmc.load` makes one."""

import math
import os
import time
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from cmc.arguments import validate_arguments
from cmc.engine.ablation import Ablation, constants_of, sums
from cmc.engine.attribution import Attribution, attribute
from cmc.engine.circuit import Circuit
from cmc.engine.effects import Positions, effects
from cmc.engine.intervals import Bootstrap
from cmc.engine.mask import mask_size, refine
from cmc.engine.methods import Rule, Steps, check_method, first_pass
from cmc.engine.metric import LogitFunction
from cmc.engine.pairs import Constants
from cmc.engine.patching import Evaluation, evaluate
from cmc.engine.places import Places, positions_of
from cmc.engine.roles import roles_of
from cmc.engine.steering import Dose, References
from cmc.engine.task import Task
from cmc.engine.validation import Ends, Level, Point, check_level, without
from cmc.errors import InputError
from cmc.files import user_path
from cmc.language_model import LanguageModel
from cmc.models.cache import Branch, Cache
from cmc.models.generate import generate
from cmc.models.isolation import isolated
from cmc.models.packing import Slots
from cmc.results.attribution import AttributionResult
from cmc.results.circuit_file import read_circuit
from cmc.results.exchange import export, write_export
from cmc.results.explanation import Explanation
from cmc.results.folder import PAIRS
from cmc.results.measurements import Curve, Effects, Patched
from cmc.results.pairs import Selection
from cmc.study.built_in import check_task, task_pairs
from cmc.study.explaining import AtOnce, chosen_components, explain
from cmc.study.next_token import check_ids
from cmc.study.own_pairs import OwnPair, Prompt, load_pairs, pairs_digest
from cmc.study.prompts import Prompts
from cmc.study.settings import ANSWERED, BUILT_IN, CHOICES, EXPLAINED, Settings, check_options, scoring_method
from cmc.study.tasks import NamedTask, task_of

Target = str | int | Sequence[str | int]  # a text, a token id, or a set of them
MetricName = str | LogitFunction


@dataclass(frozen=True)
class Steering:
    """An intervention at a prompt's last position. `Model.steer` makes one."""

    references: References
    dose: Dose


class Model(LanguageModel):
    """It also makes tasks, and finds, tests, explains and steers their circuits."""

    @validate_arguments
    def task(
        self,
        clean: Sequence[Prompt],
        corrupt: Sequence[Prompt],
        correct: Sequence[Target] | None = None,
        incorrect: Sequence[Target] | None = None,
        metric: MetricName = "logit-diff",
    ) -> Task:
        """Each list has an entry for every pair. A difference needs both answers, and log-prob the correct one."""
        given = [each for each in (clean, corrupt, correct, incorrect) if each is not None]
        if len(set(map(len, given))) > 1:
            raise InputError("Give the prompts and answers as lists of one length, with an entry for every pair.")

        def answers(answer: Target) -> tuple[str | int, ...]:
            return (answer,) if isinstance(answer, str | int) else tuple(answer)

        sides = ([()] * len(clean) if side is None else map(answers, side) for side in (correct, incorrect))
        rows = enumerate(zip(clean, corrupt, *sides, strict=True))
        own = [OwnPair(one, other, f"pair {n}", right, wrong) for n, (one, other, right, wrong) in rows]
        return self._task(own, metric, doubt_ids=any(isinstance(prompt, str) for prompt in clean))

    @validate_arguments
    def read_task(
        self,
        path: str | Path,
        metric: MetricName = "logit-diff",
        columns: Sequence[str] = (),
        use: Literal["discovery", "held_out"] | None = None,
    ) -> Task:
        """From a file, as `--pairs` and `--column` read it. `use` picks one part of a run's own `pairs.jsonl`."""
        if use not in (None, "discovery", "held_out"):
            raise InputError(f"Unknown use {use!r}. Give discovery or held_out.")
        return self._task(load_pairs(path, columns, metric in ANSWERED, use), metric, doubt_ids=True)

    @validate_arguments
    def built_in_task(
        self,
        name: str,
        count: int | None = None,
        seed: int = 0,
        metric: MetricName | None = None,
        path: str | Path | None = None,
    ) -> Task:
        """`ioi` or `greater-than`, as `--task` makes it. With `path`, the pairs are that file's, as with `--pairs`."""
        check_options(limit=count)
        check_task(name, metric)
        own = load_pairs(path, limit=count, seed=seed, labelled=name == "greater-than") if path else []
        pairs = task_pairs(name, self.tokenizer, own, count, seed)
        return self._task(pairs, metric or BUILT_IN[name], doubt_ids=name != "greater-than")

    @isolated
    @validate_arguments
    def attribute(
        self,
        task: Task,
        method: str = "eap-ig",
        *,
        steps: Steps = 5,
        rule: Rule = "midpoint",
        edges: int | None = None,
        seed: int = 0,
    ) -> AttributionResult:
        """Score every edge. With `mask`, the result's `circuit(k)` is the first k edges of a learned ranking."""
        check_method(method, task.is_kl)
        if edges is not None and method != "mask":
            raise InputError('`edges` is the size of a learned mask. Add method="mask", or take `circuit(edges)`.')
        if not scoring_method(method).integrates and (steps, rule) != (5, "midpoint"):
            raise InputError(f"{method} has no integration steps, so `steps` and `rule` do not apply. Drop them.")
        size, model, first = mask_size(self.graph, edges), self.decoder, first_pass(method)
        started = time.perf_counter()
        found = self.budget.spend(
            lambda memory: attribute(
                model, task.pairs, task.metric, method=first, steps=steps, rule=rule, memory=memory
            )
        )
        mask = None
        if method == "mask":
            mask = self.budget.spend(lambda memory: refine(model, task, found, size, seed, memory=memory))
        seconds, named = time.perf_counter() - started, NamedTask.named(task)
        settings = Settings(
            model=self.name,
            dtype=self.dtype,
            pairs=PAIRS,
            seed=seed,
            bos=self.bos or None,
            prompts=asdict(Prompts.load()),
            revision=self.checkpoint.revision,
            data_digest=pairs_digest((e.pair.clean, e.pair.corrupt, e.high, e.low) for e in named.examples),
            metric=named.metric_name,
            method=method,
            edges=size if method == "mask" else None,
            steps=steps,
            rule=rule,
        )
        selection, width = Selection(named.examples, []), model.config.width
        return AttributionResult.of(found, mask, settings, selection, seconds, width, self.tokenizer.decode)

    @isolated
    @validate_arguments
    def circuit(self, edges: str | Iterable[str] | Tensor) -> Circuit:
        """From names, in which a node stands for all its outgoing edges, or a bool [sources, destinations] matrix."""
        if isinstance(edges, Tensor):
            return Circuit.of(self.graph, edges)
        return Circuit.named(self.graph, [edges] if isinstance(edges, str) else edges)

    @isolated
    @validate_arguments
    def read_circuit(self, path: str | Path) -> Circuit:
        """From a file, as `validate --circuit` reads it."""
        return self.circuit(read_circuit(os.fspath(path), self.graph))

    @validate_arguments
    def evaluate(self, task: Task, circuit: Tensor, *, ablation: Ablation = "corrupt", level: Level = "edge") -> Point:
        """A circuit's faithfulness and completeness. It is a bool [sources, destinations] matrix."""
        return self.curve(task, [circuit], ablation=ablation, level=level)[0]

    @isolated
    @validate_arguments
    def curve(
        self, task: Task, circuits: Iterable[Tensor], *, ablation: Ablation = "corrupt", level: Level = "edge"
    ) -> Curve:
        """`evaluate` for several circuits, which share their corrupt runs."""
        check_options(level=level)
        kept = [check_level(self.graph, circuit, level) for circuit in circuits]
        values = self._evaluate(task, [*kept, *(without(circuit, level) for circuit in kept)], ablation)
        ends, rows = Ends(values.clean, values.corrupt, (pair.key for pair in task.pairs)), values.circuits
        return Curve(ends.point(self.graph, c, rows[n], rows[len(kept) + n], level=level) for n, c in enumerate(kept))

    @isolated
    @validate_arguments
    def patch(
        self,
        task: Task,
        edges: str | Iterable[str] | Tensor,
        positions: Places | None = None,
    ) -> Patched:
        """The metric's change when these edges or nodes carry the corrupt run's values, and all else runs live.

        `positions` index the clean prompt: one, a list for all the pairs, or a list of lists with one for each pair.
        """
        where = None if positions is None else positions_of(task.pairs, positions)
        values = self._evaluate(task, [~self.circuit(edges)], "corrupt", positions=where)
        changes = values.circuits[0] - values.clean
        effect, interval = Bootstrap(pair.key for pair in task.pairs).mean(changes.tolist())
        return Patched(effect or 0.0, interval, changes)

    @isolated
    @validate_arguments
    def effects(self, task: Task, positions: Positions = "all", *, ablation: Ablation = "corrupt") -> Effects:
        """The metric's mean change when each component's output is the corrupt run's, everywhere or at the end."""
        singly, constants = torch.eye(len(self.graph.components), dtype=torch.bool), self._constants(task, ablation)
        run = partial(effects, self.decoder, task.pairs, task.metric, singly, positions=positions, constants=constants)
        changes = self.budget.spend(lambda memory: run(memory=memory))
        return Effects(zip(self.graph.components, changes.mean(1).tolist(), strict=True))

    @isolated
    @validate_arguments
    def explain(
        self,
        task: Task,
        found: AttributionResult | None = None,
        *,
        top: int = EXPLAINED,
        components: str | Iterable[str] = (),
    ) -> Explanation:
        """What the top components and any named ones read and write. `found` has the task's scores, or it is scored."""
        check_options(top=top)
        found, named = found or self.attribute(task), NamedTask.named(task)
        if found.graph != self.graph or found.keys.tolist() != [p.key for p in task.pairs] or not len(found.neurons):
            raise InputError("These scores are not of this task's pairs, or are from before 0.6. Leave `found` out.")
        if found.settings.metric_name != named.metric_name:
            raise InputError(f"These scores are of the metric {found.settings.metric_name}, not {named.metric_name}.")
        names, runner = (
            chosen_components(self.graph, found.components, top, components),
            AtOnce(self.decoder, self.budget, task),
        )
        roles = list(map(roles_of, named.pairs, named.examples))
        return explain(self.decoder, self.tokenizer.decode, named, roles, found.first_pass, names, runner)

    @isolated
    @validate_arguments
    def steer(self, task: Task, components: str | Iterable[str], alpha: float = 1.0, ablate: bool = False) -> Steering:
        """Move the components' outputs by alpha times their mean clean-to-corrupt change over the task's pairs.

        With `ablate`, replace them by their mean corrupt outputs instead.
        """
        names = [components] if isinstance(components, str) else list(dict.fromkeys(components))
        if not names or not task:
            raise InputError("Steering needs at least one component and one pair.")
        if not math.isfinite(alpha):
            raise InputError(f"`alpha` must be finite, but got {alpha}.")
        pairs = [pair.prompts for pair in task.pairs]
        references = self.budget.spend(lambda size: References.measure(Cache(self.decoder, size), pairs, names))
        return Steering(references, Dose(0 if ablate else alpha, ablate))

    @isolated
    @validate_arguments
    def logits(self, prompt: Prompt, steering: Steering | None = None) -> Tensor:
        """For the next token: float32 [vocabulary]."""
        return self.decoder.logits(self._start(prompt, steering, 0)[1])[0]

    @isolated
    @validate_arguments
    def generate(self, prompt: Prompt, steering: Steering | None = None, max_tokens: int = 20) -> str:
        """The greedy continuation."""
        if max_tokens < 0:
            raise InputError(f"`max_tokens` must not be negative, but got {max_tokens}.")
        stops = self.tokenizer.stop_tokens
        (generation,) = generate(*self._start(prompt, steering, max_tokens), max_tokens, stops)
        return self.tokenizer.decode([token for token in generation.tokens if token not in stops])

    @isolated
    @validate_arguments
    def export(self, found: Attribution, circuit: Tensor, path: str | Path, force: bool = False) -> None:
        """Write hannamw/EAP-IG's `.json` or `.pt`, by the path's extension. Only `force` replaces another's file."""
        content = export(self.graph, found.scores, circuit, self.decoder.config.width, Path(path).suffix.lower())
        write_export(user_path(path), content, force)

    def _constants(self, task: Task, ablation: Ablation) -> Constants | None:
        """A mean is over every token of the task's clean prompts."""
        check_options(ablation=ablation)
        summed = partial(sums, self.decoder, task.pairs)
        return constants_of(self.decoder, ablation, task.pairs, lambda: [self.budget.spend(summed)])

    def _evaluate(self, task: Task, circuits: list[Tensor], ablation: Ablation, **options: Any) -> Evaluation:
        run = partial(evaluate, self.decoder, task.pairs, task.metric, circuits, **options)
        constants = self._constants(task, ablation)
        return self.budget.spend(lambda memory: run(constants=constants, memory=memory))

    @isolated
    def _task(self, pairs: Sequence[OwnPair], metric: MetricName, doubt_ids: bool) -> Task:
        known = [name for name in CHOICES["metric"] if name != "tsld"]  # which needs a study's target tokens
        if not callable(metric) and metric not in known:
            raise InputError(f"Unknown metric {metric!r}. Use {', '.join(known)}, or a function of the logits.")
        if not pairs:
            raise InputError("There are no pairs.")
        examples = [pair.example(self.tokenizer, self.decoder.config, metric, self.bos) for pair in pairs]
        if doubt_ids and metric in ANSWERED:
            self.budget.spend(lambda memory: check_ids(self.decoder, self.tokenizer, pairs, examples, memory))
        return task_of(self.decoder, examples, metric)

    def _start(self, prompt: Prompt, steering: Steering | None, room: int) -> tuple[Cache, Tensor, list[Slots]]:
        cache, tokens = Cache(self.decoder, self.budget.size), self._tokens(prompt, room)
        if steering:
            return cache, *steering.references.apply(cache, [tokens], [[steering.dose]])
        return cache, *cache.extend([[Branch(tokens)]])
