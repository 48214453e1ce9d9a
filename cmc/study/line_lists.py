"""Text whose commas are punctuation: a file with one question per line, and a CSV cell that lacks its quotes."""

import re
from array import array
from collections.abc import Iterator, Sequence
from itertools import islice

from cmc.errors import InputError
from cmc.study.rows import Layout, Row, RowSource, format_flag, key

_MAX_LINE_LENGTH = 131_072  # characters, as for a CSV cell
_SAMPLED_LINES = 200
_SAMPLED_LENGTH = 2000  # characters of each line
_QUESTION_MARKS = ("?", "\uff1f", "\u061f")
_SENTENCE_ENDS = (*_QUESTION_MARKS, ".", "!", ":", "=", "\u3002")
# One entry: a whole cell in CSV quotes, which may span lines, or else one line. Empty cells may follow it.
_ENTRY = re.compile(rf' *"(?P<quoted>(?:[^"]++|"")*+)"[,;\t ]*(?![^\r\n])|[^\r\n]{{1,{_MAX_LINE_LENGTH + 1}}}')
_SEPARATOR_LINE = re.compile(r"[-=_*~]{3,}|```\w*")  # a horizontal rule or a Markdown code fence
_PADDING = ",;\t \u00a0"
_BRACKETS_OR_DIGIT_GROUP = re.compile(r"\([^()]*\)|\[[^\[\]]*\]|\{[^{}]*\}|\|\w+\||(?<=\d),(?=\d{3}\b)")
_CELL_BOUNDARY = re.compile(r'[\t|]|\? *[,;]|[,;](?!"? |\Z)|^"[^"]*"[,;]')
_ANSWER_OR_OPTION = re.compile(r"(?:\(?[Aa][.):]|(?i:answer):)\s")
_THOUSANDS_GROUP = re.compile(r"\d{3}\b")
_QUESTION_WORD = re.compile(r"\b(?:who|whom|whose|what|which|when|where|why|how|name)\b", re.IGNORECASE)
_QUESTION_START = re.compile(r"(?:who|whom|whose|what|which|why|how|name) |(?:when|where) (?:is|was|were|did|does) ")
_HEADER_WORD = re.compile(r"\b(?:questions?|prompts?|query|queries|problems?|text|input)\b", re.IGNORECASE)
_MAX_HEADER_WORDS = 6
_TRAILING_PHRASE = re.compile(r"[,;?] +((?:[^\s,;?]+ +){0,3}[^\s,;?]+)\Z")  # up to four words
# "In 1990" or "According to the census". With a pronoun it is a complete quiz clue: "In 1990 he led Peru".
_INTRODUCTORY_PHRASE = re.compile(
    r"(?!.*\b(?:this|these|he|she|it|they)\b)"
    r"(?:in|on|at|by|for|from|of|as|if|during|after|before|since|until|between|among|given|according)(?: +\S+){1,5}",
    re.IGNORECASE,
)


def read_line_list(name: str, text: str, layout: Layout, skipped: int = 0) -> RowSource:
    """Return one row per entry of `text`, in the column of `layout.text_role`, without the first `skipped` entries."""
    entries = _iterate_entries(name, text)
    column = layout.wanted[0][0]
    header = ""
    for _, _, entry in islice(entries, skipped):
        header = entry
    starts = array("L")
    line_numbers = array("L")
    for start, line_number, entry in entries:
        if entry == header:  # files joined end to end repeat their header
            continue
        if _ANSWER_OR_OPTION.match(entry) and not entry.endswith(_QUESTION_MARKS):
            raise InputError(
                f"{name}, line {line_number}: {entry[:60]!r} looks like an answer or an option, but every line is read "
                f"as a {column}. Remove it, or save the file as CSV with a header."
            )
        starts.append(start)
        line_numbers.append(line_number)

    def build_rows(indices: Sequence[int]) -> Iterator[Row]:
        for index in indices:
            entry = _get_entry_text(next(_ENTRY.finditer(text, starts[index])))
            yield Row(f"{name}, line {line_numbers[index]}", [(column, entry)])

    return RowSource(len(starts), build_rows)


def _iterate_entries(name: str, text: str) -> Iterator[tuple[int, int, str]]:
    """Yield (offset, line number, text) for each entry that is not blank."""
    newline = "\n" if "\n" in text else "\r"
    line_number = 1
    previous_start = 0
    for match in _ENTRY.finditer(text):
        line_number += text.count(newline, previous_start, match.start())
        previous_start = match.start()
        if match.end() - match.start() > _MAX_LINE_LENGTH:
            raise InputError(
                f"{name}, line {line_number}: the line has over {_MAX_LINE_LENGTH:,} characters. Shorten it."
            )
        entry = _get_entry_text(match)
        if entry and not _SEPARATOR_LINE.fullmatch(entry):
            yield match.start(), line_number, entry


def _get_entry_text(match: re.Match[str]) -> str:
    if match["quoted"] is None:
        line = match[0].strip()
        text = line.rstrip(_PADDING)
        return text if not text or text.endswith(_SENTENCE_ENDS) else line.rstrip(", ")  # "int x = 1;" keeps its ";"
    return match["quoted"].replace('""', '"').strip()


