"""Results as pandas data frames, and as tables in a notebook."""

import html
import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, TypeVar

from cmc.results.serial import Json, as_dict

if TYPE_CHECKING:
    from pandas import DataFrame

T = TypeVar("T")

_SHOWN = 20  # rows in a notebook


def frame(data: Iterable[Json] | Json) -> "DataFrame":
    """From rows, or from columns by name."""
    import pandas  # which takes most of a second

    return pandas.DataFrame(data)


def flat(value: object) -> Json:
    """A dataclass as one row. Each interval becomes two columns, whose names end in `low` and `high`."""
    row = as_dict(value)
    bounds = {name.removesuffix("interval"): row.pop(name) for name in list(row) if name.endswith("interval")}
    bounds |= {f"{name}_": interval for name, interval in row.pop("intervals", {}).items()}
    for prefix, interval in bounds.items():
        row[f"{prefix}low"], row[f"{prefix}high"] = interval or (math.nan, math.nan)
    return row


class Tabular:
    """A result that has a main table. A notebook shows its repr, and then that table with its text escaped."""

    def _rows(self) -> list[Json]:
        raise NotImplementedError

    def to_frame(self) -> "DataFrame":
        return frame(self._rows())

    def _repr_html_(self) -> str:
        rows = self._rows()
        cut = f"<p>The first {_SHOWN} of {len(rows):,} rows.</p>" * (len(rows) > _SHOWN)
        return f"<p>{html.escape(repr(self))}</p>{frame(rows[:_SHOWN]).to_html(index=False, escape=True)}{cut}"


class TabularList(Tabular, list[T]):
    """A list of dataclasses, each of which is a row of its table."""

    def _rows(self) -> list[Json]:
        return list(map(flat, self))
