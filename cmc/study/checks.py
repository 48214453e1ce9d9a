"""Circuit curves and component ablations on one set of a run's pairs."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from cmc.api import Model
from cmc.engine.ablation import Ablation, constants_of, sums
from cmc.engine.effects import Positions, effects
from cmc.engine.mib import build_mib_circuits, compute_mib_summary, orient_scores
from cmc.engine.pairs import Constants, Pair, as_run
from cmc.engine.task import Example
from cmc.engine.validation import (
    TOP,
    Ends,
    Level,
    ablation_sets,
    size,
    summarise_effects,
    top_circuits,
    units,
    without,
)
from cmc.errors import InputError
from cmc.results.attribution import AttributionResult
from cmc.results.serial import as_dict
from cmc.results.validation import Ablations, Circuits, CurvePoint, StoredPoint
from cmc.study.discovery import evaluated
from cmc.study.tasks import pairs_of, task_of
from cmc.study.work import Work

_SAMPLE = 8  # pairs, on which a model must give a run's metric
_FLOAT32_SLACK, _HALF_SLACK = 1e-3, 0.05  # as shares of the metric's size


@dataclass(frozen=True)
class PairSet:
    """The pairs that a circuit is checked on."""

    label: str
    examples: list[Example]
    opposite: list[Example]  # whose gaps have the other sign


def stand_ins(work: Work, ablation: Ablation, model: Model, metric: str, examples: list[Example]) -> Constants | None:
    pairs = pairs_of(examples, metric)
    return constants_of(model.decoder, ablation, pairs, lambda: work("Means", _sums, pairs, lambda p: len(p.clean)))


def top(found: AttributionResult, ks: Sequence[int], level: Level, greedy: bool = False) -> list[Tensor]:
    """The run's circuits of these sizes, by the scores' magnitudes."""
    scores = found.scores if level == "edge" else found.node_scores
    return top_circuits(found.graph, scores.abs(), ks, greedy, level)


def _build_ranked_mib_circuits(attribution: AttributionResult, level: Level) -> list[Tensor]:
    """Return MIB's circuits by signed score, followed by those by magnitude."""
    scores = attribution.scores
    if level == "node":
        input_score = attribution.estimates[:1].sum(1)
        scores = torch.cat([input_score, attribution.node_scores])
    mean_gap = attribution.summary.clean - attribution.summary.corrupt
    signed_circuits = build_mib_circuits(attribution.graph, orient_scores(scores, mean_gap), level)
    return signed_circuits + build_mib_circuits(attribution.graph, scores.abs(), level)


def curves(
    work: Work,
    pairs: PairSet,
    found: AttributionResult,
    circuits: list[Tensor],
    random_circuits: int = 0,
    with_mib: bool = False,
    level: Level = "edge",
    constants: Constants | None = None,
) -> Circuits:
    """Each circuit beside random ones of its size, and MIB's summaries of the scores."""
    graph, generator, count = found.graph, torch.Generator().manual_seed(found.settings.seed), len(circuits)
    ks, shape = [size(kept, level) for kept in circuits], graph.shape if level == "edge" else [units(graph, level)]
    for _ in range(random_circuits):
        circuits = circuits + top_circuits(graph, torch.rand(shape, generator=generator), ks, level=level)
    mib = _build_ranked_mib_circuits(found, level) if with_mib else []

    def run(label: str, examples: list[Example], kept: list[Tensor], opposite: Ends | None) -> tuple[Ends, Tensor]:
        values = evaluated(work, f"Circuits, {label}", found.settings.metric_name, examples, kept, constants)
        keys = (pair.key for pair in pairs_of(examples, found.settings.metric_name))
        return Ends(values.clean, values.corrupt, keys, opposite), values.circuits

    others, on_others = None, torch.empty(len(circuits), 0)
    if pairs.opposite and not constants:
        others, on_others = run(f"{pairs.label}, opposite", pairs.opposite, circuits, None)
    both = [side for kept in circuits for side in (kept, without(kept, level))]
    ends, values = run(pairs.label, pairs.examples, both + mib, others)
    points = [
        as_dict(ends.point(graph, kept, values[2 * n], values[2 * n + 1], on_others[n], level))
        for n, kept in enumerate(circuits)
    ]
    return Circuits(
        pairs=len(pairs.examples),
        distinct=ends.bootstrap.distinct,
        opposite_pairs=len(others.keys) if others else 0,
        clean=ends.clean.mean(),
        corrupt=ends.corrupt.mean(),
        curve=[CurvePoint(**point) for point in points[:count]],
        random_curves=[[StoredPoint(**p) for p in points[n * count :][:count]] for n in range(1, random_circuits + 1)],
        mib=compute_mib_summary(ends, *values[len(both) :].chunk(2)) if mib else None,
        notes=ends.caveats("ablated" if constants else "corrupt"),
    )


def ablations(
    work: Work, pairs: PairSet, found: AttributionResult, positions: Positions, constants: Constants | None
) -> Ablations:
    """The effect of every component, and of the top ones together."""
    ablation_masks = ablation_sets(found.graph, list(found.components))
    metric_name = found.settings.metric_name

    def measure_changes(label: str, masks: Tensor, patched: Positions) -> Tensor:
        def count_tokens(example: Example) -> float:
            (pair,) = as_run([example.pair], constants)
            tokens_per_ablation = 1 if patched == "last" else pair.span / 2
            return pair.prefix + 2 * pair.span + len(masks) * tokens_per_ablation

        job = partial(_ablate, metric=metric_name, sets=masks, positions=patched, constants=constants)
        return torch.cat(list(work(f"{label}, {pairs.label}", job, pairs.examples, count_tokens)), dim=1)

    changes = measure_changes("Effects", ablation_masks, positions)
    all_position_changes = None
    if positions == "last" and not constants:
        top_count = min(TOP, len(found.components))
        all_position_changes = measure_changes("Effects at all positions", ablation_masks[:top_count], "all")
    keys = (pair.key for pair in pairs_of(pairs.examples, metric_name))
    return Ablations(*summarise_effects(found.components, changes, keys, all_position_changes))


def check_same_model(model: Model, found: AttributionResult, examples: Sequence[Example]) -> None:
    """For a run whose model had no files to compare: refuse one that does not give the run's metric on its pairs."""
    if model.graph == found.graph:
        for example in examples[:_SAMPLE]:
            example.pair.check(model.checkpoint.config)
        now = model.attribute(task_of(model.decoder, examples[:_SAMPLE], found.settings.metric_name), steps=1)
        theirs, ours = (torch.stack([each.clean, each.corrupt])[:, :_SAMPLE] for each in (found, now))
        if (ours - theirs).norm() <= (_FLOAT32_SLACK if model.dtype == "float32" else _HALF_SLACK) * theirs.norm():
            return
    raise InputError(f"{model.name} does not give this run's metric on its pairs, so it is not the run's model.")


def _ablate(
    model: Model,
    examples: Sequence[Example],
    metric: str,
    sets: Tensor,
    positions: Positions,
    constants: Constants | None,
) -> Tensor:
    task, memory = task_of(model.decoder, examples, metric), model.budget.size
    return effects(
        model.decoder, task.pairs, task.metric, sets, positions=positions, constants=constants, memory=memory
    )


def _sums(model: Model, pairs: Sequence[Pair]) -> tuple[Tensor, ...]:
    return tuple(sums(model.decoder, pairs, model.budget.size))
