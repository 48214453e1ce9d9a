"""Whether a model's answer is right: open answers against their aliases, multiple choice by option."""

import re
import string
import unicodedata
from collections.abc import Callable, Sequence

from cmc.study.choosing import chosen_option
from cmc.study.matching import word_match
from cmc.study.questions import LETTERS, Question
from cmc.study.replies import remove_thinking

__all__ = ["GRADERS", "LETTERS", "chosen_option", "grade"]

_OPTION_LABEL = re.compile(r"\(([A-Z])\)|\\text(?:bf)?\{\(?([A-Z])\)? ?\}")


def substring_match(answer: str, alias: str) -> bool:
    """PopQA's official rule, which finds "pol" in "police"."""
    return any(spelling in answer for spelling in (alias, alias.lower(), alias.capitalize()))


def exact_match(answer: str, alias: str) -> bool:
    """NQ-Open's official rule: equal but for case, ASCII punctuation, articles and spacing."""

    def essentials(text: str) -> list[str]:
        text = unicodedata.normalize("NFD", text).lower().translate(str.maketrans("", "", string.punctuation))
        return re.sub(r"\b(?:an?|the)\b", " ", text).split()

    return essentials(answer) == essentials(alias)


GRADERS: dict[str, Callable[[str, str], bool]] = {
    "word": word_match,
    "substring": substring_match,
    "exact": exact_match,
}


def grade(question: Question, answer: str, grader: str) -> bool:
    """Whether the answer is right. `grader` is a key of GRADERS, and applies to open questions only."""
    if question.choices:
        option = chosen_option(answer, question.choices)
        return option is not None and LETTERS[option] in question.answers
    visible_answer = remove_thinking(answer)
    if visible_answer is None:
        return False
    if grader != "word":
        return any(GRADERS[grader](visible_answer, alias) for alias in question.answers)
    if letters := _parse_option_labels(question.answers):
        option = chosen_option(visible_answer, [f"({letter})" for letter in LETTERS])
        return option is not None and LETTERS[option] in letters
    # The aliases are passed together, since "Mumbai or Bombay" is no hedge if both are right.
    return word_match(visible_answer, *question.answers)


def _parse_option_labels(aliases: Sequence[str]) -> list[str]:
    """Return the letters of aliases such as "(B)" or `\\text{B}`, or [] if any alias has another form."""
    labels = [_OPTION_LABEL.fullmatch(alias) for alias in aliases]
    return [label[1] or label[2] for label in labels if label] if all(labels) else []
