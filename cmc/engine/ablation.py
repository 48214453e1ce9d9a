"""Mean and zero ablation: what stands in for a node's output, in place of the corrupt run's.

The ablated run shares no prefix with the clean one, and has no corrupt prompt. A prompt's first token has its own mean:
its activations can be hundreds of times larger than the others', and would dominate a mean over all positions.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Literal

import torch
from torch import Tensor

from cmc.engine.pairs import Constants, Grid, Pair, grids
from cmc.engine.path import PathStream
from cmc.models.decoder import Attention, Decoder, Sublayer
from cmc.models.isolation import isolated
from cmc.models.memory import Keeps, default_budget
from cmc.models.rows import Rows

Ablation = Literal["corrupt", "mean", "zero"]


@isolated
def _zeros(model: Decoder) -> Constants:
    config = model.config
    shapes = [config.width], [config.layers, config.heads * config.head_dim], [config.layers, config.width]
    return Constants(*(torch.zeros(2, *shape) for shape in shapes))


@isolated
def sums(model: Decoder, pairs: Sequence[Pair], memory: int | None = None) -> Constants:
    """Sum the nodes' outputs over the clean prompts' first tokens, and over their other tokens."""
    whole = [Pair(pair.clean, pair.clean, pair.name, read=len(pair.clean)) for pair in pairs]
    total, budget = _zeros(model), memory or default_budget(model.device)
    for grid in grids(model, whole, lambda *sizes: Keeps().bytes(model, *sizes), budget):
        for each, part in zip(total, _Sums(grid).sums, strict=True):
            each += part.cpu()
    return total


def constants_of(
    model: Decoder, ablation: Ablation, pairs: Sequence[Pair], parts: Callable[[], Iterable[Sequence[Tensor]]]
) -> Constants | None:
    """`parts` gives the `sums` of all the parts of these pairs, which only a mean needs."""
    if ablation != "mean":
        return _zeros(model) if ablation == "zero" else None
    later_token_count = max(1, sum(len(pair.clean) - 1 for pair in pairs))
    means = []
    for partial_sums in zip(*parts(), strict=True):
        first_total, later_total = torch.stack(partial_sums).sum(0)
        means.append(torch.stack([first_total / len(pairs), later_total / later_token_count]))
    return Constants(*means)


class _Sums(PathStream):
    def __init__(self, grid: Grid) -> None:
        super().__init__(grid, [1.0])
        first_slots = grid.marked([[0]] * grid.batch)
        later_slots = grid.marked([range(1, len(pair.clean)) for pair in grid.pairs])
        self._real = torch.stack([first_slots, later_slots])
        self._z, self._written, embedded = list[Tensor](), list[Tensor](), self._real @ self.residual()
        self.model.forward(self)
        self.sums = Constants(embedded, torch.stack(self._z, dim=1), torch.stack(self._written, dim=1))

    def write(self, sublayer: Sublayer, inner: Rows) -> Rows:
        out = super().write(sublayer, inner)
        sums, rows = (self._z, inner) if isinstance(sublayer, Attention) else (self._written, out)
        sums.append(self._real @ rows.values)
        return out
