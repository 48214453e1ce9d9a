"""A cell's value as text or as a list, however the file's maker wrote it."""

import ast
import json
import math
import re
from contextlib import suppress

from cmc.study.rows import Row, format_names, truncate_text

_QUOTED = r"""(?:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')"""
_FIELD = r"""(?s:.*["'](?:(?i:text|value|aliases|contexts|sentences|paragraph_text)|A)["']\s*:)"""
_PRINTED_OBJECT = re.compile(rf"\s*\{{{_FIELD}")
_PRINTED_OBJECTS = re.compile(rf"\s*\[\s*\{{{_FIELD}")


def items(row: Row, value: object) -> list[object]:
    """The values in a cell: a list, a list written out as JSON, Python or NumPy does, or a single value."""
    if isinstance(value, str) and re.match(r"""\s*\[\s*(["']|\]\s*$)""", value):
        try:
            value = json.loads(value)
        except ValueError:
            value = _printed_list(row, value)
    elif isinstance(value, str) and _PRINTED_OBJECTS.match(value):
        value = _parsed(row, value)
    return value if isinstance(value, list) else [] if value is None else [value]


def _printed_list(row: Row, text: str) -> list[str]:
    # Item by item, since Python would join NumPy's ['a' 'b'] into one string.
    if re.fullmatch(rf"\s*\[\s*(?:{_QUOTED}[\s,]*)+\]\s*", text):
        with suppress(SyntaxError, ValueError):
            return [ast.literal_eval(item) for item in re.findall(_QUOTED, text)]
    raise row.error(f'the list {text[:60]!r} is broken. Write it as ["x", "y"], in one cell.')


def fields(row: Row, value: object) -> Row | None:
    """The fields of a cell that holds an object, or one of the usual objects written out as JSON or Python does."""
    if isinstance(value, str) and _PRINTED_OBJECT.match(value):
        value = _parsed(row, value)
    return row.inner(value)


def _parsed(row: Row, text: str) -> object:
    for parse in (json.loads, ast.literal_eval):
        with suppress(SyntaxError, TypeError, ValueError, RecursionError):
            return parse(text.strip())
    raise row.error(f"{text[:60]!r} is not JSON. Save nested fields in a JSON Lines or Parquet file.")


def text_of(row: Row, value: object) -> str:
    if (inner := row.inner(value)) and inner.names:
        raise row.error(
            f"expected text, found an object with the fields {format_names(inner.names)}. "
            f"Name one by its path, as in --column ROLE=COLUMN.{truncate_text(inner.names[0])}."
        )
    if isinstance(value, list | tuple | dict | bytes):
        raise row.error(f"expected text, found {str(value)[:60]}. Replace it with plain text.")
    if isinstance(value, float):  # pandas writes a gap as NaN, and 1989 as 1989.0 in a column with gaps
        return "" if math.isnan(value) else str(value).removesuffix(".0")
    text = "" if value is None else str(value)
    if "\0" in text or (not text.isascii() and re.search("[\ud800-\udfff]", text)):
        raise row.error(f"{text[:60]!r} holds a null or half of a Unicode character. Remove it.")
    return text


def trimmed(row: Row, value: object) -> str:
    return text_of(row, value).replace("\r\n", "\n").replace("\u00a0", " ").strip()
