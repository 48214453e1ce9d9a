"""What a kind of file holds, and one record of it."""

import re
import shlex
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from cmc.errors import InputError

# A pattern for the `key` of a column that only numbers the rows.
ID_COLUMNS = r"(?:question)?(?:id|number)|idx|index|unnamed\d*|"
_NUMBER_SIGN = re.compile(r"[#\u2116][\s.:)\]]*\Z")
_MAX_LISTED_NAMES = 12
_MAX_NAME_LENGTH = 40
_MAX_MESSAGE_LENGTH = 500


@lru_cache(maxsize=1024)
def key(name: str) -> str:
    """Column names match whatever their case, spaces and punctuation. A final "#" is the word "number"."""
    return "".join(filter(str.isalnum, _NUMBER_SIGN.sub("number", name))).casefold()


def truncate_text(text: str, max_length: int = 60) -> str:
    """Return `text`, with its middle replaced by "..." if it has more than `max_length` characters."""
    if len(text) <= max_length:
        return text
    return f"{text[: max_length // 2]}...{text[-(max_length // 2) :]}"


def format_names(names: Sequence[str]) -> str:
    """Return a one-line list of column names for an error message. Its length does not depend on the file's size."""
    listed = ", ".join(" ".join(truncate_text(name, _MAX_NAME_LENGTH).split()) for name in names[:_MAX_LISTED_NAMES])
    omitted_count = len(names) - _MAX_LISTED_NAMES
    return f"{listed} and {omitted_count:,} more" if omitted_count > 0 else listed


def format_flag(role: str, name: str) -> str:
    """Return the --column flag that gives `role` to the column `name`, quoted for a shell."""
    return f"--column {shlex.quote(f'{role}={truncate_text(name)}')}"


@dataclass(frozen=True)
class Layout:
    """What a kind of file holds."""

    roles: dict[str, tuple[str, ...]]  # the names that each role's column may have, the usual one first
    required: tuple[str, ...]  # roles
    trim: bool  # whether spaces after a delimiter are padding
    guess_header: Callable[[list[str]], Sequence[str]] = lambda first_row: ()
    rare: tuple[str, ...] = ()  # names that could mean something else, and count only where their role has no other
    chosen: tuple[str, ...] = ()  # the columns that the user named, which must all be there
    records: str | None = None  # the sheet, or the list in a JSON object, that the user named
    text_role: str | None = None  # the role whose cells are sentences, in which a comma may be punctuation
    inherited_role: str | None = None  # the role that a nested JSON record takes from the object around it
    ignored_roles: tuple[str, ...] = ()  # roles whose columns the user asked not to read

    def naming(self, columns: Sequence[str]) -> "Layout":
        """With the user's own names, each written role=name. A named column gives up its usual role."""
        named: dict[str, tuple[str, ...]] = {}
        allowed = [*self.roles, "records"]
        for role, _, name in (column.partition("=") for column in dict.fromkeys(columns)):
            if role not in allowed or not key(name):
                raise InputError(f"Cannot use --column {role}={name}. Write ROLE=NAME, for {', '.join(allowed)}.")
            named[role] = (*named.get(role, ()), name)
        records = named.pop("records", (None,))[-1]
        chosen = tuple(name for names in named.values() for name in names)
        taken = set(map(key, chosen))
        left = {role: tuple(name for name in names if key(name) not in taken) for role, names in self.roles.items()}
        rare = tuple(name for name in self.rare if key(name) not in taken)
        for role in self.required:
            if role not in named and set(left[role]) <= set(rare):
                raise InputError(f"The column {role} has been given another role. Add --column {role}=NAME.")
        return replace(self, roles=left | named, rare=rare, chosen=chosen, records=records)

    @property
    def wanted(self) -> list[tuple[str, ...]]:
        """The accepted names of each column that must be there."""
        return list(dict.fromkeys([*(self.roles[role] for role in self.required), *((name,) for name in self.chosen)]))

    @property
    def accepts_line_list(self) -> bool:
        """Whether a file may be a list of texts, because only the column of `text_role` is required."""
        return self.required == (self.text_role,) and len(self.wanted) == 1

    def missing(self, names: Iterable[str]) -> list[str]:
        """The wanted columns that are not among these. A dotted path needs only its first part."""
        keys = set(map(key, names))
        return [
            column[0]
            for column in self.wanted
            if not any(key(name) in keys or key(name.partition(".")[0] or name) in keys for name in column)
        ]

    def columns(self, row: "Row", role: str) -> list[str]:
        """Those of the role's names under which this row has a column."""
        found = [name for name in self.roles[role] if row.values(name)]
        return [name for name in found if name not in self.rare] or found[:1]

    def get_unread_items(self, row: "Row") -> list[tuple[str, object]]:
        """Return (name, value) for each column of `row` that has no role."""
        role_keys = {key(name.partition(".")[0]) for role in self.roles for name in self.columns(row, role)}
        return [(name, value) for name, value in row.items if key(name) not in role_keys]


