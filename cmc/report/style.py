"""How figures look, and how they become files."""

import io
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import matplotlib.style
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure

# Okabe and Ito's colour-blind safe palette. Series also differ in marker or line style.
BLUE, RED, GREEN, ORANGE, PINK, SKY, GREY = "#0072B2", "#D55E00", "#009E73", "#E69F00", "#CC79A7", "#56B4E9", "#777777"
SERIES: list[dict[str, Any]] = [
    {"color": colour, "marker": marker}
    for colour, marker in zip((BLUE, RED, GREEN, PINK, ORANGE, SKY, GREY), "os^DvPX", strict=True)
]
GUIDE: dict[str, Any] = {"color": GREY, "linewidth": 0.7, "linestyle": ":", "zorder": 0}
DIVERGING = "RdBu_r"

_WIDTH, _DPI, _FONT = 6.75, 220, "DejaVu Sans"  # the width is in inches: two columns of a paper
_STYLE = {
    "font.family": _FONT,
    "font.size": 8,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "lines.linewidth": 1.2,
    "lines.markersize": 4,
    "pdf.fonttype": 42,  # TrueType; publishers refuse the default Type 3
    "text.parse_math": False,
}


def styled() -> AbstractContextManager[None]:
    """Figures are drawn and saved inside this, which also keeps the user's own matplotlibrc out of them."""
    return matplotlib.style.context(["default", _STYLE])


def panels(height: float, columns: int = 1, rows: int = 1, **options: Any) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(_WIDTH, height), dpi=_DPI, layout="constrained")
    return figure, list(figure.subplots(rows, columns, squeeze=False, **options).flat)


def legend(figure: Figure, columns: int = 4) -> None:
    """One legend under all the panels, with each label once."""
    entries = {
        label: handle for axes in figure.axes for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    figure.legend(list(entries.values()), list(entries), loc="outside lower center", ncols=columns)


def label(text: str, most: int) -> str:
    """The user's text on one short line, with escapes for what does not print or is not in the font."""
    shown = "".join(c if c.isprintable() and ord(c) in _glyphs() else ascii(c)[1:-1] for c in text)
    return shown if len(shown) <= most else shown[: most - 1] + "…"


@cache
def _glyphs() -> frozenset[int]:
    return frozenset(font_manager.get_font(font_manager.findfont(_FONT)).get_charmap())


def images(figure: Figure) -> dict[str, bytes]:
    """The figure's files by suffix. They hold no date, so the same run gives the same bytes."""
    if engine := figure.get_layout_engine():  # once, in place of a trial drawing for each file
        engine.execute(figure)
        figure.set_layout_engine(None)
    png, pdf = io.BytesIO(), io.BytesIO()
    figure.savefig(png, format="png")
    figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    return {"png": png.getvalue(), "pdf": pdf.getvalue()}
