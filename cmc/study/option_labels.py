"""Multiple-choice options that are written with their labels: in a list of options, or at the end of the question."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from cmc.study.questions import LETTERS
from cmc.study.rows import Layout

# "(A)", "A)", "A:", "A." or "1)". A full stop is not part of a label in "A.D. 79" or "1.5", nor a colon in "1:30".
_LEADING_LABEL = re.compile(
    r"[(\[\uff08]?([A-Za-z]|\d\d?)(?: ?[)\]\uff09]\.?|[.:](?=\s)|(?<!\d)[.:\uff0e\u3001](?![A-Za-z]\.))\s*"
)
_RATIO = re.compile(r"\d+: *\d")
_BRACKETED_LABEL = re.compile(r"[(\[\uff08]?\w\w? ?[)\]\uff09]")
_LETTER_KEY = re.compile(r"\(?([A-Za-z])[).]?")
_LABEL_SEQUENCES = (LETTERS, LETTERS.lower(), [str(number + 1) for number in range(len(LETTERS))])
_LABEL_FORMATS = ("({})", "{})", "{}. ", "{}: ", "[{}]")
_OPTIONS_HEADING = re.compile(r"(?:\A|(?<=\s))(?:options|(?:answer )?choices):\Z", re.IGNORECASE)
_ANSWER_CUE = re.compile(r"\n\s*answer:\Z", re.IGNORECASE)
_MAX_OPTIONS_LENGTH = 20_000  # characters at the end of a question that are searched for options


@dataclass(frozen=True)
class EmbeddedOptions:
    stem: str  # the question without its options
    texts: list[str]


def split_labels(options: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return (labels, texts). `labels` is empty unless they are A, B, ... or 1, 2, ... and the texts are distinct."""
    labels = []
    texts = []
    for option in options:
        match = _LEADING_LABEL.match(option)
        if not match or match.end() == len(option) or _RATIO.match(option):
            return [], list(options)
        labels.append(match[1])
        texts.append(option[match.end() :])
    is_sequence = any(labels == list(sequence[: len(labels)]) for sequence in _LABEL_SEQUENCES)
    if len(labels) < 2 or not is_sequence or len(set(texts)) < len(texts):
        return [], list(options)
    return labels, texts


def remove_unordered_labels(options: Sequence[str]) -> list[str]:
    """Return the texts of `options`. Labels such as "B)" may be in any order, but "B." may be an initial."""
    ordered_options = list(options)
    if all(map(_BRACKETED_LABEL.match, options)):
        ordered_options.sort()
    _, texts = split_labels(ordered_options)
    return [texts[ordered_options.index(option)] for option in options]


def read_embedded_options(text: str, answers: Sequence[str], layout: Layout) -> EmbeddedOptions | None:
    """Return the options at the end of the question `text`, unless `answers` show that it is an open question."""
    if len(answers) > 1 or layout.roles["answer_text"] or layout.roles["answer_list"]:
        return None
    embedded = _find_embedded_options(text)
    if not answers or layout.roles["answer_from_0"] or layout.roles["answer_from_1"]:
        return embedded
    if _LETTER_KEY.fullmatch(answers[0]):  # only then are (a) and (b) options, and not the parts of a problem
        return embedded or _find_embedded_options(text, LETTERS.lower())
    if embedded and remove_own_label(answers[0], embedded.texts).casefold() in map(str.casefold, embedded.texts):
        return embedded
    return None


def remove_own_label(answer: str, choices: Sequence[str]) -> str:
    """Return the text of the option that `answer` repeats with its letter, as in "(B) tin", or else `answer`."""
    label, _, text = answer.partition(" ")
    letter = _LETTER_KEY.fullmatch(label)
    if letter and answer not in choices and (letter[1].upper(), text) in zip(LETTERS, choices, strict=False):
        return text
    return answer


def _find_embedded_options(question: str, letters: str = LETTERS) -> EmbeddedOptions | None:
    """Return the options that end `question`, labelled with consecutive `letters`, one per line or all on one line."""
    tail_start = max(0, len(question) - _MAX_OPTIONS_LENGTH)
    tail = question[tail_start:]
    for label_format in _LABEL_FORMATS:
        if label_format.format(letters[1]) not in tail:
            continue
        labels = [re.escape(label_format.format(letter)) for letter in letters]
        first_labels = list(re.finditer(rf"(?:\n *|(?<=[?.:]) +){labels[0]}", tail))
        if not first_labels:
            continue
        first_label = first_labels[-1]
        texts = _split_options(_ANSWER_CUE.sub("", tail[first_label.end() :]), labels[1:])
        stem = _OPTIONS_HEADING.sub("", tail[: first_label.start()].rstrip())
        stem = (question[:tail_start] + stem).rstrip()
        if stem and len(texts) >= 2 and all(text and "\n" not in text for text in texts):
            return EmbeddedOptions(stem, texts)
    return None


def _split_options(block: str, label_patterns: Sequence[str]) -> list[str]:
    separator = r"\n *" if "\n" in block else " +"
    texts = []
    for label_pattern in label_patterns:
        parts = re.split(separator + label_pattern, block, maxsplit=1)
        if len(parts) == 1:
            break
        texts.append(parts[0].strip())
        block = parts[1]
    return [*texts, block.strip()]


def has_option_labels(question: str) -> bool:
    """Whether the labels A and B both occur near the end of `question`, in one format."""
    tail = question[-_MAX_OPTIONS_LENGTH:]
    return any(
        all(re.search(rf"\s{re.escape(label_format.format(letter))}", tail) for letter in "AB")
        for label_format in _LABEL_FORMATS
    )
