"""The forward pass over a grid of pairs, at several points of the path from corrupt (0) to clean (1)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cmc.engine.pairs import Grid, Side
from cmc.models.attention import causal_attention
from cmc.models.decoder import MLP, Attention, Stream, Sublayer
from cmc.models.rows import Rows, first_block_as_base

ENDS = (0.0, 1.0)


class PathStream(Stream):
    """Rows are [point, pair, slot], flattened. The last MLP has only the slots that the metric reads."""

    def __init__(self, grid: Grid, points: Sequence[float] = ENDS) -> None:
        self.grid, self.points = grid, points
        self.alphas = torch.tensor(points).to(grid.model.device, non_blocking=True)
        self._layouts = Side.joined([grid.sides[-(point == 1)] for point in points])
        self.offsets: dict[Sublayer, Tensor] = {}  # what the corrupt end computes, less the constant that it writes
        x = torch.lerp(*grid.embedded(), self.alphas[:, None, None]).flatten(0, 1)
        super().__init__(grid.model, x, first_block_as_base(len(points), grid.tokens, grid.model.embedding))

    def read(self, sublayer: Sublayer) -> Rows:
        if sublayer is self.model.layers[-1].mlp:
            base = first_block_as_base(len(self.points), self.grid.batch * self.grid.read, self.model.embedding)
            self.restart(self.grid.last_slots(self.residual()), base)
        return super().read(sublayer)

    def attend(self, attention: Attention, qkv: Rows) -> Tensor:
        """The clean end attends in the clean layout, and every other point in the corrupt one."""
        inputs = self._layouts.inputs(attention.heads, qkv, self.grid.past(attention))
        return causal_attention(*inputs).flatten(0, 1).flatten(1)

    def write(self, sublayer: Sublayer, inner: Rows) -> Rows:
        """Under a mean or zero ablation, the corrupt end writes constants in place of the outputs that are returned."""
        out = super().write(sublayer, inner)
        if constants := self.grid.constants:
            is_mlp, x = isinstance(sublayer, MLP), self.residual()
            indices = self.grid.constant_indices
            if sublayer is self.model.layers[-1].mlp:
                indices = self.grid.last_slots(indices)
            constant = (constants.mlps if is_mlp else constants.z)[:, sublayer.layer].contiguous()
            self.offsets[sublayer] = self.ends((out if is_mlp else inner).values)[0] - constant[indices]
            written = constant if is_mlp else sublayer.writer(Rows(constant)).values
            self.ends(x)[0].copy_(self.ends(self.normed.x)[0] + written[indices])
            self.restart(x, self.base)
        return out

    def finish(self) -> Tensor:
        """[points * batch, read * width]."""
        return super().finish().view(len(self.points) * self.grid.batch, -1)

    def ends(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The rows of the corrupt end, and those of the clean end."""
        blocks = torch.unflatten(rows, 0, (len(self.points), -1))
        return blocks[self.points.index(0.0)], blocks[self.points.index(1.0)]

    def change(self, rows: Rows, sublayer: Sublayer | None = None) -> Tensor:
        """Clean less corrupt, at every slot of the grid. `sublayer` is the one whose z or output the rows are."""
        change = rows.block_difference(len(self.points), self.points.index(1.0), self.points.index(0.0))
        change = change + self.offsets[sublayer] if sublayer in self.offsets else change
        return change if len(change) == self.grid.tokens else self.grid.whole_span(change)
