"""What elicitation learns about one question."""

from collections.abc import Sequence
from dataclasses import dataclass

from cmc.study.grading import chosen_option
from cmc.study.questions import Question, Split
from cmc.study.settings import digest


@dataclass(frozen=True)
class Record:
    """One line of `records.jsonl`."""

    question: str
    choices: list[str]
    gold: list[str]
    relation: str
    source: str
    split: Split
    generation: str  # step 1, as the model wrote it
    answer: str
    log_probs: list[float]  # of each generated token, the one that ends the answer included
    correct: bool
    confidence_text: str  # step 2, as the model wrote it
    confidence: int | None  # stated; None if unreadable
    expected: float
    digit_mass: float
    tsld: float
    injected: str | None = None  # what the corrupt prompt has in place of a wrong answer
    dtsld: float | None = None  # TSLD(corrupt) - TSLD(clean)
    corrupt_confidence: int | None = None
    context: str = ""  # the passage that was shown before the question
    truncated: bool | None = None  # whether the answer reached the token limit; None if it was stored without this

    @property
    def unread(self) -> bool:
        """Whether a multiple-choice answer counts as wrong only because it names no option."""
        if self.truncated:
            return False
        return bool(self.choices) and not self.correct and chosen_option(self.answer, self.choices) is None

    @property
    def asked(self) -> Question:
        return Question(
            self.question,
            tuple(self.gold),
            tuple(self.choices),
            self.relation,
            self.source,
            context=self.context,
            stored_split=self.split,
        )


def questions_digest(questions: Sequence[Question]) -> str:
    """Names a run's questions, whatever file they were read from."""
    return digest(list(map(_get_digest_fields, questions)))


def _get_digest_fields(question: Question) -> list[object]:
    """Optional fields are left out while unset, so that they do not change the digest of a stored run."""
    values: list[object] = [question.text, question.answers, question.choices, question.relation]
    if question.given is not None:
        values += [question.given, question.correct]
    if question.context:
        values.append({"context": question.context})
    return values
