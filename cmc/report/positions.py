"""Where in the prompt each top component scores."""

import numpy as np
from matplotlib.colors import SymLogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from cmc.report.blocks import Block, Chart, Note, Table
from cmc.report.style import DIVERGING, GREY, label, panels
from cmc.results.attribution import AttributionResult
from cmc.results.attribution_summary import Position
from cmc.results.run import Run

_COMPONENTS, _TOKENS = 15, 48  # as many as can be labelled


def positions(run: Run, scores: AttributionResult) -> list[Block]:
    if not scores.summary.positions:
        return [Note("This run was made before scores were kept by token position. To get them:", run.again())]
    names, tokens = list(scores.components)[:_COMPONENTS], scores.summary.positions
    values = scores.positions[[scores.graph.components.index(name) for name in names]].numpy()
    columns = {"offset": "d", "token": "", "share": ".0%", "differs": ".0%", "pairs": ","}
    rows = [
        [*(getattr(token, column) for column in columns), *at]
        for token, at in zip(tokens, values.T.tolist(), strict=True)
    ]
    caption = (
        "Each component's outgoing score at each token, with the prompts aligned at their ends. A row's magnitudes "
        "sum to 100%, so opposite signs do not cancel here, as they do in the score. A token is named where "
        "most pairs have it; otherwise its offset from the end is given. Tokens before the first difference score "
        "zero, and are left out."
    )
    if run.settings.metric == "log-prob":
        caption += (
            " Each prompt is followed by its answer, up to the answer's last token, so the ends are the answers'."
        )
    key = (
        "Of the pairs that reach this far back, “share” have this token in the clean prompt, and “differs” have "
        "another in the corrupt prompt than in the clean one."
    )
    columns |= dict.fromkeys(names, "+.4f")
    return [
        Chart("positions", "Where in the prompt each component matters", caption, _by_token(names, values, tokens)),
        Table("positions", "Scores by token position", key, columns, rows[::-1], _TOKENS, folded=True),
    ]


def _by_token(names: list[str], values: np.ndarray, tokens: list[Position]) -> Figure:
    shares = values / np.abs(values).sum(1, keepdims=True).clip(1e-30)
    half = tokens[-1].pairs / 2
    ticks = [label(t.token.replace(" ", "␣"), 14) if t.share * t.pairs > half else f"({t.offset})" for t in tokens]
    differs = [token.differs for token in tokens]
    if len(tokens) > _TOKENS:
        shares = np.column_stack([shares[:, :-_TOKENS].sum(1), shares[:, -_TOKENS:]])
        ticks, differs = ["(all earlier)", *ticks[-_TOKENS:]], [float(np.mean(differs[:-_TOKENS])), *differs[-_TOKENS:]]
    figure, (above, below) = panels(4.3, rows=2, height_ratios=[1, 5])
    at, limit = range(len(ticks)), np.abs(shares).max() or 1
    above.bar(at, differs, 1, color=GREY)
    above.set(ylabel="Prompts\ndiffer", ylim=(0, 1), yticks=[0, 1], xticks=[], xlim=(-0.5, len(ticks) - 0.5))
    above.yaxis.set_major_formatter(PercentFormatter(1))
    scale = SymLogNorm(0.03, vmin=-limit, vmax=limit)
    mesh = below.pcolormesh(at, range(len(names)), shares, cmap=DIVERGING, norm=scale)
    below.set_xticks(at, ticks, rotation=90, fontsize=6.5)
    below.set_yticks(range(len(names)), names)
    below.set(xlabel="Token of the clean prompt", ylabel="Component", ylim=(len(names) - 0.5, -0.5))
    marks = [-1, -0.3, -0.1, -0.03, 0, 0.03, 0.1, 0.3, 1]
    bar = figure.colorbar(mesh, ax=below, ticks=marks, format=PercentFormatter(1, decimals=0), pad=0.02)
    bar.set_label("Share of the row's total magnitude")
    return figure
