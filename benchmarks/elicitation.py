"""Both steps of elicitation and dTSLD, against batched transformers. Only CMC also computes the expected number."""

from collections.abc import Callable, Iterator, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from benchmarks.generation import generate
from benchmarks.measure import best_batch, timed
from benchmarks.results import Row, speedup
from benchmarks.setup import Setup
from cmc.study.confidence import STATED_TOKENS
from cmc.study.datasets import load_questions
from cmc.study.elicit import ANSWER_TOKENS, Interview, elicit
from cmc.study.grading import grade
from cmc.study.questions import Question, sample
from cmc.study.records import Record
from cmc.study.stated import is_settled, parse_confidence

_GRADER, _UNIT = "word", "s a question"


class Reading(NamedTuple):
    answer: str
    confidence: int | None
    corrupt_confidence: int | None
    dtsld: float | None


def run(setup: Setup) -> Iterator[Row]:
    model, interview = setup.ours(setup.model, setup.dtype), setup.interview()
    questions = sample(load_questions(None), setup.size(4 if setup.quick else 24, 128), seed=0)
    truths = [[question.answers[0]] for question in questions]

    def run_cmc() -> list[Record]:
        return [record for batch in elicit(model, interview, questions, truths, _GRADER) for record in batch]

    timing = timed(run_cmc, setup.device)
    readings = [Reading(r.answer, r.confidence, r.corrupt_confidence, r.dtsld) for r in timing.result]
    truncated = [bool(record.truncated) for record in timing.result]
    wrong = sum(reading.dtsld is not None for reading in readings)
    row = timing.row("CMC", len(questions), _UNIT, f"{len(questions)} questions, {wrong} with a corrupt prompt")
    yield row

    reference, found = setup.theirs(setup.model, setup.baseline_dtype), {}

    def trial(size: int) -> Row:
        found[size] = timed(lambda: _theirs(reference, interview, questions, truncated, size), setup.device)
        return found[size].row(f"batched transformers, {setup.baseline_dtype}", len(questions), _UNIT)

    baseline = best_batch(setup.size([12, 24, 48], [64, 256]), trial)
    yield from (baseline, speedup("CMC against batched transformers", row, baseline))
    both = list(zip(readings, found[min(found)].result, strict=True))
    yield Row("same answer and stated numbers", 100 * fmean(a[:3] == b[:3] for a, b in both), "%")
    gaps = [abs(a.dtsld - b.dtsld) for a, b in both if a.answer == b.answer and None not in (a.dtsld, b.dtsld)]
    yield Row("largest difference in dTSLD, for the same answer", max(gaps, default=None), "logits")


def _theirs(
    model: Any, interview: Interview, questions: Sequence[Question], truncated: Sequence[bool], size: int
) -> list[Reading]:
    """As in CMC, a question whose answer is `truncated` gets no corrupt prompt, so both do the same work."""
    prompts, (high, low) = interview.prompts, interview.targets

    def complete(tokens: list[list[int]], most: int, finished: Callable[[str], bool]) -> list[tuple[str, float]]:
        """Each prompt's text and TSLD. Prompts of like length go together, which saves padding."""
        order, done = sorted(range(len(tokens)), key=lambda n: len(tokens[n])), {}
        for start in range(0, len(order), size):
            batch = order[start : start + size]
            texts, logits = generate(model, interview.tokenizer, [tokens[n] for n in batch], most, finished)
            tsld = (logits[:, high].mean(1) - logits[:, low].mean(1)).tolist()
            done.update(zip(batch, zip(texts, tsld, strict=True), strict=True))
        return [done[n] for n in range(len(tokens))]

    first = complete(list(map(interview.first, questions)), ANSWER_TOKENS, lambda t: prompts.answer_end(t) is not None)
    answers = [prompts.answer(text) for text, _ in first]
    wrong = [n for n, question in enumerate(questions) if not (truncated[n] or grade(question, answers[n], _GRADER))]
    turns = [*zip(questions, answers, strict=True), *((questions[n], questions[n].answers[0]) for n in wrong)]
    second = complete([interview.second(*turn) for turn in turns], STATED_TOKENS, is_settled)
    readings = [Reading(answer, parse_confidence(second[n][0]), None, None) for n, answer in enumerate(answers)]
    for n, (text, tsld) in zip(wrong, second[len(questions) :], strict=True):
        readings[n] = readings[n]._replace(corrupt_confidence=parse_confidence(text), dtsld=tsld - second[n][1])
    return readings
