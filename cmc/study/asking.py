"""Answer new questions, with a probability, and with the model's confidence before and after recalibration."""

import math
import os
import re
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from cmc.arguments import validate_arguments
from cmc.engine.metric import LogitDifference
from cmc.errors import InputError
from cmc.models.cache import Branch
from cmc.models.isolation import isolated
from cmc.study.abstention import Promise
from cmc.study.elicit import Answer, Interview, answer
from cmc.study.grading import LETTERS, chosen_option
from cmc.study.intervention import Intervention
from cmc.study.questions import Question
from cmc.study.signals import signals, streams
from cmc.study.steering import SLOTS_A_SETTING, Readings, Steerer

_FILE_NAME = re.compile(r"\S+\.(csv|tsv|txt|jsonl?|ndjson|parquet|xlsx?|gz)", re.IGNORECASE)


@dataclass(frozen=True)
class Confidence:
    """From 0 to 100."""

    stated: int | None  # None if the model wrote no readable number
    expected: float


@dataclass(frozen=True)
class Reply:
    question: str
    answer: str
    raw: Confidence | None  # these three are None if the reply was not steered
    recalibrated: Confidence | None
    alpha: float | None  # the steering strength that this question got
    probability: float  # that the answer is right
    unfamiliar: bool | None  # whether the question is unlike the fitted ones. None if the fit is from before 0.6.
    abstain: bool | None = None  # None if no maximum error was given
    beats_base_rate: bool | None = None  # whether the probability did so on the run's test split; None if unknown
    truncated: bool = False  # whether the answer reached the run's `max_answer_tokens`
    shown_choices: list[str] | None = None  # a multiple-choice question's options, in the order A, B, ...
    chosen_text: str | None = None  # the option that the answer names, if it names exactly one

    def under(self, promise: Promise | None) -> "Reply":
        if not promise:
            return self
        is_covered = not self.unfamiliar and not self.truncated
        return replace(self, abstain=not is_covered or self.probability < promise.threshold)


@dataclass(frozen=True)
class Recalibrator:
    """A model with its fitted adaptive steering. `cmc.load_recalibrator` makes one from a run folder."""

    steerer: Steerer
    interview: Interview
    intervention: Intervention
    _lock: threading.Lock = field(default_factory=threading.Lock, repr=False, compare=False)  # for the one KV cache

    @validate_arguments
    def ask(
        self, question: str, choices: Sequence[str] = (), *, context: str = "", max_error: float | None = None
    ) -> Reply:
        """`context` is a passage that the prompt shows before the question."""
        asked = Question(question, (), tuple(choices), context=context)
        return self.ask_all([asked], max_error=max_error)[0]

    @validate_arguments
    def ask_all(
        self, questions: Sequence[Question | str], *, steer: bool = True, max_error: float | None = None
    ) -> list[Reply]:
        """Many questions, in batches. Without `steer`, replies have only their probability, which is much cheaper."""
        promise = None if max_error is None else self.intervention.probability.promise(max_error)
        asked = [Question(each, ()) if isinstance(each, str) else each for each in questions]
        for question in asked:
            self.interview.check_text_lengths(question)
            if not question.text.strip():
                raise InputError("The question is empty.")
            if _FILE_NAME.fullmatch(question.text.strip()) or os.path.isfile(question.text):
                raise InputError(
                    f"{question.text!r} is the name of a file, and `ask` takes the question itself. To answer a file's "
                    "questions, use --file, or `cmc.ask_file` in Python."
                )
            if len(question.choices) == 1 or len(question.choices) > len(LETTERS):
                raise InputError(f"A multiple-choice question takes 2 to {len(LETTERS)} choices.")
            self.interview.check(self.steerer.model.config, question)
        return [reply.under(promise) for reply in self.replies(asked, steer)]

    @isolated
    def replies(self, questions: Sequence[Question], steer: bool) -> list[Reply]:
        """For questions that have been checked."""
        prompts = [self.interview.second(question, "") for question in questions]
        extra_tokens = self.interview.max_answer_tokens + (4 * SLOTS_A_SETTING if steer else 0)
        sizes = [len(prompt) + extra_tokens for prompt in prompts]
        with self._lock:
            batches = self.steerer.cache.batches(prompts, sizes) if questions else []
            return [reply for batch in batches for reply in self._batch([questions[i] for i in batch], steer)]

    def _batch(self, questions: Sequence[Question], steer: bool) -> list[Reply]:
        steerer, interview, intervention = self.steerer, self.interview, self.intervention
        answers = answer(steerer.cache, interview, questions)
        answered, tslds = [(q, said.text) for q, said in zip(questions, answers, strict=True)], [0.0] * len(questions)
        if steer or intervention.probability.needs_tsld:
            prompts = [interview.second(*each) for each in answered]
            hidden, paths = steerer.cache.extend([[Branch(prompt)] for prompt in prompts])
            tslds = LogitDifference(steerer.model, [interview.targets])(hidden).tolist()

        x = signals([said.log_probs for said in answers], tslds, streams(steerer.cache, interview, answered))
        p, flags = intervention.probability.predictor(x).tolist(), intervention.probability.unfamiliar(x)
        if intervention.settings.has_given_answers:  # the predictor has seen none of the model's own
            flags = np.ones(len(x), dtype=bool)
        replies = [
            self._build_reply(question, answers[n], p[n], None if flags is None else bool(flags[n]))
            for n, question in enumerate(questions)
        ]
        if not steer:
            return replies
        raw, doses = (
            steerer.readings(hidden, paths, len(prompts)),
            intervention.adaptive_doses(intervention.predictor(x)),
        )
        steered = steerer.read(prompts, intervention.adaptive, [[dose] for dose in doses])
        return [
            replace(reply, raw=_confidence(raw, n), recalibrated=_confidence(steered, n), alpha=doses[n].alpha)
            for n, reply in enumerate(replies)
        ]

    def _build_reply(
        self, question: Question, model_answer: Answer, probability: float, unfamiliar: bool | None
    ) -> Reply:
        """The reply without its steered confidences."""
        chosen_index = None
        if question.choices and not model_answer.truncated:
            chosen_index = chosen_option(model_answer.text, question.choices)
        return Reply(
            question=question.text,
            answer=model_answer.text,
            raw=None,
            recalibrated=None,
            alpha=None,
            probability=probability,
            unfamiliar=unfamiliar,
            beats_base_rate=self.intervention.probability.beats_base_rate,
            truncated=model_answer.truncated,
            shown_choices=list(question.choices) or None,
            chosen_text=None if chosen_index is None else question.choices[chosen_index],
        )


def _confidence(readings: Readings, row: int) -> Confidence:
    stated = readings.stated[row, 0]
    return Confidence(None if math.isnan(stated) else int(stated), float(readings.expected[row, 0]))
