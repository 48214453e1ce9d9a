"""Which option a reply to a multiple-choice question chooses."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import chain

from cmc.study.matching import mentions, tidy, word_match
from cmc.study.questions import LETTERS
from cmc.study.replies import MENTION, asserts, marked_answers, remove_thinking, sentences

_OPEN, _CLOSE = r"""(?:[*(\[`$"]|\\[(\[] ?)*""", r"""(?:[*)\]}`$"]| ?\\[)\]])"""
_LEAD_IN = re.compile(r"^(?:the )?(?:correct )?(?:(?:answer|option|choice|letter)\b(?: is\b)?[:* ]*)+", re.I)
_BARE_LETTER = re.compile(rf"{_OPEN}([A-Za-z])(?:{_CLOSE}|[.:!。])*")
_LABEL = re.compile(
    rf"{_OPEN}([A-Za-z])(?:(?:{_CLOSE}|[.:])+ |\)"
    r"|(?<=[A-Z])(?:[.:](?=\d)|, | \(| [-\u2014] | (?=(?:is|because|since|as) )))"
)
# "A or C", "(A) Neon and (C) Iodine", "A, B"
_ANOTHER_LABEL = re.compile(
    rf"{_OPEN}[A-Z](?:{_CLOSE}*,? (?:(?:or|and) (?:maybe |possibly |option )?{_OPEN}[A-Z]\b)"
    rf"|{_CLOSE}*[,/] ?{_OPEN}[A-Z](?![\w' ]*[a-z]{{2}})\b|\) ?\([A-Z]\)"
    r"|(?:\)|\. )(?:(?! is )[^.])*\b(?:or|and) (?:\([A-Z]\)|[A-Z](?:\)|\. )))"
)
_REJECTED = re.compile(r"(?:is|was|seems)(?: also)?(?: not|n't| (?:wrong|incorrect|false|tempting))\b")
_LABEL_IN_PROSE = re.compile(
    r"""\b(?:[Oo]ption|[Cc]hoice)\ \(?([A-Z])\b\)? | (?<![\w\\])\(([A-Z])\) | \*\*([A-Z])\*\*
      | (?:\b(?:is|be|so|with)|'s|:)\ ([A-Z])(?=[.)]\ |\.?$) | \b([A-Z])(?=\ is\ (?:the\ )?(?:correct|right|best)\b)""",
    re.VERBOSE,
)
_CONCLUDES = re.compile(r"\b(?:so|therefore|thus|hence)\b", re.I)
_NO_OPTION = re.compile(r"\W*(?:none|neither|cannot|either|not (?:listed|among|in|an|one|provided|available))\b", re.I)
_CONCLUDING_LABEL = re.compile(
    r"\b(?i:so|therefore|thus|hence),? (?:it(?:'s| is| must be) )?(?:option )?\(?([A-Z])\)?\.?$"
)
_ALTERNATIVE_SEPARATOR = re.compile(r",? or ")
_CUT_OFF_WORDS = 3  # fewer could start an option by chance, as "1" starts "12"


def chosen_option(answer: str, choices: Sequence[str]) -> int | None:
    """The index of the option named by its letter, its text or both; None if no single one is."""
    visible_answer = remove_thinking(answer)
    if visible_answer is None:
        return None
    found = next(filter(None, _readings(visible_answer, [tidy(choice) for choice in choices])), [])
    return found[0] if len(found) == 1 else None


def _readings(reply: str, options: list[str]) -> Iterator[list[int]]:
    """The options that the reply could mean, under each way to read it, surest first.

    A reading that gives several options is final: the reply hedges.
    """
    yield from _nothing_else(reply, options)
    yield _parse_alternatives(reply, options)
    for marked in marked_answers(reply):
        yield from _nothing_else(marked, options)
        yield _parse_alternatives(marked, options)
        yield _leading_label(marked, options)
        claim = sentences(marked)[0]
        yield from _nothing_else(claim, options)
        if _NO_OPTION.match(claim):
            return
        yield from _in_prose(claim, options)
    first, *later = sentences(reply)
    labelled = [bool(_LABEL.match(line.lstrip("- "))) for line in reply.splitlines() if line.strip()]
    if sum(labelled) < 2:
        if later and (concluding_label := _CONCLUDING_LABEL.search(later[-1])):
            yield _lettered(concluding_label[1], options)
        yield _leading_label(reply, options)
    elif labelled[-2:] == [True, True]:  # it goes through the options, and stops without choosing
        return
    if later:
        yield from _nothing_else(first, options)
        yield from _nothing_else(later[-1], options)
        # Reasoning names options in passing, so only its conclusion counts. One that was cut off has none.
        if not re.search(r"[.!)*]\s*$", reply):
            return
    conclusion = later[-1] if later else first
    yield from _in_prose(_CONCLUDES.split(conclusion)[-1], options)
    yield from _in_prose(conclusion, options)
    if len(later) == 1:  # an answer and its reason
        yield from _in_prose(first, options)


def _lettered(letter: str, options: list[str]) -> list[int]:
    return [i for i in range(len(options)) if LETTERS[i] == letter.upper()]


def _nothing_else(reply: str, options: list[str]) -> Iterator[list[int]]:
    """A reply that is only an option's letter, its text, or the start of those."""

    def where(test: Callable[[str], bool]) -> list[int]:
        return [i for i, option in enumerate(options) if test(option)]

    whole = tidy(reply)
    text = _LEAD_IN.sub("", whole)
    letter = _lettered(bare[1], options) if (bare := _BARE_LETTER.fullmatch(text)) else []
    if text.isupper():
        yield letter  # options are labelled in capitals, so "B" is a label even where boron is an option
    yield where(lambda option: option in (whole, text))
    yield letter
    yield where(lambda option: option.casefold() == text.casefold())
    if len(text.split()) >= _CUT_OFF_WORDS:
        yield where(lambda option: option.casefold().startswith(text.casefold()))
    if label := _LABEL.match(text):  # after the texts, one of which may be "B. F. Skinner"
        yield [i for i in _lettered(label[1], options) if options[i].startswith(text[label.end() :].strip())]


def _parse_alternatives(reply: str, options: list[str]) -> list[int]:
    """Return the distinct options of a reply such as "B or Rome", or [] unless each alternative is an option."""
    alternatives = _ALTERNATIVE_SEPARATOR.split(tidy(reply))
    if len(alternatives) < 2:
        return []
    indices = [next(filter(None, _nothing_else(alternative, options)), []) for alternative in alternatives]
    return sorted(set(chain(*indices))) if all(indices) else []


def _leading_label(reply: str, options: list[str]) -> list[int]:
    """The option whose label starts the reply, as in "B. Rome" and "B, because". Every option, for "B or C"."""
    text = _LEAD_IN.sub("", tidy(reply))
    if _ANOTHER_LABEL.match(text):
        return list(range(len(options)))
    label = _LABEL.match(text)
    return _lettered(label[1], options) if label and not _REJECTED.match(text, label.end()) else []


def _in_prose(sentence: str, options: list[str]) -> Iterator[list[int]]:
    """The options that a sentence names and does not deny: by label, and then by text."""
    labels = [
        "".join(found.groups(""))
        for found in _LABEL_IN_PROSE.finditer(sentence)
        if asserts(sentence[: found.start(found.lastindex or 0)] + MENTION + sentence[found.end() :])
    ]
    yield sorted({i for label in labels for i in _lettered(label, options)})
    named = [i for i, option in enumerate(options) if len(option) > 1 or option.isdigit()]
    named = [i for i in named if word_match(sentence, options[i])]
    # "It is New York" also names "York".
    yield [i for i in named if all(i == j or mentions(options[i], [options[j]]) for j in named)] or named
