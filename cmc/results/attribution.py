"""A run's scores. `Model.attribute` and the attribution stage both make them, and they save and load themselves."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from cmc.arguments import validate_arguments
from cmc.engine.attribution import BY_PAIR, Attribution
from cmc.engine.graph import Graph
from cmc.engine.intervals import Estimate, margin
from cmc.engine.mask import Mask
from cmc.engine.validation import get_max_circuit_size
from cmc.errors import InputError
from cmc.models.isolation import isolated
from cmc.results.attribution_summary import AttributionSummary, MaskSummary, positions
from cmc.results.folder import ATTRIBUTION, PAIRS, SCORES, RunFolder
from cmc.results.frames import Tabular, flat, frame
from cmc.results.pairs import Selection
from cmc.results.serial import Json, as_dict
from cmc.results.sites import Site, find_site
from cmc.study.settings import Settings
from cmc.study.tasks import pairs_of

if TYPE_CHECKING:
    from pandas import DataFrame

_TENSORS = (
    *BY_PAIR,
    "positions",
    "sampled",
    "neurons",
    "moments",
)  # stored under the names of their fields


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class AttributionResult(Attribution, Tabular):
    """What a run's release did not store is empty.

    That is `peaks`, `sampled` and `neurons` up to 0.5, every per-pair tensor up to 0.2, and `positions` in 0.1.
    """

    settings: Settings
    summary: AttributionSummary
    estimates: Tensor  # of each edge's effect. They are `scores`, except that a mask keeps those that it started from.
    halves: Tensor | None = None  # the summed scores of each half of the pairs, [2, sources, destinations]
    selection: Selection | None = None  # the pairs; a result that was loaded leaves them in its folder

    @staticmethod
    def of(
        found: Attribution,
        mask: Mask | None,
        settings: Settings,
        selection: Selection,
        seconds: float,
        width: int,
        decode: Callable[[list[int]], str],
    ) -> "AttributionResult":
        """`mask` was learned from `found`, if one was."""
        final, about = found, None
        if mask and settings.edges:
            final = replace(found, scores=mask.rescore(found.scores), learned=settings.edges)
            about = MaskSummary(
                edges=settings.edges,
                connected=final.graph.connected(final.circuit()),
                sizes=mask.sizes,
                candidates=len(mask.ranking),
                losses=mask.losses,
            )
        summary = replace(
            AttributionSummary.of(found, final.scores, settings, seconds),
            mask=about,
            width=width,
            positions=positions(pairs_of(selection.discovery, settings.metric_name), decode),
        )
        return AttributionResult(
            **as_dict(final), settings=settings, summary=summary, estimates=found.scores, selection=selection
        )

    @staticmethod
    def load(folder: RunFolder) -> "AttributionResult":
        folder.need(ATTRIBUTION, "attribute")
        settings, summary, stored = folder.settings(), AttributionSummary.load(folder), folder.read_tensors(SCORES)
        graph = Graph(summary.layers, summary.heads)
        empty = dict.fromkeys(("outgoing", "incident"), torch.empty(0, len(graph.components)))
        tensors: dict[str, Any] = {name: stored.get(name, empty.get(name, torch.empty(0))) for name in _TENSORS}
        with folder.reading(SCORES):
            tensors["positions"] = stored["positions"] if summary.positions else torch.empty(len(graph.components), 0)
            tensors |= {"estimates": stored["eap_ig" if summary.mask else "edges"], "halves": stored.get("halves")}
            return AttributionResult(
                graph, stored["edges"], learned=settings.edges, settings=settings, summary=summary, **tensors
            )

    def write(self, folder: RunFolder) -> None:
        """Into a folder that the caller holds for these settings. The summary goes last, as the sign of the rest."""
        assert self.selection
        tensors = {name: getattr(self, name) for name in (*_TENSORS, "halves")}
        tensors |= {"edges": self.scores, "eap_ig": self.estimates if self.learned else None}
        folder.forget(ATTRIBUTION)
        self.selection.write(folder)
        folder.write_tensors(SCORES, {name: tensor for name, tensor in tensors.items() if tensor is not None})
        folder.write_json(ATTRIBUTION, self.summary)

    @isolated
    @validate_arguments
    def save(self, folder: str | Path) -> Path:
        """Write a run folder that the commands accept. It must be new or empty, or already hold these very scores."""
        if not self.selection or not self.settings.pairs:
            raise InputError("These scores are already in a run folder. Copy that folder.")
        run = RunFolder(folder)
        settings = replace(self.settings, pairs=str(run.path.absolute() / PAIRS))
        self._refuse_overwriting(run, settings)  # before the lock leaves its file in another's folder
        with run.locked():
            self._refuse_overwriting(run, settings)
            if not run.has(ATTRIBUTION):
                with run.claimed(settings, Settings):
                    self.write(run)
        return run.path

    def _refuse_overwriting(self, run: RunFolder, settings: Settings) -> None:
        if not run.path.is_file() and run.is_empty:
            return
        is_own = run.has("run.json") and run.settings() == settings
        if not is_own or (run.has(ATTRIBUTION) and not torch.equal(run.read_tensor(SCORES, "edges"), self.scores)):
            raise InputError(f"{run.path} holds something other than these scores. Save to a new or empty folder.")

    @property
    def first_pass(self) -> Attribution:
        """The scores that a mask starts from."""
        own = {field.name: getattr(self, field.name) for field in fields(Attribution)}
        return replace(Attribution(**own), scores=self.estimates, learned=None)

    @property
    def size(self) -> int:
        """The number of edges in the run's circuit: a mask's size, or else the one that the summary records."""
        return self.learned or self.summary.circuit_size or get_max_circuit_size(self.graph)

    @cached_property
    def components(self) -> dict[str, float]:
        """Every component's score, by rank."""
        return {each.name: each.score for each in self.summary.components}

    @property
    def node_scores(self) -> Tensor:
        return torch.tensor([self.components[name] for name in self.graph.components])

    @property
    def has_per_pair_values(self) -> bool:
        return len(self.keys) > 0

    @property
    def estimate_margins(self) -> Tensor | None:
        """Half the width of the 95% interval of each of the `estimates`. None with too few pairs."""
        return margin(self.estimates, self.moments, self.keys)

    @validate_arguments
    def top_components(self, count: int = 10) -> dict[str, float]:
        """The heads and MLPs with the largest outgoing scores, by magnitude."""
        ranked = sorted(self.summary.components, key=lambda each: -abs(each.outgoing))
        return {each.name: each.outgoing for each in ranked[:count]}

    def component(self, name: str) -> Estimate:
        """A component's score, with its interval."""
        return next(Estimate(each.score, each.interval) for each in self.summary.components if each.name == name)

    def at_last_token(self, component: str) -> float | None:
        """The share of its outgoing score. Where the earlier tokens pull the other way, it is over 1.

        None for a log-probability, whose last tokens may be the answer's and not the prompt's.
        """
        row = self.positions[self.graph.row(component) - 1]
        return float(row[-1] / row.sum()) if row.sum() and self.settings.metric != "log-prob" else None

    def locate_component(self, component: str) -> Site | None:
        """Return the tokens at which most of the component's outgoing score lies, if its positions are known."""
        if not self.summary.positions or self.settings.metric == "log-prob":
            return None
        return find_site(self.positions[self.graph.row(component) - 1], self.summary.positions)

    @isolated
    @validate_arguments
    def to_frame(self, table: Literal["components", "edges"] = "components") -> "DataFrame":
        """A row for each component or each edge, by rank. A mask's edges are in its order, with the `estimates`."""
        if table == "components":
            return super().to_frame()
        if table != "edges":
            raise InputError(f"Unknown table {table!r}. Use components or edges.")
        graph, margins = self.graph, self.estimate_margins
        ranking = graph.ranking(self.scores.abs())
        score = self.estimates.flatten()[ranking].numpy()
        reach = math.nan if margins is None else margins.flatten()[ranking].numpy()
        sources = [graph.sources[row] for row in (ranking // graph.shape[1]).tolist()]
        destinations = [graph.destinations[column] for column in (ranking % graph.shape[1]).tolist()]
        names = {"name": list(map(graph.edge_name, ranking.tolist())), "source": sources, "destination": destinations}
        return frame(names | {"score": score, "low": score - reach, "high": score + reach})

    def _rows(self) -> list[Json]:
        return list(map(flat, self.summary.components))

    def __repr__(self) -> str:
        mask = f", with a learned circuit of {self.learned:,}" if self.learned else ""
        return (
            f"<Attribution of {self.graph.edges:,} edges on {self.summary.pairs:,} pairs by "
            f"{self.settings.method_label}{mask}; top components {', '.join(list(self.components)[:3])}>"
        )