def sample_entries(name: str, text: str) -> list[str]:
    return [entry for _, _, entry in islice(_iterate_entries(name, text), _SAMPLED_LINES)]


def has_several_columns(name: str, text: str, skipped: int = 0) -> bool:
    """Whether at least half of the first lines, after `skipped` entries, hold a delimiter that is not punctuation."""
    entries = list(islice(_iterate_entries(name, text), skipped, _SAMPLED_LINES))
    delimited_count = 0
    for start, _, entry in entries:
        if next(_ENTRY.finditer(text, start))["quoted"] is None:
            prose = _BRACKETS_OR_DIGIT_GROUP.sub("", entry[:_SAMPLED_LENGTH])
            delimited_count += bool(_CELL_BOUNDARY.search(prose))
    return 2 * delimited_count >= len(entries) > 0


def check_trailing_answers(name: str, entries: Sequence[str]) -> None:
    """Raise `InputError` if most `entries` end in a short phrase, as in "who wrote emma, Jane Austen"."""
    answer_count = 0
    for entry in entries:
        phrase = _TRAILING_PHRASE.search(entry[-_SAMPLED_LENGTH:])
        if phrase and not entry.endswith(_SENTENCE_ENDS) and not _QUESTION_WORD.match(phrase[1]):
            answer_count += 1
    if 2 * answer_count > len(entries):
        raise InputError(
            f"{name}: most lines seem to end in an answer. If so, save the file as CSV with the header "
            "'question,answer'. To ask the whole lines, add the header 'question'."
        )


def starts_with_question(entries: Sequence[str]) -> bool:
    return bool(entries) and entries[0].endswith(_QUESTION_MARKS)


def count_header_entries(name: str, entries: Sequence[str], layout: Layout) -> int:
    """Return 1 if the first entry is the column's name in the plural, and 0 if it is data. Raise if unclear."""
    if not entries:
        return 0
    column = layout.wanted[0][0]
    first_entry = entries[0]
    if key(first_entry[:_SAMPLED_LENGTH]) == f"{column}s":
        return 1
    sentence_count = sum(entry.endswith(_SENTENCE_ENDS) for entry in entries)
    is_short = len(first_entry.split(maxsplit=2)) <= 2
    is_heading = is_short and first_entry.endswith(":")
    is_sentence = "?" in first_entry or (first_entry.endswith(_SENTENCE_ENDS) and not is_heading)
    if _is_column_description(first_entry) or (not is_sentence and (is_short or 2 * sentence_count >= len(entries))):
        raise InputError(
            f"{name}: the first line, {first_entry[:60]!r}, may be a header or a {column}. If it is a header, add "
            f"{format_flag(column, first_entry)}. Otherwise add the line '{column}' above it."
        )
    return 0


def _is_column_description(entry: str) -> bool:
    """Whether `entry` is a noun phrase such as "Text of the question"."""
    if len(entry.split()) > _MAX_HEADER_WORDS or entry.removesuffix(":").endswith(_SENTENCE_ENDS):
        return False
    return bool(_HEADER_WORD.search(entry)) and not _QUESTION_WORD.search(entry)


def check_unquoted_delimiter(
    row: Row, cell: str, line: str, delimiter: str, has_short_rows: bool, is_padded: bool
) -> None:
    """Raise `InputError` if the sentence in `cell` appears to continue after the `delimiter` that ends the cell.

    `line` is the row as written. `has_short_rows` says whether some row of the file ends at this column.
    `is_padded` says whether the header has a space after `delimiter`, so that such a space is not punctuation.
    """
    cell = cell.strip()
    if not cell or cell.endswith(_QUESTION_MARKS):
        return
    remainder = line.partition(cell + delimiter)[2].rstrip(_PADDING + "\r\n")  # empty if the cell is quoted
    if not remainder or remainder.lstrip().startswith('"'):
        return
    next_cell = remainder.partition(delimiter)[0]
    is_punctuation = remainder.startswith(" ") or bool(cell[-1].isdigit() and _THOUSANDS_GROUP.match(remainder))
    is_clause = next_cell == remainder and next_cell.lstrip()[:1].islower() and len(next_cell.split()) >= 3
    ends_question = re.split(rf"{delimiter}(?! )", remainder)[0].endswith(_QUESTION_MARKS)
    is_split = is_punctuation and (ends_question or has_short_rows or (is_clause and not is_padded))
    is_introduction = next_cell == remainder and _is_introduction(cell, next_cell.strip())
    if is_split or is_introduction or (is_clause and ends_question):
        raise row.error(
            f"the {delimiter!r} after {cell[-40:]!r} ends the cell, but the sentence seems to continue with "
            f"{next_cell[:40]!r}. Put quotes around the whole cell."
        )


def _is_introduction(cell: str, next_cell: str) -> bool:
    """Whether `cell` only introduces a question that is in `next_cell`, as in "In 1990" and "who led Peru"."""
    if not _INTRODUCTORY_PHRASE.fullmatch(cell) or _QUESTION_WORD.search(cell):
        return False
    return bool(_QUESTION_START.match(next_cell))
