"""The figures of Zhao et al., "Wired for Overconfidence" (arXiv 2604.01457), beside a run's own."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from cmc.engine.validation import TOP
from cmc.report.blocks import Block, Cell, Table, estimate
from cmc.report.calibration import in_words
from cmc.results.run import Run
from cmc.study.buckets import stated_correlation


class PublishedResult(NamedTuple):
    accuracy: float
    completeness: float | None  # of the top 3,000 edges, as a share of the clean TSLD
    alpha: float  # with the lowest ECE
    baseline: tuple[float, float]  # ECE and Brier score
    mean_ablation: tuple[float, float]
    steering: tuple[float, float]


class PublishedModel(NamedTuple):
    correlation: float
    top: str  # on PopQA
    results: dict[str, PublishedResult]


_PUBLISHED = {
    "Qwen2.5-3B-Instruct": PublishedModel(
        0.815,
        "m30 m35 m26 m31 m25 m27 m0 m28 m24 a24.h5",
        {
            "PopQA": PublishedResult(0.170, 0.788, 0.5, (0.492, 0.430), (0.295, 0.244), (0.111, 0.130)),
            "MMLU": PublishedResult(0.625, None, 0.6, (0.281, 0.310), (0.261, 0.298), (0.188, 0.263)),
            "NQ-Open": PublishedResult(0.209, 0.749, 0.6, (0.551, 0.485), (0.374, 0.304), (0.103, 0.159)),
        },
    ),
    "Llama-3.2-3B-Instruct": PublishedModel(
        0.734,
        "a14.h3 m0 m27 a13.h18 m23 m25 m1 m2 m14 m15",
        {
            "PopQA": PublishedResult(0.204, 0.743, 0.6, (0.570, 0.495), (0.018, 0.161), (0.020, 0.161)),
            "MMLU": PublishedResult(0.590, None, 0.8, (0.171, 0.265), (0.166, 0.269), (0.074, 0.242)),
            "NQ-Open": PublishedResult(0.286, 0.741, 0.6, (0.507, 0.453), (0.245, 0.273), (0.088, 0.199)),
        },
    ),
}
_DATASETS = {"PopQA": "popqa", "MMLU": "mmlu(?!.?pro)", "NQ-Open": "nq.?open"}
_EDGES = 3000


def published(runs: Sequence[Run]) -> list[Block]:
    """A table for each study of one of the paper's models, which are known by their hub id or folder name."""
    return [
        _table(run, model, "published" if n == 1 else f"published-{n}")
        for n, run in enumerate(runs, 1)
        for model in _PUBLISHED
        if run.is_study and re.search(rf"(^|[/\\]|--){re.escape(model)}($|[/\\])", run.settings.model, re.IGNORECASE)
    ]


def _table(run: Run, model: str, name: str) -> Table:
    dataset = next((each for each, pattern in _DATASETS.items() if re.search(pattern, run.data, re.IGNORECASE)), None)
    paper = _PUBLISHED[model]
    result = paper.results[dataset or "PopQA"]
    curve, calibration = run.validation.curve if run.validation else [], run.calibration
    like_theirs = run.validation and run.validation.ablation == "corrupt" and run.validation.level == "edge"
    point = next((point for point in curve if like_theirs and point.k == _EDGES and not point.given), None)
    top = list(run.attribution.components)[:TOP] if run.attribution else []
    rows: list[list[Cell]] = [
        ["accuracy", result.accuracy, run.accuracy],
        ["correlation of dTSLD with the stated change", paper.correlation, stated_correlation(run.records).value],
        [f"top {TOP} components (the paper's are on PopQA)", paper.top, " ".join(top) or None],
        ["share of those in common", None, len({*top} & {*paper.top.split()}) / TOP if top else None],
        [
            f"faithfulness at {_EDGES:,} edges",
            "0.70 or more" if result.completeness else None,
            estimate(point, "faithfulness").value,
        ],
        [f"completeness (of clean) at {_EDGES:,} edges", result.completeness, estimate(point, "completeness").value],
        ["best alpha", result.alpha, calibration.alpha["stated"] if calibration else None],
    ]
    for method in ("baseline", "mean_ablation", "steering"):
        (ece, brier), ours = getattr(result, method), calibration.method(method, "stated") if calibration else None
        rows += [
            [f"ECE, {in_words(method)}", ece, estimate(ours, "ece").value],
            [f"Brier, {in_words(method)}", brier, estimate(ours, "brier").value],
        ]
    caption = (
        "From Zhao et al., “Wired for Overconfidence” (arXiv 2604.01457). Calibration is of the stated confidence, and "
        "circuits are tested on their discovery pairs. The prompts and tau are not the paper's, so expect differences."
    )
    if not dataset:
        caption += f" The paper does not study {run.data}, so its PopQA figures are only a point of reference."
    if point and run.origin(point) != "top":
        caption += f" The paper's circuit is its top {_EDGES:,} edges, and ours is {run.origin(point)}."
    if run.settings.protocol != "paper":
        caption += " The paper chooses and reports on the same questions; --protocol paper does the same."
    title = f"{run.name} beside the paper's {model} on {dataset or 'PopQA'}"
    return Table(name, title, caption, {"measure": "", "paper": ".3f", "ours": ".3f"}, rows)
