"""The rows of a CSV, TSV, Excel, JSON, JSON Lines or Parquet file, each with its place in the file."""

import gzip
import io
import zipfile
import zlib
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from cmc.errors import InputError
from cmc.files import user_path
from cmc.study.grids import read_delimited, read_workbook
from cmc.study.json_records import read_json
from cmc.study.questions import sample
from cmc.study.rows import Integer, Layout, MissingColumnError, Row, RowSource, format_names, truncate_text

__all__ = ["MAX_BYTES", "Integer", "Layout", "Row", "open_table", "read_rows"]

MAX_BYTES = 100_000_000


def read_rows(path: str | Path, layout: Layout, limit: int | None = None, seed: int = 0) -> list[Row]:
    """The rows that are not blank, or the same ones that `sample` would pick from them."""
    table = open_table(path, layout)
    return list(table.rows(sample(range(table.size), limit, seed)))


def open_table(path: str | Path, layout: Layout) -> RowSource:
    """The file's extension gives its format. Its structure and its first row's columns are checked."""
    path = user_path(path)
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    data = _read_bytes(path)
    if suffix not in _READERS:
        raise InputError(f"{path} is not a file of a known format. Save it as {', '.join(_READERS)}.")
    if layout.records and suffix not in (".json", ".xlsx"):
        raise InputError(f"--column records= names a sheet or a JSON list, and {path.name} has neither. Drop it.")
    try:
        table = _READERS[suffix](path.name, data, layout)
    except UnicodeDecodeError as error:
        lines = enumerate(io.BytesIO(data), 1)
        line = next((number for number, text in lines if text.decode(errors="ignore").encode() != text), 1)
        raise InputError(f"{path.name}, line {line}: not UTF-8 text. Save the file as UTF-8.") from error
    if not table.size:
        raise InputError(f"{path} has no rows. Add at least one.")
    (first,) = table.rows([0])
    if missing := [names[0] for names in layout.wanted if not _has_column(first, names, layout)]:
        found = format_names(list(_paths(first))) or "nothing"
        raise MissingColumnError(
            f"{first.source}: no '{missing[0]}' among the fields ({found}). Add it, or name yours with --column.", first
        )
    return table


def _has_column(row: Row, names: tuple[str, ...], layout: Layout) -> bool:
    """A required column inside a null object counts as present, because each row is checked for it later."""
    is_required = any(names == layout.roles[role] for role in layout.required)
    return any(row.values(name) or (is_required and row.values(name.partition(".")[0]) == [None]) for name in names)


def _paths(row: Row) -> Iterator[str]:
    """Each field's name, dotted where it is inside an object."""
    for name in row.names:
        inner = row.inner(row.values(name)[0])
        yield from (f"{name}.{path}" for path in _paths(inner)) if inner else [name]


def _read_bytes(path: Path) -> bytes:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is not readable gzip ({error}). Compress or download it again.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from error
    _check_size(path.name, len(data))
    return data


def _check_size(name: str, size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(f"{name} holds more than the limit of {MAX_BYTES // 10**6} MB. Save fewer rows.")


def _read_excel(name: str, data: bytes, layout: Layout) -> RowSource:
    size = 0
    with suppress(zipfile.BadZipFile, NotImplementedError, ValueError):  # read_workbook says what is wrong
        size = sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(data)).infolist())
    _check_size(name, size)
    return read_workbook(name, data, layout)


def _read_parquet(name: str, data: bytes, layout: Layout) -> RowSource:
    import pyarrow
    import pyarrow.parquet

    @contextmanager
    def readable() -> Iterator[None]:
        try:
            yield
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
            cause = truncate_text(str(error), 200)
            raise InputError(f"{name} is not readable Parquet ({cause}). Save or download it again.") from error

    with readable():
        file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data))
        _check_size(name, sum(file.metadata.row_group(i).total_byte_size for i in range(file.num_row_groups)))

    def rows(indices: Sequence[int]) -> Iterator[Row]:
        start = done = 0
        with readable():
            batches = file.iter_batches(use_threads=False)
            while done < len(indices):
                if (batch := next(batches, None)) is None:
                    raise OSError("it has fewer rows than it declares")
                own = indices[done : bisect_left(indices, start + len(batch))]
                records = batch.take([index - start for index in own]).to_pylist() if own else []
                for index, record in zip(own, records, strict=True):
                    yield Row(f"{name}, row {index + 1}", record.items())
                start, done = start + len(batch), done + len(own)

    return RowSource(file.metadata.num_rows, rows)


_READERS: dict[str, Callable[[str, bytes, Layout], RowSource]] = {
    ".csv": read_delimited,
    ".tsv": read_delimited,
    ".txt": read_delimited,
    ".xlsx": _read_excel,
    ".json": read_json,
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".parquet": _read_parquet,
}
