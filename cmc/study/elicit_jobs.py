"""Elicit a run's questions a chunk at a time, and check the records of an earlier release against today's."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from statistics import fmean

import numpy as np

from cmc.api import Model
from cmc.errors import InputError
from cmc.models.cache import Cache
from cmc.study.elicit import Interview, elicit
from cmc.study.grading import grade
from cmc.study.injections import injections
from cmc.study.questions import Question, sample
from cmc.study.records import Record
from cmc.study.settings import ElicitSettings
from cmc.study.signals import streams
from cmc.study.work import Work

_FIRST_CHUNK = 8  # small, so that a prompt that does not work shows at once
_REREAD, _MOST_DRIFT = 16, 1  # how many records are read again, and by how many points their confidence may differ

Asked = tuple[Question, list[str], int]  # with its injections, and its cost in tokens
Chunk = tuple[list[Record], np.ndarray]  # with their `streams`, which cost two tokens each while the prompts are cached


def elicit_chunks(
    model: Model, work: Work, settings: ElicitSettings, questions: Sequence[Question], done: int
) -> Iterator[Chunk]:
    """For all but the first `done` questions. Every question is checked before any is asked."""
    interview = Interview.of(model.tokenizer, settings)
    for question in questions:
        interview.check_text_lengths(question)
    questions = [question.with_split(settings.split_seed, settings.split_version) for question in questions]
    injected = injections(questions, settings.inject, model.tokenizer, settings.seed, settings.split_seed)
    asked = [
        (question, texts, interview.check(model.checkpoint.config, question, texts))
        for question, texts in zip(questions, injected, strict=True)
    ]
    return work("Eliciting", partial(_ask, settings=settings), asked[done:], lambda each: each[2], _FIRST_CHUNK)


def count_outdated_grades(records: Sequence[Record], grader: str) -> int:
    """Count the records that today's grader disagrees with. Only those without `truncated` can be so."""
    if grader == "file":
        return 0
    earlier_records = (record for record in records if record.truncated is None)
    return sum(record.correct != grade(record.asked, record.answer, grader) for record in earlier_records)


def check_grades(records: Sequence[Record], grader: str, run: str) -> None:
    """Refuse the records of an earlier release if today's grader disagrees with them."""
    if changed := count_outdated_grades(records, grader):
        raise InputError(
            f"{run} was graded by an earlier release, and {changed:,} of its grades would now differ. Its "
            f"results stay as they are. For today's: add --from {run}, and give --out another folder."
        )


def check_readout(work: Work, settings: ElicitSettings, records: Sequence[Record], run: str) -> None:
    """The baselines are the stored confidences, so a change in how they are read would be credited to steering."""
    drifts = work("Checking the records", partial(_drifts, settings=settings), sample(records, _REREAD, 0), lambda _: 1)
    if (drift := fmean(chain(*drifts))) > _MOST_DRIFT:
        raise InputError(
            f"{run} was made by an earlier release, whose expected confidences are {drift:.0f} points from "
            f"today's on average. Use `run --from {run} --out NEW`."
        )


def _ask(model: Model, asked: Sequence[Asked], settings: ElicitSettings) -> Chunk:
    (questions, injected, _), interview = zip(*asked, strict=True), Interview.of(model.tokenizer, settings)
    grader, cache, records, probed = settings.grader, Cache(model.decoder, model.budget.size), [], []
    for batch in elicit(model.decoder, interview, questions, injected, grader, None, settings.split_seed, cache):
        records += batch
        probed.append(streams(cache, interview, [(record.asked, record.answer) for record in batch]))
    return records, np.vstack(probed)


def _drifts(model: Model, records: Sequence[Record], settings: ElicitSettings) -> list[float]:
    asked = [(replace(record.asked, given=record.answer, correct=True), list[str](), 0) for record in records]
    again, _ = _ask(model, asked, settings)
    return [abs(new.expected - old.expected) for new, old in zip(again, records, strict=True)]
