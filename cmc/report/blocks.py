"""What a report is made of."""

import csv
import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from cmc.engine.intervals import Estimate
from cmc.engine.validation import Point
from cmc.study.calibration_metrics import CalibrationMetrics

if TYPE_CHECKING:  # the commands print findings too, and matplotlib is slow to import
    from matplotlib.figure import Figure

Cell = str | float | Estimate | None


def estimate(row: Point | CalibrationMetrics | None, key: str) -> Estimate:
    """From a curve's point or a calibration method, which keep their intervals by name."""
    value, bounds = (getattr(row, key), row.intervals.get(key)) if row else (None, None)
    if value is None or not bounds:
        return Estimate(value, None)
    return Estimate(value, (min(value, *bounds), max(value, *bounds)))  # release 0.2's could miss it


def excludes_zero(found: Estimate) -> bool:
    return found.interval is not None and (found.interval[0] > 0 or found.interval[1] < 0)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def show(cell: Cell, form: str) -> str:
    if isinstance(cell, Estimate):
        bounds = f" [{show(cell.interval[0], form)}, {show(cell.interval[1], form)}]" if cell.interval else ""
        return show(cell.value, form) + bounds
    if cell is None:
        return "\N{EN DASH}"
    return cell if isinstance(cell, str) else format(cell, form.replace(".", "z."))  # z: no "-0.00"


@dataclass(frozen=True)
class Chart:
    name: str  # of its files
    title: str
    caption: str
    figure: "Figure"


@dataclass(frozen=True)
class Table:
    name: str  # of its file
    title: str
    caption: str
    columns: dict[str, str]  # each heading's number format, which is empty for text
    rows: Sequence[Sequence[Cell]]
    shown: int | None = None  # rows in the page; the file has all
    folded: bool = False

    @property
    def cells(self) -> list[list[tuple[str, str]]]:
        """The page's rows, as each cell's text and its column's format."""
        forms = self.columns.values()
        return [[(show(c, form), form) for c, form in zip(row, forms, strict=True)] for row in self.rows[: self.shown]]

    def csv(self) -> str:
        """Numbers are not rounded, and each end of an interval has its own column."""
        columns: list[Sequence[Cell]] = []
        for heading, *cells in zip(self.columns, *self.rows, strict=True):
            if cells and isinstance(cells[0], Estimate):
                values = [(cell.value, *(cell.interval or (None, None))) for cell in cells]
                columns += zip((heading, f"{heading} low", f"{heading} high"), *values, strict=True)
            else:
                columns.append((heading, *cells))
        text = io.StringIO()
        text.write("\ufeff")  # without a byte-order mark, Excel does not take the file for UTF-8
        csv.writer(text).writerows(map(_inert, row) for row in zip(*columns, strict=True))
        return text.getvalue()


def _inert(cell: Cell) -> Cell:
    """An apostrophe keeps a spreadsheet from running text as a formula."""
    risky = isinstance(cell, str) and (cell.lstrip().startswith(tuple("=+-@")) or cell.startswith(("\t", "\r")))
    return f"'{cell}" if risky else cell


@dataclass(frozen=True)
class Note:
    """Why a part is missing, with the command that adds it if there is one."""

    text: str
    command: str = ""


@dataclass(frozen=True)
class Finding:
    headline: str
    detail: str
    caveats: Sequence[str] = ()


Block = Chart | Table | Note
