"""The `word` grader: whether a reply gives one of the accepted answers."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache

from cmc.study.math_matching import EQUAL_TOKEN, MaskedReply
from cmc.study.math_notation import (
    NUMBER,
    delimit_alias,
    extract_number,
    has_notation,
    is_expression,
    is_plain_number,
    may_have_notation,
    restore_commands,
)
from cmc.study.replies import MENTION, asserts, marked_answers, sentences, unwrap_text_commands
from cmc.study.restatements import Span, find_restatements
from cmc.study.spelling import respell, words

_ARTICLES = ("a", "an", "the")
_TRUTHS = {"yes": True, "true": True, "no": False, "false": False}
# A yes or no that is a clause of its own, unlike those in "no idea" and "a true story".
_VERDICT = re.compile(
    r"""(?:^\W*+|[.,:;]\ |\b(?:is|so|say|probably|definitely)\ |'s\ ) (?P<denied>not\ )?
        (?P<word>yes|no|true|false)\b (?=[*"']*(?:$|[.,;:!]|\ [-(]|\ (?:it|they|he|she|there|you|that|because)\b)
                                       | (?<=yes)\ (?!or\b|and\b))""",
    re.VERBOSE | re.I | re.M,
)
_UNDECIDED = re.compile(
    r"\b(?:yes|no|true|false),?(?: or | and |/)(?:yes|no|not|true|false)\b|\b(?:whether|if)\b", re.I
)
_PRONOUN_ONE = re.compile(r"\b(?:no|the|this|that|which|any|each)[ -]one\b|\bone (?:of|might|could|would|can)\b", re.I)
# A number that is excluded from a set, or is its bound. `\w*` also matches the tokens of `math_matching`.
_SET_CONDITION = re.compile(
    rf"""\b(?: except | excluding
             | (?:all|any|every)\ (?:[a-z]+\ ){{0,2}}(?:number|integer|real|value)s?\ (?:[a-z]\ )?
               (?:but|besides|apart\ from|above|below|(?:greater|less|larger|smaller)\ than(?:\ or\ equal\ to)?) )
        (?:\ (?:for|at|when))? (?:(?:\ [a-z])?\ ?=)? \ ?{NUMBER}\w* (?:(?:,|,?\ and|,?\ or)\ {NUMBER}\w*)*""",
    re.VERBOSE | re.I,
)
_NO_RESULT = re.compile(
    rf"""(?<![\w./-]) (?: {NUMBER} (?: (?:\ ?[+*\u00d7\u00f7]\ ?|\ [-x/]\ ) \$?{NUMBER} )+  # operands
                       | (?:root\ (?:of\ )?|{NUMBER}\ (?:root|over)\ ){NUMBER}  # expressions in words
                       | {NUMBER}\ (?:squared|cubed|halves|\d+(?:rd|th)s)\b | 1\ (?:half|\d+(?:rd|th))\b
                       | [Bb]etween\ \$?{NUMBER}\ and\ \$?{NUMBER}                       # a guessed range
                       | (?<![Ff]rom\ )(?<![Ff]rom\ \$) {NUMBER} (?:-|\ to\ ) \$?{NUMBER} (?![\d-]) )""",
    re.VERBOSE,
)


def tidy(text: str) -> str:
    """Even spacing, without outer quotes or a full stop. Other symbols stay: "x+1" is not "x-1"."""
    return re.sub(r"""^(["'`])(.*)\1$""", r"\2", " ".join(text.split()).removesuffix("."))


def word_match(answer: str, *aliases: str) -> bool:
    """The reply is an alias, or its final answer has one as whole words, and neither denies nor hedges it.

    An alias is compared by value if it is an expression, and it or the reply has mathematical notation.
    """
    if not may_have_notation("".join((answer, *aliases))):
        return _match_words(answer, aliases)
    answer = restore_commands(answer)
    has_math = has_notation(answer)
    text_aliases = []
    expression_aliases = []
    for alias in map(restore_commands, aliases):
        if (has_math or has_notation(alias)) and is_expression(alias):
            expression_aliases.append(alias)
        else:
            text_aliases.append(unwrap_text_commands(alias))
    if expression_aliases and _match_expressions(answer, expression_aliases, text_aliases):
        return True
    return bool(text_aliases) and _match_words(unwrap_text_commands(answer), text_aliases)


def _match_expressions(answer: str, aliases: Sequence[str], text_aliases: Sequence[str]) -> bool:
    """Whether the final answer equals one of `aliases` in value. An "or" before one of `text_aliases` is no hedge."""
    if _remove_spaces(answer) in map(_remove_spaces, aliases):
        return True
    number_aliases = list(filter(None, map(extract_number, aliases)))
    for alias in aliases:
        answer = delimit_alias(answer, alias)
    masked_reply = MaskedReply.from_text(answer, keep_numbers=all(map(is_plain_number, aliases)))
    marked = marked_answers(masked_reply.text)
    final = sentences(marked[0])[0] if marked else masked_reply.text
    resolved = masked_reply.resolve_placeholders(final if marked else _result(final), aliases)
    return mentions(_result(resolved), [EQUAL_TOKEN, *number_aliases, *text_aliases])


def _remove_spaces(expression: str) -> str:
    """A space between digits stays: "1 1/2" is not "11/2"."""
    return re.sub(r"(?<!\d) | (?!\d)", "", tidy(expression))


def _match_words(answer: str, aliases: Sequence[str]) -> bool:
    marked = marked_answers(answer)[:1]
    if any(_is_alias(text, aliases) for text in (answer, *marked)):
        return True
    final = sentences(marked[0])[0] if marked else answer
    truths = {_TRUTHS.get(tidy(alias).casefold()) for alias in aliases}
    if None not in truths:
        return _verdict(final) in truths
    if all(re.fullmatch(NUMBER, " ".join(_spelt(alias))) for alias in aliases):
        final = _result(final)
    return _is_alias(final, aliases) or mentions(final, aliases)


def mentions(text: str, aliases: Sequence[str]) -> bool:
    """Whether the text has an alias as whole words, and neither denies nor hedges it."""
    spelt, found = _read(text)
    said = [word[0] for word in found]
    spans = [(found[start].start(), found[stop - 1].end()) for alias in aliases for start, stop in _places(said, alias)]
    if not spans:
        return False
    # A mention extends over its restatements, so the "or" between them is not a hedge.
    masked = ""
    masked_end = 0
    for start, end in _merge_spans([*spans, *find_restatements(spelt)]):
        if any(start <= mention_start < end for mention_start, _ in spans):
            masked += spelt[masked_end:start] + MENTION
            masked_end = end
    return asserts(masked + spelt[masked_end:])


def _merge_spans(spans: Sequence[Span]) -> list[Span]:
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start < merged[-1][1]:
            merged[-1] = (merged[-1][0], max(merged[-1][1], end))
        else:
            merged.append((start, end))
    return merged


@lru_cache(maxsize=1024)
def _read(text: str) -> tuple[str, list[re.Match[str]]]:
    spelt = respell(text).replace(MENTION, " ")
    return spelt, words(spelt)


@lru_cache(maxsize=1024)
def _spelt(text: str) -> list[str]:
    return [word[0] for word in _read(text)[1]]


@lru_cache(maxsize=1024)
def _name(text: str) -> list[str]:
    """The words without a leading article, unless the name is nothing else ("The A")."""
    spelt = _spelt(text)
    is_article = [word.lower() in _ARTICLES for word in spelt]
    return spelt[1:] if not all(is_article) and is_article[0] else spelt


def _folded(spelt: list[str]) -> list[str]:
    return [word.casefold() for word in spelt]


def _is_alias(text: str, aliases: Sequence[str]) -> bool:
    """An alias that has no words, such as `---`, matches only itself."""
    said, written = _folded(_name(text)), (text.strip(), tidy(text))
    return any(said == _folded(name) if (name := _name(alias)) else alias.strip() in written for alias in aliases)


def _places(said: list[str], alias: str) -> Iterator[tuple[int, int]]:
    """Where the alias starts and stops among the words that were said."""
    # A capital A may be no article: "A minor" must not be found in "C minor".
    name = _spelt(alias) if _spelt(alias)[:1] == ["A"] else _name(alias)
    first = int(all(word.lower() in _ARTICLES for word in name))  # a reply's own "A" or "The" is no name
    code = name[0] if len(name) == 1 else ""
    if code.isalpha() and len(code) <= (3 if code.isupper() else 2):
        # Codes such as "US", "CAN" and "in" are also common words; in a sentence only capitals tell.
        name = [] if code.islower() else name
    else:
        said, name = _folded(said), _folded(name)
    return ((i, i + len(name)) for i in range(first, len(said)) if name and said[i : i + len(name)] == name)


def _verdict(reply: str) -> bool | None:
    """The reply's yes or no, if it has just one."""
    said = {
        _TRUTHS[found["word"].casefold()] != bool(found["denied"])
        for sentence in sentences(reply.replace("n't ", " not "))
        for found in _VERDICT.finditer(sentence)
        if not _UNDECIDED.search(sentence[: found.end()]) and not _UNDECIDED.match(sentence, found.start("word"))
    }
    return said.pop() if len(said) == 1 else None


def _result(reply: str) -> str:
    """The part of a reply that can give a number as its answer: not its working, nor a list or range of guesses."""
    reply = _PRONOUN_ONE.sub(" ", reply)
    reply = _SET_CONDITION.sub(" ", reply)
    if re.fullmatch(rf"{NUMBER}(?:, {NUMBER})+\.?", _read(reply)[0]):
        return ""
    steps = re.split(r"=|\b(?:equals|(?<!or )[Ss]o|[Tt]herefore|[Tt]hus)\b", reply)
    numbered = [part for step in steps for part in sentences(step) if re.search(r"\d", _read(part)[0])]
    return _NO_RESULT.sub(" ", _read(numbered[-1] if len(steps) > 1 and numbered else reply)[0])
