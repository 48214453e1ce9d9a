"""The distractor control: is a circuit about the truth, or only about the answer having changed?

A distractor is a wrong answer with as many tokens as the truth. It takes the truth's place in the same records.

dTSLD is compared on wrong answers of every bucket. A bucket's own records were chosen for the truth's dTSLD, so there
the truth would look special even if it were not. Circuits are compared across two halves of the discovery pairs, so
that the real pairs' own overlap is a yardstick from equally many pairs.
"""

import random
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import compress
from statistics import fmean

import numpy as np
from torch import Tensor

from cmc.engine.graph import Graph
from cmc.engine.intervals import Bootstrap, Estimate
from cmc.engine.pairs import Pair
from cmc.engine.task import Example
from cmc.engine.validation import TOP, top_circuits
from cmc.errors import InputError
from cmc.results.attribution import AttributionResult
from cmc.results.comparison import edge_overlap
from cmc.study.buckets import bucket_of
from cmc.study.discovery import evaluated, halves_of, score_halves
from cmc.study.elicit import Interview, another
from cmc.study.injections import injections
from cmc.study.records import Record
from cmc.study.selection import injection, tau_of
from cmc.study.settings import Settings
from cmc.study.work import Work

ANSWERS_A_PAIR, MOST_ANSWERS = 4, 512  # on which dTSLD is compared


@dataclass(frozen=True)
class Changes:
    """dTSLD, on a sample of the wrong answers."""

    answers: int  # distinct ones
    truth: Estimate  # the mean
    distractor: Estimate
    difference: Estimate  # truth - distractor
    specific: Estimate  # 1 - the distractor's total dTSLD in the run's bucket / the truth's, each bucketed by its own
    r: Estimate  # between the two
    r_length: Estimate  # between the truth's, and how many more tokens it has than the model's answer


@dataclass(frozen=True)
class Overlap:
    """The share of the top edges or components that two sets of scores have in common."""

    same_records: float  # truth and distractor, on all pairs
    halves: float  # the truth's two halves
    across: list[float]  # the truth's first half with the distractor's second, and the other way round
    specific: float | None  # 1 - their mean / `halves`, and at least 0


@dataclass(frozen=True)
class Control:
    dtsld: Changes
    pairs: int  # distinct ones, that the circuits are from
    k: int
    edges: Overlap | None  # None if a half has no pairs
    components: Overlap | None


def has_control(settings: Settings) -> bool:
    return not settings.pairs and (settings.task, settings.inject) == ("confidence", "truth") and settings.bucket != 3


def control(
    work: Work,
    interview: Interview,
    records: Sequence[Record],
    discovery: Sequence[Example],
    found: AttributionResult,
    max_pairs: int | None,
) -> Control | None:
    """`found` has the scores of `discovery`. None if no answer has a distractor."""
    settings, stored, k = found.settings, found.halves, found.size
    if not (matches := _matches(interview, settings, records)):
        return None
    most = min(MOST_ANSWERS, ANSWERS_A_PAIR * (max_pairs or MOST_ANSWERS))
    sample = random.Random(settings.seed).sample(matches, min(most, len(matches)))
    changes = _changes(work, sample, tau_of(records, settings), settings.bucket)

    distractors, sides = {real.key: other for _, real, other in matches}, halves_of(discovery)
    used = [example.pair.key in distractors and n < (max_pairs or n + 1) for n, example in enumerate(discovery)]
    real, real_sides = list(compress(discovery, used)), list(compress(sides, used))
    distinct = len({example.pair.key for example in real})
    if len(set(real_sides)) < 2:
        return Control(changes, distinct, k, None, None)

    def summed(label: str, examples: list[Example], sides: list[int]) -> Tensor:
        return score_halves(work, label, settings, examples, sides)[1]

    if stored is None or 2 * len(real) < len(discovery):
        truth = summed("Control, the truth", real, real_sides)
    elif rest := [n for n, is_used in enumerate(used) if not is_used]:
        left_out = [discovery[n] for n in rest], [sides[n] for n in rest]
        truth = stored - summed("Control, pairs without a distractor", *left_out)
    else:
        truth = stored
    swapped = [distractors[example.pair.key] for example in real]
    distractor = summed("Control, distractors", swapped, real_sides)
    return Control(changes, distinct, k, *overlaps(found.graph, truth, distractor, k, settings.protocol == "paper"))


def overlaps(graph: Graph, truth: Tensor, distractor: Tensor, k: int, incident: bool) -> tuple[Overlap, Overlap]:
    """Of the top k edges and of the top components, from each half's summed scores: [2, sources, destinations]."""
    scores = [*truth, *distractor, truth.sum(0), distractor.sum(0)]
    edges = [top_circuits(graph, each.abs(), [k])[0] for each in scores]
    by_component = map(graph.incident if incident else graph.outgoing, scores)
    components = [each.abs().argsort(descending=True, stable=True).argsort() < TOP for each in by_component]

    def overlap(tops: list[Tensor]) -> Overlap:
        same_records, halves, *across = (edge_overlap(tops[a], tops[b]) for a, b in ((4, 5), (0, 1), (0, 3), (1, 2)))
        return Overlap(same_records, halves, across, max(0, 1 - fmean(across) / halves) if halves else None)

    return overlap(edges), overlap(components)


def compare_changes(
    truth: np.ndarray,
    distractor: np.ndarray,
    pairs: Sequence[Pair],
    tau: float,
    bucket: int,
    keys: Sequence[Hashable] = (),
) -> Changes:
    """From each pair's dTSLD with the truth, and with a distractor. Pairs with equal `keys` are resampled together."""
    bootstrap = Bootstrap(keys or [pair.key for pair in pairs])
    ours, theirs = (bootstrap.weights @ [x * (bucket_of(x, tau) == bucket) for x in xs] for xs in (truth, distractor))
    return Changes(
        bootstrap.distinct,
        truth=bootstrap.mean(truth),
        distractor=bootstrap.mean(distractor),
        difference=bootstrap.mean(truth - distractor),
        specific=bootstrap.estimate(1 - theirs / np.where(ours == 0, np.nan, ours)),
        r=bootstrap.correlation(truth, distractor),
        r_length=bootstrap.correlation(truth, [len(pair.corrupt) - len(pair.clean) for pair in pairs]),
    )


Match = tuple[Record, Pair, Example]  # a wrong answer, with its real pair and its distractor's


def _matches(interview: Interview, settings: Settings, records: Sequence[Record]) -> list[Match]:
    matches, found = [], [list[str]()] * len(records)
    with suppress(InputError):  # no question has one
        asked = [record.asked for record in records]
        found = injections(asked, "distractor", interview.tokenizer, settings.seed, settings.split_seed)
    for record, texts in zip(records, found, strict=True):
        if record.injected is not None and (text := another(record.asked, record.answer, texts)) is not None:
            real, other = (injection(record, each, interview) for each in (record.injected, text))
            if len(real.pair.corrupt) == len(other.pair.corrupt):
                matches.append((record, real.pair, other))
    return matches


def _changes(work: Work, matches: Sequence[Match], tau: float, bucket: int) -> Changes:
    records, pairs, swapped = zip(*matches, strict=True)
    ends = evaluated(work, "Control, dTSLD", "tsld", swapped, [])
    truth, distractor = np.array([record.dtsld for record in records]), (ends.corrupt - ends.clean).double().numpy()
    return compare_changes(truth, distractor, pairs, tau, bucket, [record.asked.key for record in records])
