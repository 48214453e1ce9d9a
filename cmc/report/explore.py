"""`explore.html`: one file that holds a circuit, its explanation, and the script in `web/` that draws them."""

import base64
import hashlib
import html
from dataclasses import asdict, dataclass, replace
from importlib import resources
from pathlib import Path, PurePath

from torch import Tensor

from cmc import __version__
from cmc.arguments import validate_arguments
from cmc.errors import InputError
from cmc.files import get_display_name, user_path, write_whole
from cmc.models.isolation import isolated
from cmc.report import findings_circuit
from cmc.report.blocks import estimate, show
from cmc.report.findings_explanation import describe, parting
from cmc.report.templates import filled
from cmc.results.attribution import AttributionResult
from cmc.results.explanation import Explanation
from cmc.results.run import Run
from cmc.results.serial import Json

MOST_EDGES = 30_000  # that the page holds, which is the largest default size of `validate`
_FIRST_EDGES, _NEURONS = 100, 10  # shown at first, and for an MLP
_SCRIPTS = "dom.js", "routing.js", "legend.js", "graph.js", "panel.js", "history.js", "main.js"
_MARK = b'<meta name="generator" content="CMC explore '


@dataclass(frozen=True, repr=False)
class Page:
    content: bytes

    @staticmethod
    @isolated
    def of(run: Run) -> "Page":
        if not (found := run.attribution):
            raise InputError(f"{run.path} has no scores. Run `attribute` first.")
        run = replace(run, path="RUN")  # the page is for sending, so it holds no local path
        web = resources.files("cmc.report") / "web"
        script = "\n".join((web / name).read_text("utf-8") for name in _SCRIPTS)
        data = _circuit(run, found) | _explained(run, run.explanation)
        page = filled(
            "web/explore.html",
            title=f"{get_display_name(run.model)} on {PurePath(run.data).name}",
            version=__version__,
            data=_rounded(data),
            styles=(web / "explore.css").read_text("utf-8"),
            script=script,
            digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        )
        return Page(page)

    @validate_arguments
    def save(self, path: str | Path) -> Path:
        """It replaces only another such page."""
        path = user_path(path)
        if path.exists() and _MARK not in path.read_bytes():
            raise InputError(f"{path} exists, and is not a page of CMC's. Choose another name.")
        write_whole(path, self.content)
        return path

    def __repr__(self) -> str:
        return f"<Page of {len(self.content) / 1e6:.1f} MB>"

    def _repr_html_(self) -> str:
        """In a frame that cannot reach the notebook."""
        return (
            '<iframe title="Circuit" sandbox="allow-scripts allow-downloads" style="width:100%;height:760px;border:0" '
            f'srcdoc="{html.escape(self.content.decode())}"></iframe>'
        )


def _circuit(run: Run, found: AttributionResult) -> Json:
    """The edges are in the order in which `validate` chose them, so that its figures are those of what is drawn."""
    graph, validation, margins = found.graph, run.validation, found.estimate_margins
    most, priority = min(MOST_EDGES, graph.edges), found.scores.abs()
    edges = graph.ranking(priority)[:most] if run.choice == "top" else graph.greedy_ranking(priority, most)
    first = findings_circuit.components(run, found)
    notes = [first.detail, *first.caveats]
    measured, sizes = "", []
    if validation and validation.level == "edge":
        label, check = validation.quoted
        measured = f"on {findings_circuit.pairs_of(check, f'{label} pair')}, against the {validation.baseline} run"
        sizes = [
            {"k": point.k, "random": show(check.random_share(row, "faithfulness"), ".2f")}
            | {key: show(estimate(point, key), ".2f") for key in ("faithfulness", "r")}
            for row, point in enumerate(check.curve)
            if 0 < point.k <= most and not point.given
        ]
    if validation and validation.control:
        notes.append(findings_circuit.control(run, validation.control).headline)

    def at_edges(matrix: Tensor) -> list[float]:
        return matrix.flatten()[edges].tolist()

    return {
        "layers": graph.layers,
        "heads": graph.heads,
        "metric": run.metric,
        "order": "learned" if found.learned else run.choice,
        "first": min(found.learned or _FIRST_EDGES, most),
        "notes": notes,
        "measured": measured,
        "sizes": sizes,
        "scores": {each.name: [each.score, each.interval] for each in found.summary.components},
        "rankedBy": found.summary.ranked_by,
        "edges": edges.tolist(),
        "estimates": at_edges(found.estimates),
        "margins": None if margins is None else at_edges(margins),
    }


def _explained(run: Run, explanation: Explanation | None) -> Json:
    if not explanation:
        return {"components": {}, "lens": [], "examples": []}
    components = {
        each.name: asdict(replace(each, neurons=each.neurons and each.neurons[:_NEURONS]))
        | {"lines": describe(each, explanation)}
        for each in explanation.components
    }
    return {
        "components": components,
        "parting": parting(explanation, run.metric),
        "lens": list(map(asdict, explanation.layers)),
        "examples": [
            vars(each) | {"components": {n: vars(c) for n, c in each.components.items()}}
            for each in explanation.examples
        ],
    }


def _rounded(value: object) -> object:
    """Float32 has no more figures, and the rest would double the page's size."""
    if isinstance(value, dict):
        return {key: _rounded(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_rounded, value))
    return float(f"{value:.6g}") if isinstance(value, float) else value
