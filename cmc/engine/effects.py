"""Exact effects: replace components' outputs in the clean run by the corrupt run's, at all positions or at the last.

Each ablation is a *row*: a copy of the clean prompt's tokens that can change, which are the pair's span or only its
last token. A row starts as a copy of the unedited one, at the first sublayer that it edits.
"""

import math
from collections.abc import Sequence
from typing import Literal, get_args

import torch
from torch import Tensor

from cmc.engine.graph import Graph
from cmc.engine.metric import Metric
from cmc.engine.pairs import Constants, Grid, Pair, grids
from cmc.engine.path import PathStream
from cmc.errors import InputError
from cmc.models.attention import attention as attend
from cmc.models.attention import causal_attention
from cmc.models.decoder import Attention, Decoder, Stream, Sublayer
from cmc.models.isolation import isolated
from cmc.models.memory import Keeps, default_budget
from cmc.models.rows import Rows, first_block_as_base

Positions = Literal["all", "last"]


@isolated
def effects(
    model: Decoder,
    pairs: Sequence[Pair],
    metric: Metric,
    ablations: Tensor,
    *,
    positions: Positions = "all",
    constants: Constants | None = None,
    neurons: Tensor | None = None,
    memory: int | None = None,
) -> Tensor:
    """The change in each pair's metric, [ablations, pairs], on the CPU.

    `ablations` is bool [ablations, components]: what each one replaces together, by the corrupt run's outputs or
    else by `constants`. With `neurons`, a bool [layers, neurons], only those are replaced of an MLP that is ablated
    alone.
    """
    if positions not in get_args(Positions):
        raise InputError(f'Unknown positions {positions!r}. Use "all" or "last".')
    if positions == "last" and any(pair.read > 1 for pair in pairs):
        raise InputError("An answer of several tokens is read at several positions, so ablate at all, not the last.")
    ablations, budget = ablations.cpu(), memory or default_budget(model.device)
    first = ablations.byte().argmax(1)
    is_ablated = [False, *ablations.any(0).tolist()]  # by source, of which the first is `input`

    def cost(prefix: int, span: int) -> int:
        ends, rows = Keeps(running=2, inner=1, keys=1).bytes(model, prefix, span), 1 + len(ablations)
        if positions == "last":  # the rows are as many more tokens
            return ends + Keeps(running=1).bytes(model, prefix + span, rows)
        return ends + Keeps(running=rows).bytes(model, prefix, span)

    changes = torch.empty(len(ablations), len(pairs))
    for grid in grids(model, pairs, cost, budget, constants):
        ends = _Changes(grid, positions == "last", neurons, is_ablated)
        passes = math.ceil(grid.batch * cost(max(pair.prefix for pair in grid.pairs), grid.span) / budget)
        if positions == "last":  # a pair's rows score each other's keys, and another pass adds only an unedited row
            passes = max(passes, math.ceil(grid.batch * len(ablations) / max(1, grid.cache.tokens_a_pass)))
        for rows in first.argsort(stable=True).chunk(passes):
            replaced = torch.nn.functional.pad(ablations[rows], (1, 0, 1, 0))  # row 0 is the unedited one
            hidden = model.forward(_Ablations(ends, replaced, [0, *(first[rows] + 1).tolist()]))
            values = grid.finite(metric(hidden, grid.indices, hidden[0]).detach())
            changes[rows[:, None], grid.indices.cpu()] = (values[1:] - values[0]).cpu()
    return changes


