"""Rows of cells under a header: CSV, TSV and Excel files."""

import csv
import datetime
import io
import re
import warnings
from array import array
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from typing import Any

from cmc.errors import InputError
from cmc.study import line_lists
from cmc.study.rows import Layout, Row, RowSource, format_names, key, only_part, truncate_text

_HEADER_ROWS = 20  # how far down a header may be, under titles and blank rows
_MAX_HEADER_LENGTH = 200_000  # characters; the search for a header cuts longer lines, to bound its memory
_DELIMITERS = ",\t;|"
_QUOTED_PHRASE = re.compile(rb'[\t\r\n]"[^"\t\r\n]+" *[^\s"]')  # "Hey Jude" is by which band?

Header = tuple[Sequence[str], int]  # the column names, and the number of rows that come before the data


def read_delimited(name: str, data: bytes, layout: Layout) -> RowSource:
    tops: dict[str, list[list[str]]] = {delimiter: [] for delimiter in _DELIMITERS}
    for delimiter, top in tops.items():
        with suppress(InputError):  # under the wrong delimiter, good quoting looks broken
            lines = iter(partial(_lines(data).readline, _MAX_HEADER_LENGTH), "")
            for _, cells in islice(_split(name, lines, delimiter=delimiter, skipinitialspace=True), _HEADER_ROWS):
                top.append(cells)
    headers = _headers(tops, layout)
    if layout.accepts_line_list and (line_list := _read_single_column(name, data, headers, layout)):
        return line_list
    if not headers:
        raise _no_header(f"{name}, line 1", _lines(data).read(60), layout)
    delimiter, header = next(iter(headers.items()))
    dialect = {"delimiter": delimiter, "skipinitialspace": layout.trim}
    try:
        return _delimited_table(name, data, header, dialect, layout)
    except InputError:
        # A TSV may have no quoting at all. One that has doubles its inner quotes, and is just broken.
        if delimiter != "\t" or b'""' in data or not _QUOTED_PHRASE.search(data):
            raise
        return _delimited_table(name, data, header, dialect | {"quoting": csv.QUOTE_NONE}, layout)


def _read_single_column(name: str, data: bytes, headers: dict[str, Header], layout: Layout) -> RowSource | None:
    """Return the rows of a file that has one column, with or without a header, and None for any other file."""
    names, skipped = next(iter(headers.values()), ((), 0))
    is_wide_header = any(map(str.strip, names[1:]))
    if is_wide_header and not names[-1].rstrip().endswith("?"):
        return None
    text = data.decode("utf-8-sig")
    entries = line_lists.sample_entries(name, text)
    # A list may contain a line such as "Problem, in French?", which would pass for a header.
    if headers and not line_lists.starts_with_question(entries):
        if is_wide_header or line_lists.has_several_columns(name, text, skipped):
            return None
    elif (layout.chosen and not headers) or line_lists.has_several_columns(name, text):
        return None
    else:
        skipped = line_lists.count_header_entries(name, entries, layout)
        if not skipped:
            line_lists.check_trailing_answers(name, entries)
    return line_lists.read_line_list(name, text, layout, skipped)


def _lines(data: bytes) -> io.TextIOWrapper:
    return io.TextIOWrapper(io.BytesIO(data), "utf-8-sig", newline="")


def _split(name: str, lines: Iterable[str], **dialect: Any) -> Iterator[tuple[int, list[str]]]:
    """The first line and the cells of each row that is not blank."""
    reader, line = csv.reader(lines, strict=True, **dialect), 1
    try:
        for cells in reader:
            if cells and (cells[0].strip() or any(map(str.strip, cells))):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise InputError(
                f"{name}, line {line}: a cell exceeds the limit of {csv.field_size_limit():,} characters. "
                "Shorten it, or add its closing quote."
            ) from error
        raise InputError(
            f"{name}, line {line}: cannot split the row ({error}). "
            "Put quotes around the whole cell, and double any quote inside it."
        ) from error


def _delimited_table(name: str, data: bytes, header: Header, dialect: dict[str, Any], layout: Layout) -> RowSource:
    (names, skipped), delimiter = header, dialect["delimiter"]
    width, stripped = max(i for i, column in enumerate(names, 1) if column.strip()), list(map(str.strip, names))
    split, starts = _split(name, _lines(data), **dialect), array("L")
    # A header typed as "clean, corrupt" leaves it unclear whether a text's first space belongs to it.
    header_number, written = list(islice(split, skipped))[-1] if skipped else (1, [])
    header_line = next(islice(_lines(data), header_number - 1, None))
    is_padded = bool(skipped) and f"{delimiter} " in header_line
    padded = [i for i, column in enumerate(written) if column.startswith(" ")]
    text_index = _find_text_column(names, layout) if delimiter in ",;" else None
    min_cell_count = width
    for line, cells in split:
        if len(cells) < min_cell_count:
            min_cell_count = len(cells)
        if padded and any(cell.startswith(" ") for i, cell in enumerate(cells) if i in padded):
            raise InputError(
                f"{name}, line {line}: a cell starts with a space, and so does its header. "
                f"Remove the spaces after each {delimiter!r}, or only the header's if the text needs its own."
            )
        if len(cells) > width and any(map(str.strip, cells[width:])):
            raise InputError(
                f"{name}, line {line}: {len(cells)} cells for {width} columns. "
                f"Put quotes around any cell that holds {delimiter!r}, or name the extra column."
            )
        # Files joined end to end repeat their header.
        if cells[0].strip() != stripped[0] or list(map(str.strip, cells)) != stripped:
            starts.append(line)

    def rows(indices: Sequence[int]) -> Iterator[Row]:
        lines, passed = _lines(data), 0
        for index in indices:
            deque(islice(lines, starts[index] - 1 - passed), maxlen=0)
            first_line = next(lines)
            reader = csv.reader(chain([first_line], lines), **dialect)
            cells = next(reader) + [""] * width
            passed = starts[index] - 1 + reader.line_num
            row = Row(f"{name}, line {starts[index]}", zip(names, cells, strict=False))
            if text_index is not None:
                has_short_rows = min_cell_count <= text_index + 1
                line_lists.check_unquoted_delimiter(
                    row, cells[text_index], first_line, delimiter, has_short_rows, is_padded
                )
            yield row

    return RowSource(len(starts), rows)


