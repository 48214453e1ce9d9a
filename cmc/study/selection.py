"""Choose the pairs that a circuit is discovered on, and those that it is checked on."""

import random
from collections.abc import Sequence
from dataclasses import replace

from cmc.engine.intervals import MIN_SAMPLES
from cmc.engine.pairs import Pair
from cmc.engine.task import Example
from cmc.errors import InputError
from cmc.results.pairs import Selection
from cmc.study.buckets import bucket, default_tau
from cmc.study.elicit import Interview
from cmc.study.length_matching import select_length_matched
from cmc.study.records import Record
from cmc.study.settings import Settings


def fit_and_test(records: Sequence[Record], settings: Settings) -> tuple[list[Record], list[Record]]:
    """The paper's protocol has no split: it discovers on everything and holds nothing out."""
    if settings.protocol == "paper":
        return list(records), []
    return [r for r in records if r.split == "fit"], [r for r in records if r.split == "test"]


def tau_of(records: Sequence[Record], settings: Settings) -> float:
    return default_tau(fit_and_test(records, settings)[0]) if settings.tau is None else settings.tau


def select(records: Sequence[Record], interview: Interview, settings: Settings) -> Selection:
    selection = _select(records, interview, settings)
    if not selection.discovery:
        fit, _ = fit_and_test(records, settings)
        raise InputError(f"{_why_empty(fit, tau_of(records, settings), settings)} The records are kept.")
    return selection


def has_opposite(settings: Settings) -> bool:
    return settings.has_questions and settings.task == "confidence" and settings.bucket != 3


def select_opposite(records: Sequence[Record], interview: Interview, settings: Settings) -> Selection:
    """The pairs of bucket 2 for a run on bucket 1, and the other way round. Their gaps have the other sign.

    A split with only a few has none, because those few would decide r and fill half of a ranking's training.
    """
    found = _select(records, interview, replace(settings, bucket=3 - settings.bucket))
    return Selection(*(part if len(part) >= MIN_SAMPLES else [] for part in (found.discovery, found.held_out)))


def _select(records: Sequence[Record], interview: Interview, settings: Settings) -> Selection:
    tau = tau_of(records, settings)

    def examples(split: list[Record]) -> list[Example]:
        rng = random.Random(settings.seed)
        rng.shuffle(split)
        is_retrieval = settings.task == "retrieval"
        chosen = [record for record in split if is_retrieval or bucket(record, tau) == settings.bucket]
        if settings.protocol != "paper":  # one pair per question, so that resampling pairs is resampling questions
            chosen = list({record.asked.key: record for record in chosen}.values())
        if is_retrieval:
            return _retrieval(chosen, interview)[: settings.max_pairs]
        if not settings.matches_lengths:
            return [injection(record, record.injected or "", interview) for record in chosen[: settings.max_pairs]]
        candidates = [injection(record, record.injected or "", interview) for record in chosen]
        return select_length_matched(candidates, settings.max_pairs)

    return Selection(*map(examples, fit_and_test(records, settings)))


def injection(record: Record, injected: str, interview: Interview) -> Example:
    clean, corrupt = (interview.second(record.asked, text) for text in (record.answer, injected))
    return Example(Pair(clean, corrupt, record.source), *interview.targets)


def _retrieval(records: Sequence[Record], interview: Interview) -> list[Example]:
    """Each rightly answered question against the next of its relation whose answer starts differently."""
    known = [record for record in records if record.correct and record.relation]
    answers = [interview.tokenizer.continuation(record.generation)[:1] for record in known]
    examples = []
    for at, clean in enumerate(known):
        for other in (*range(at + 1, len(known)), *range(at)):
            if known[other].relation == clean.relation and answers[other] != answers[at]:
                pair = Pair(interview.first(clean.asked), interview.first(known[other].asked), clean.source)
                examples.append(Example(pair, answers[at], answers[other]))
                break
    return examples


def _why_empty(fit: Sequence[Record], tau: float, settings: Settings) -> str:
    if settings.task == "retrieval":
        return (
            "A retrieval circuit needs two rightly answered fit questions of one relation with different answers. "
            "Use more questions, from a dataset with a relation column such as PopQA."
        )
    changes = [record.dtsld for record in fit if record.dtsld is not None]
    if not changes:
        return (
            f"None of the {len(fit)} question(s) in the fit split has a wrong answer to replace, so there is no pair "
            "to score. Use more questions (--limit) or harder ones (--dataset)."
        )
    if bucket_size := sum(bucket(record, tau) == settings.bucket for record in fit):
        return (
            f"None of the {bucket_size:,} pair(s) in bucket {settings.bucket} has answers of equal token length or can "
            "be matched with a pair of the opposite length difference, so their scores would partly measure length. "
            "Use more questions (--limit), or accept that with --lengths any."
        )
    return (
        f"Bucket {settings.bucket} is empty: dTSLD on the fit split's {len(changes)} wrong answer(s) runs from "
        f"{min(changes):.3g} to {max(changes):.3g}, and tau is {tau:.3g}. Lower --tau, or use more questions (--limit)."
    )