class _Changes(PathStream):
    """Runs a grid's two ends, and keeps how each sublayer's output differs between them where it is patched."""

    def __init__(self, grid: Grid, last_only: bool, neurons: Tensor | None, is_ablated: list[bool]) -> None:
        super().__init__(grid)
        self._is_ablated = is_ablated
        self.last_only, self._neurons = last_only, neurons
        self.changes: dict[Sublayer, Tensor] = {}  # of z, or of the MLP's output
        self.prompts: dict[Sublayer, list[Tensor]] = {}  # the clean prompts' keys and values, without the last token's
        self.model.forward(self)

    def patched(self, slots: Tensor) -> Tensor:
        return self.grid.last_slots(slots) if self.last_only else slots

    def attend(self, attention: Attention, qkv: Rows) -> Tensor:
        if self.last_only:
            _, *kv, _ = self.grid.sides[-1].inputs(attention.heads, qkv, self.grid.past(attention))
            self.prompts[attention] = [self.ends(each)[1][:, :-1].clone() for each in kv]
        return super().attend(attention, qkv)

    def write(self, sublayer: Sublayer, inner: Rows) -> Rows:
        out = super().write(sublayer, inner)
        if not any(self._is_ablated[Graph.of(self.model).sources_of(sublayer)]):
            return out
        if isinstance(sublayer, Attention) or self._neurons is None:
            change = self.change(inner if isinstance(sublayer, Attention) else out, sublayer)
        else:
            chosen = self._neurons[sublayer.layer].nonzero()[:, 0].to(self.model.device)
            change = self.change(inner)[:, chosen].float() @ sublayer.writer.weight[:, chosen].float().T
        self.changes[sublayer] = self.patched(change).float()
        return out


class _Ablations(Stream):
    """`replaced` is bool [rows, sources], and `starts` are each row's first replaced source, in rising order."""

    def __init__(self, ends: _Changes, replaced: Tensor, starts: list[int]) -> None:
        super().__init__(ends.model, ends.patched(ends.grid.embedded()[1]))
        self._ends, self._replaced, self._starts, self._tokens = ends, replaced, starts, len(self.residual())
        self._weights = replaced.float().to(self.model.device)

    def attend(self, attention: Attention, qkv: Rows) -> Tensor:
        grid, side = self._ends.grid, self._ends.grid.sides[-1]
        if not self._ends.last_only:
            return causal_attention(*side.inputs(attention.heads, qkv, grid.past(attention))).flatten(0, 1).flatten(1)
        # A pair's rows are its queries. Each sees the clean prompt before its last token, and itself.
        q, kv = (self._by_row(each).transpose(0, 1) for each in attention.heads(qkv, grid.last_slots(side.angles)))
        k, v = (torch.cat(each, dim=1) for each in zip(self._ends.prompts[attention], kv.unbind(2), strict=True))
        itself = torch.eye(q.shape[1], dtype=torch.bool, device=q.device).expand(grid.batch, -1, -1)
        visible = torch.cat([side.visible[:, -1:, :-1].expand(-1, q.shape[1], -1), itself], dim=2)
        return attend(q, k, v, visible).transpose(0, 1).flatten(0, 1).flatten(1)

    def write(self, sublayer: Sublayer, inner: Rows) -> Rows:
        """Start the rows that begin here, and turn the replaced outputs from live into corrupt ones."""
        out, sources = super().write(sublayer, inner), Graph.of(self.model).sources_of(sublayer)
        outputs = sublayer.outputs if isinstance(sublayer, Attention) else lambda rows: rows[None]
        x = self._by_row(self.residual())
        again = self._replaced[: len(x), sources].any(1).nonzero()[:, 0].to(x.device, non_blocking=True)
        x = torch.cat([x, x[:1].expand(sum(start < sources.stop for start in self._starts) - len(x), -1, -1)])
        if (change := self._ends.changes.get(sublayer)) is not None:
            x.flatten(1).addmm_(self._weights[: len(x), sources], outputs(change).flatten(1), alpha=-1)
        if len(again):  # these rows were already running, so their live output is no longer the clean one
            live = self._by_row((inner if isinstance(sublayer, Attention) else out).values)
            drift = torch.unflatten(outputs((live[again] - live[0]).flatten(0, 1)), 1, (-1, self._tokens))
            x[again] -= torch.einsum("rc,crbd->rbd", self._weights[again, sources], drift)
        self.restart(x.flatten(0, 1), first_block_as_base(len(x), self._tokens, self.model.embedding))
        return out

    def finish(self) -> Tensor:
        """[rows, batch, read * width]."""
        grid = self._ends.grid
        return torch.unflatten(self._by_row(super().finish()), 1, (grid.batch, -1))[:, :, -grid.read :].flatten(2)

    def _by_row(self, tensor: Tensor) -> Tensor:
        return torch.unflatten(tensor, 0, (-1, self._tokens))