class Integer(str):
    """A whole number in a JSON file, as it was written."""


class Row:
    """One record, or an object inside one."""

    def __init__(self, source: str, cells: Iterable[tuple[str, object]]) -> None:
        self.source = source
        self.items = list(cells)
        self.names = [name for name, _ in self.items]  # of the columns, as the user wrote them
        self.cells: dict[str, list[object]] = {}  # by key
        for name, value in self.items:
            self.cells.setdefault(key(name), []).append(value)

    def get(self, *names: str) -> object:
        """The value of the column with one of these names, or None."""
        values = [value for name in names for value in self.values(name)]
        if len(values) > 1:
            found = format_names([name for name in self.names if key(name) in map(key, names)])
            raise self.error(
                f"{len(values)} columns give '{names[0]}' ({found}). Name one with --column, or remove the others."
            )
        return values[0] if values else None

    def values(self, name: str) -> list[object]:
        """The value of each column of this name, which may be a dotted path: `answer.value`, `answers.0.text`."""
        if (values := self.cells.get(key(name))) or "." not in name:
            return values or []
        first, _, rest = name.partition(".")
        return [found for value in self.cells.get(key(first), []) for found in self._follow(value, rest)]

    def inner(self, value: object) -> "Row | None":
        """The fields of a cell that holds an object. JSON's come as a tuple of pairs, and Parquet's as a dict."""
        if isinstance(value, dict):
            return Row(self.source, ((str(name), field) for name, field in value.items()))
        return Row(self.source, value) if isinstance(value, tuple) else None

    def _follow(self, value: object, path: str) -> list[object]:
        if not isinstance(value, list):
            return inner.values(path) if (inner := self.inner(value)) else []
        first, _, rest = path.partition(".")
        if first.isdecimal():
            item = value[int(first) : int(first) + 1]
            return self._follow(item[0], rest) if item and rest else item
        each = [found for item in value for found in self._follow(item, path)]
        return [each] if each else []

    def error(self, message: str) -> InputError:
        return InputError(f"{self.source}: {truncate_text(message, _MAX_MESSAGE_LENGTH)}")


class MissingColumnError(InputError):
    """The first row of a file lacks a required column. `row` has a default so that the error can be unpickled."""

    def __init__(self, message: str, row: Row | None = None) -> None:
        super().__init__(message)
        self.row = row


@dataclass(frozen=True)
class RowSource:
    """A file whose rows have been counted. Only those that are asked for are built."""

    size: int
    rows: Callable[[Sequence[int]], Iterable[Row]]  # takes ascending indices


def only_part(file: str, names: Sequence[str]) -> str:
    """The one sheet or list that holds records. Several may be a train and a test split."""
    if len(names) > 1:
        flag = format_flag("records", names[0])
        raise InputError(f"{file} holds records under {format_names(names)}. Choose with {flag}.")
    return names[0]
