"""The passage that a question is about."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from cmc.errors import InputError
from cmc.study.cells import fields, items, trimmed
from cmc.study.rows import Layout, Row

_AMBIGUOUS_COLUMNS = ("paragraph", "article", "story", "body")  # may also hold a title, a number or a URL
PASSAGE_COLUMNS = ("context", "contexts", "passage", "passages", *_AMBIGUOUS_COLUMNS)
# The text of a passage that is an object, as in PubMedQA, HotpotQA and MuSiQue.
_TEXT_FIELDS = ("contexts", "sentences", "text", "paragraph_text")
_MAX_TITLE_LENGTH = 100  # characters
_MIN_SENTENCE_WORDS = 3
_SENTENCE_END = re.compile(r"""[.!?\u0964]["'\u201d)]?\Z""")
URL_OR_ID = re.compile(r"[!-~]+|https?://\S+")


def exclude_title_columns(rows: Sequence[Row], layout: Layout) -> Layout:
    """Return `layout` without each ambiguous passage column whose values in `rows` are mostly not prose."""
    names = tuple(
        name
        for name in layout.roles["context"]
        if name in layout.chosen or name not in _AMBIGUOUS_COLUMNS or _is_prose_column(rows, name)
    )
    return replace(layout, roles=layout.roles | {"context": names})


def _is_prose_column(rows: Sequence[Row], name: str) -> bool:
    value_count = 0
    prose_count = 0
    for row in rows:
        text = "{}"  # an object that has no text field is not prose
        with suppress(InputError):
            text = " ".join(_read_paragraphs(row, row.values(name))).strip()
        value_count += bool(text)
        prose_count += _is_prose(text, name)
    return 2 * prose_count >= value_count


def _is_prose(text: str, column: str) -> bool:
    if URL_OR_ID.fullmatch(text):
        return False
    if len(text) > _MAX_TITLE_LENGTH or "\u3002" in text:
        return True
    words = text.split()
    if len(words) < _MIN_SENTENCE_WORDS or text.istitle():
        return False
    is_word_problem = column == "body" and any(map(str.isdigit, text))  # SVAMP's often have no full stop
    return is_word_problem or bool(_SENTENCE_END.search(text))


def read_passage(row: Row, layout: Layout) -> str:
    """Return the row's passage, or "" if it has none. Several columns named with --column are joined in order."""
    names = layout.roles["context"]
    if not names or "context" in layout.ignored_roles:
        return ""
    values = [row.get(name) for name in names] if names[0] in layout.chosen else [row.get(*names)]
    paragraphs = [paragraph for value in values for paragraph in _read_paragraphs(row, value)]
    return "\n\n".join(filter(None, paragraphs))


def _read_paragraphs(row: Row, value: object) -> list[str]:
    if isinstance(value, str) and not value.rstrip().endswith(("]", "}")):  # not a serialized list or object
        return [trimmed(row, value)]
    if passage_object := fields(row, value):
        for name in _TEXT_FIELDS:
            if passage_object.values(name):
                return _read_paragraphs(row, passage_object.get(name))
    parts = items(row, value)
    if parts == [value]:
        return [trimmed(row, value)]
    return ["\n".join(_read_paragraphs(row, part)) for part in parts]
