"""A question, and the seeded sample and fit/test split of a list of them."""

import hashlib
import random
import string
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, TypeVar

from cmc.study.grouping import normalize_text

Split = Literal["fit", "test"]
T = TypeVar("T")
LETTERS = string.ascii_uppercase  # the labels of a question's options


@dataclass(frozen=True)
class Question:
    """An open question, or a multiple-choice one if it has `choices`."""

    text: str
    answers: tuple[str, ...]  # every accepted alias, the canonical one first; for multiple choice, the letter
    choices: tuple[str, ...] = ()
    relation: str = ""  # what is asked about the subject, where the file says (PopQA's `prop`)
    source: str = ""  # where it was read, for messages: "questions.csv, line 12"
    given: str | None = None  # an answer that stands as the model's own, so that none is generated
    correct: bool | None = None  # its grade, so that no grader runs
    context: str = ""  # the passage that the prompt shows before the question
    stored_split: Split | None = field(default=None, compare=False)  # its side in a stored run, which overrides the key

    @property
    def key(self) -> str:
        """Shared by questions whose passage and text differ only in case, spacing or punctuation.

        An open question's key equals `legacy_key` if its only punctuation is a final "?". A multiple-choice question's
        key includes the right option, because many share a stem such as "Which statement is true?".
        """
        key = normalize_text(f"{self.context} {self.text}") + "?"
        option_by_letter = dict(zip(LETTERS, self.choices, strict=False))
        if self.answers and self.answers[0] in option_by_letter:
            key += normalize_text(option_by_letter[self.answers[0]])
        return key

    @property
    def legacy_key(self) -> str:
        """The key that decided the split and the fingerprints of a run without `Settings.split_version`."""
        return " ".join(self.text.casefold().split())

    @property
    def split(self) -> Split:
        return self.split_by(None)

    def split_by(self, seed: int | None) -> Split:
        """Decided by the key alone, so near duplicates never land on both sides."""
        return self.stored_split or compute_split(self.key, seed)

    def with_split(self, seed: int | None, split_version: int | None) -> "Question":
        """Return a copy whose side is fixed to the one that a run with these settings gives it."""
        key = self.key if split_version else self.legacy_key
        return replace(self, stored_split=compute_split(key, seed))


def compute_split(key: str, seed: int | None) -> Split:
    salted = f"{seed}\n{key}" if seed else key
    return "test" if hashlib.sha256(salted.encode()).digest()[0] % 2 else "fit"


def sample(rows: Sequence[T], limit: int | None, seed: int) -> list[T]:
    """A seeded random sample in file order. For one seed, a larger sample contains a smaller one."""
    order = array("L", range(len(rows)))  # a list of millions of numbers would be five times as large
    random.Random(seed).shuffle(order)
    return [rows[index] for index in sorted(order[:limit])]