def _find_text_column(names: Sequence[str], layout: Layout) -> int | None:
    """Return the index in `names` of the column that has `layout.text_role`."""
    if layout.text_role is None:
        return None
    keys = list(map(key, names))
    return next((keys.index(key(name)) for name in layout.roles[layout.text_role] if key(name) in keys), None)


def _headers(tops: dict[str, list[list[str]]], layout: Layout) -> dict[str, Header]:
    """The header of each of these beginnings that has one, found in the surest way that finds any."""

    def named(top: list[list[str]], ignored: Sequence[str] = ()) -> Header | None:
        complete = (i for i, cells in enumerate(top) if not layout.missing(c for c in cells if key(c) not in ignored))
        return next(((top[i], i + 1) for i in complete), None)

    def guessed(top: list[list[str]]) -> Header | None:
        # A title fills one cell. Anything wider is data, and must not be skipped.
        titles = next((i for i, cells in enumerate(top) if sum(map(bool, cells)) > 1), None)
        if titles is None or layout.missing(names := layout.guess_header(top[titles])):
            return None
        return names, titles

    # Rare names come last, since a row of data may hold a "Q" and an "A".
    for find in (lambda top: named(top, layout.rare), guessed, named):
        if found := {label: header for label, top in tops.items() if (header := find(top))}:
            return found
    return {}


def _no_header(place: str, start: str, layout: Layout) -> InputError:
    wanted = " and ".join(f"'{column[0]}'" for column in layout.wanted)
    return InputError(
        f"{place}: no header names the columns {wanted}; the file starts {start!r}. "
        "Add that header, or name your columns with --column."
    )


def read_workbook(name: str, data: bytes, layout: Layout) -> RowSource:
    sheets = _sheets(name, data)
    if layout.records:
        titles = format_names(list(sheets))
        if not (sheets := {title: rows for title, rows in sheets.items() if key(title) == key(layout.records)}):
            raise InputError(f"{name} has no sheet {layout.records!r}. Give --column records= one of {titles}.")
    tops = {title: [cells for _, cells in rows[:_HEADER_ROWS]] for title, rows in sheets.items()}
    headers = _headers(tops, layout)
    if not headers and layout.accepts_line_list and not layout.chosen:
        for title, rows in sheets.items():
            if rows and not any(any(cells[1:]) for _, cells in rows):
                entries = [cells[0].strip() for cells in tops[title]]
                headers[title] = layout.wanted[0][:1], line_lists.count_header_entries(name, entries, layout)
    if not headers:
        raise _no_header(name, next((", ".join(top[0]) for top in tops.values() if top), "")[:60], layout)
    title = only_part(name, list(headers))
    names, skipped = headers[title]
    found = [
        Row(f"{name}, row {number}", zip(names, cells + [""] * len(names), strict=False))
        for number, cells in sheets[title][skipped:]
        if cells != names
    ]
    return RowSource(len(found), lambda indices: (found[index] for index in indices))


def _sheets(name: str, data: bytes) -> dict[str, list[tuple[int, list[str]]]]:
    """The number and the cells of each row that is not blank, by sheet."""
    import openpyxl

    sheets = {}
    try:
        with warnings.catch_warnings(action="ignore"):  # of styles and extensions that it does not read
            for sheet in openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True).worksheets:
                sheet.reset_dimensions()  # some programs record them wrongly, which would drop rows
                rows = enumerate(([_shown(cell) for cell in row] for row in sheet.rows), 1)
                sheets[sheet.title] = [(number, cells) for number, cells in rows if any(map(str.strip, cells))]
    except Exception as error:  # openpyxl passes on whatever its zip and XML readers raise
        cause = truncate_text(str(error), 200)
        raise InputError(f"{name} is not a readable workbook ({cause}). Save it again as .xlsx or .csv.") from error
    return sheets


def _shown(cell: Any) -> str:
    """A cell as it was typed. Excel stores 50% as 0.5, and May 2018 as the first of that month."""
    value = cell.value
    if value is None or cell.data_type == "e":  # a formula's error
        return ""
    style = re.sub(r'\[.*?\]|".*?"', "", cell.number_format.lower())
    if isinstance(value, datetime.datetime) and "h" not in style:
        if "d" in style and "y" in style:
            return value.date().isoformat()
        parts = {"d": value.day, "m": f"{value:%B}", "y": value.year}
        return " ".join(str(part) for code, part in parts.items() if code in style)
    if isinstance(value, datetime.time) and "s" not in style:
        return f"{value.hour}:{value.minute:02}"
    if isinstance(value, bool) or not isinstance(value, int | float):
        return str(value)
    if "%" in style:
        return f"{value * 100:.12g}%"
    return f"{value:.15g}".zfill(len(style) if set(style) == {"0"} else 0)  # Excel keeps 15 digits
