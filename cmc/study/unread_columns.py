"""Refuse a file whose question or passage appears to be in a column that has no role."""

import re
from collections.abc import Sequence

from cmc.study.fields import question_text
from cmc.study.passages import URL_OR_ID, read_passage
from cmc.study.rows import Layout, Row, format_flag, key

_ROW_NUMBER = re.compile(r"(?:q|question|problem)?[ #_-]*\d+(?:\.\d+)?[a-z]?[.):]?", re.I)
# Column keys that may name a passage, but also an explanation that gives the answer away.
_AMBIGUOUS_COLUMN = re.compile(
    r".*(?:passage|context|paragraph|article|story|document|excerpt|stimulus|evidence).*"
    r"|text|sourcetext|abstract|background|situation|scenario|premise|reading"
    r"|(?:gold|positive)?(?:ctx|doc|snippet)s?|input(?:s|text)?|contents?|body"
)
_MIN_PHRASE_LENGTH = 6  # characters
_MIN_PASSAGE_LENGTH = 30  # characters; a shorter value in an ambiguous column is a title or an id


def check_unread_columns(first_rows: Sequence[Row], layout: Layout) -> None:
    _check_numbered_questions(first_rows, layout)
    for row in first_rows:
        _check_unread_passage(row, layout)


def _check_numbered_questions(rows: Sequence[Row], layout: Layout) -> None:
    """Raise `InputError` if every question is a number such as "1" or "Q1", and an unread column holds a phrase."""
    column = layout.columns(rows[0], "question")[0]
    if column in layout.chosen or not all(_ROW_NUMBER.fullmatch(question_text(row, layout)) for row in rows):
        return
    lengths = {name: len(str(value)) for name, value in layout.get_unread_items(rows[0]) if _is_phrase(value)}
    if lengths:
        longest_column = max(lengths, key=lengths.__getitem__)
        raise rows[0].error(
            f"the column {column!r} holds only numbers. Name the column of the questions, as in "
            f"{format_flag('question', longest_column)}."
        )


def _is_phrase(value: object) -> bool:
    """Whether `value` has several words, or is long enough to be a sentence in a script without spaces."""
    return isinstance(value, str) and (" " in value.strip() or len(value) >= _MIN_PHRASE_LENGTH)


def _check_unread_passage(row: Row, layout: Layout) -> None:
    """Raise `InputError` if the row has no passage, but has an unread column that may hold one."""
    names = layout.roles["context"]
    is_settled = "context" in layout.ignored_roles or any(name in layout.chosen for name in names)
    if is_settled or read_passage(row, layout):
        return
    for name, value in layout.get_unread_items(row):
        if _AMBIGUOUS_COLUMN.fullmatch(key(name)) and _has_long_text(row, value):
            raise row.error(
                f"the column {name!r} may hold a passage. Add {format_flag('context', name)} to show it before the "
                "question, or --column context=none to ask the question alone."
            )


def _has_long_text(row: Row, value: object) -> bool:
    """Whether `value`, or any value nested in it, is long enough to be a passage."""
    if inner := row.inner(value):
        return any(_has_long_text(row, field) for _, field in inner.items)
    if isinstance(value, list):
        return any(_has_long_text(row, item) for item in value)
    return isinstance(value, str) and len(value) >= _MIN_PASSAGE_LENGTH and not URL_OR_ID.fullmatch(value)
