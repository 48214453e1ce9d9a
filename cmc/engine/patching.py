"""Evaluate circuits: kept edges carry live values, and all others carry the corrupt run's.

Every circuit of a batch shares one corrupt run, and is computed as its difference from that run. This
is difference form with the corrupt run as the base, so half precision stays accurate.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from cmc.engine.graph import Graph
from cmc.engine.metric import Metric
from cmc.engine.pairs import Constants, Grid, Pair, as_run, grids
from cmc.engine.path import PathStream
from cmc.engine.plan import Edges, HeadsPlan, Listing, Plan
from cmc.kernels.matmul import operand_dtype
from cmc.models.attention import causal_attention
from cmc.models.decoder import MLP, Attention, Decoder, Stream, Sublayer
from cmc.models.isolation import isolated
from cmc.models.memory import Keeps, batches, default_budget
from cmc.models.ops import Normed
from cmc.models.rows import Rows

_IN_CACHE = 1 << 21  # values. A CPU takes the heads' own inputs in parts of this size, whose memory it reuses.


@dataclass(frozen=True)
class Evaluation:
    """Each pair's metric, on the CPU."""

    clean: Tensor  # [pairs]
    corrupt: Tensor
    circuits: Tensor  # [circuits, pairs]


@isolated
def evaluate(
    model: Decoder,
    pairs: Sequence[Pair],
    metric: Metric,
    circuits: Iterable[Tensor],
    *,
    constants: Constants | None = None,
    positions: Sequence[Collection[int]] | None = None,
    memory: int | None = None,
) -> Evaluation:
    """Each circuit is a bool [sources, destinations] matrix of the edges that it keeps.

    The other edges carry the corrupt run's values, or else `constants`. If `positions` lists some of each clean
    prompt's, they do so only there, and every head attends in the clean layout.
    """
    graph, budget = Graph.of(model), memory or default_budget(model.device)
    planned = [Listing.of(graph, kept, True if positions else None, bool(constants)) for kept in circuits]
    if positions:
        planned = [each._replace(clean_layout=torch.ones_like(each.clean_layout)) for each in planned]
    order = sorted(range(len(planned)), key=lambda n: (planned[n].subtracts, planned[n].dense))
    plans = _plans(model, [planned[n] for n in order], as_run(pairs, constants), budget)
    needs = [CircuitStream.keeps(model, few) for few in ([], *(plan.circuits for plan in plans))]

    values = torch.empty(2 + len(planned), len(pairs), device=model.device)
    for grid in grids(model, pairs, lambda *sizes: max(each.bytes(model, *sizes) for each in needs), budget, constants):
        run, where = CorruptRun(grid), grid.marked([positions[n] for n in grid.chosen]) if positions else None
        ran = (model.forward(CircuitStream(run, plan, where)) for plan in plans)
        hidden = torch.cat([run.clean[None], run.corrupt[None], *ran])
        values[:, grid.indices] = grid.finite(metric(hidden, grid.indices, run.clean).detach())
        del run
    values = values.cpu()
    return Evaluation(values[0], values[1], values[2:][torch.tensor(order, dtype=torch.int64).argsort()])


def _plans(model: Decoder, circuits: Sequence[Listing], pairs: Sequence[Pair], budget: int) -> list[Plan]:
    """Pairs fill a batch first. If they are few, several circuits share a pass, and so its kernel launches."""
    prefix, span = max((pair.prefix for pair in pairs), default=0), max((pair.span for pair in pairs), default=0)

    def fits(few: Sequence[Listing]) -> bool:
        return not few[-1].dense and len(pairs) * CircuitStream.keeps(model, few).bytes(model, prefix, span) <= budget

    kinds = (list(kind) for _, kind in groupby(circuits, lambda circuit: circuit.subtracts))
    return [Plan(model, few) for kind in kinds for few in batches(kind, fits)]


class CorruptRun(PathStream):
    """Runs a grid's two ends, and keeps what circuits need. It stays valid when the grid's cache moves on."""

    def __init__(self, grid: Grid) -> None:
        super().__init__(grid)
        self.reads: dict[Sublayer, tuple[Normed, Rows]] = {}
        self.inner: dict[Sublayer, Tensor] = {}  # z, or the neurons
        self.past = {attention: grid.past(attention) for attention, _ in self.model.layers}
        self.corrupt, self.clean = self.ends(self.model.forward(self))
        self.final = self._corrupt(self.normed.x)

    def read(self, sublayer: Sublayer) -> Rows:
        projected = super().read(sublayer)
        corrupt = Rows(self._corrupt(projected.stored), bias=projected.bias)  # the first block is nobody's difference
        self.reads[sublayer] = Normed(*map(self._corrupt, self.normed[:2])), corrupt
        return projected

    def write(self, sublayer: Sublayer, inner: Rows) -> Rows:
        if isinstance(sublayer, MLP) and inner.stored.dtype != torch.float32:  # a circuit's neurons are not rounded
            self.inner[sublayer] = sublayer.activation(Rows(self.reads[sublayer][1].values)).values
        else:
            self.inner[sublayer] = self._corrupt(inner.stored)
        return super().write(sublayer, inner)

    def _corrupt(self, rows: Tensor) -> Tensor:
        return self.ends(rows)[0].clone()


class CircuitStream(Stream):
    """Runs a plan over a corrupt run. Each destination has its own input, which is gathered from its edges.

    Rows are [token, circuit], flattened, and the result is [circuits, batch, read * width]. `where` [tokens] is 1 at
    the slots in which the listed edges count.
    """

    def __init__(self, run: CorruptRun, plan: Plan, where: Tensor | None = None) -> None:
        super().__init__(run.model, run.final)
        self._where = where
        self.run, self.plan, self.grid, self.graph = run, plan, run.grid, Graph.of(run.model)
        (corrupt, clean), count = self.grid.embedded(), len(plan.circuits)
        self.differences = clean.new_empty(plan.slots, *clean.shape, dtype=self._dtype)  # live less corrupt outputs
        self.differences[:count] = from_input = clean - corrupt
        # What a destination without listed edges reads, less the corrupt residual stream: [tokens, circuits, width].
        self._unlisted = from_input[:, None].repeat(1, count, 1) if plan.subtracts else None

    @staticmethod
    def keeps(model: Decoder, circuits: Sequence[Listing]) -> Keeps:
        slots, own_inputs = sum(int(circuit.read.sum()) for circuit in circuits), 3 * model.config.heads * len(circuits)
        per_token = (slots + 3 * own_inputs) * model.config.width * operand_dtype(model.embedding).itemsize
        return Keeps(running=max(2, len(circuits)), reads=1, inner=1, keys=1, per_token=per_token)

    def runs(self, sublayer: Sublayer) -> bool:
        return sublayer in self.plan.edges

    def read(self, sublayer: Sublayer) -> Rows:
        (normed, corrupt), edges, norm = self.run.reads[sublayer], self.plan.edges[sublayer], sublayer.norm
        before = Normed(normed.x[:, None], normed.r[:, None])

        def project(x: Tensor) -> Tensor:
            change = sublayer.reader.change(norm.change(x, before).mul_(norm.gain).flatten(0, 1))
            change = torch.unflatten(change, 0, x.shape[:2])
            return torch.add(change, corrupt.stored[:, None], out=None if change.requires_grad else change)

        if not isinstance(sublayer, Attention):
            return corrupt._replace(stored=project(self._inputs(edges, before.x)).flatten(0, 1))

        step, (stored, _, bias) = self.plan.heads[sublayer], sublayer.heads.by_head(corrupt)
        if self._unlisted is not None:
            stored = project(before.x + self._unlisted).view(len(stored), -1, stored.shape[2])
        qkv = stored.index_select(1, step.starts).float()
        if len(step.own):
            x = before.x if self._unlisted is None else before.x + self._unlisted
            qkv = qkv.index_copy_(1, step.own, self._own_inputs(sublayer, x, qkv.index_select(1, step.own)))
        return Rows(qkv if bias is None else qkv.add_(bias[step.blocks.flatten()]))

    def _own_inputs(self, attention: Sublayer, x: Tensor, of_x: Tensor) -> Tensor:
        """y = r W (x + listed) for each q, k or v that has listed edges, from `of_x`, its y of the stream x alone."""
        edges, step, norm = self.plan.edges[attention], self.plan.heads[attention], attention.norm
        (tokens, count, head_dim), width = of_x.shape, x.shape[2]
        weights = torch.unflatten(attention.reader.weight, 0, (-1, head_dim))
        dtype, sign, parts = operand_dtype(weights), 1 - 2 * self.plan.subtracts, []
        size = max(2, _IN_CACHE // (width * max(tokens, head_dim))) if x.device.type == "cpu" else count
        places = (each.split(size) for each in (step.blocks.flatten()[step.own], edges.circuits * self.plan.subtracts))
        for blocks, streams, listed, y in zip(
            *places, self._sums(edges).split(size, 1), of_x.split(size, 1), strict=True
        ):
            r_before, r = (each[..., None] for each in norm.scales(x, streams, listed, sign))
            own = weights.index_select(0, blocks).to(dtype).mul_(norm.gain.to(dtype))
            moved = listed.to(dtype).transpose(0, 1).contiguous() @ own.mT
            parts.append((y * (r / r_before)).addcmul(moved.transpose(0, 1), r, value=sign))
        return torch.cat(parts, dim=1)

    def attend(self, attention: Attention, qkv: Rows) -> Tensor:
        step, by_head = self.plan.heads[attention], torch.unflatten(qkv.stored, 1, (3, -1))

        def attend(projected: Tensor, blocks: Tensor, side: int) -> Tensor:
            past = self.run.past[attention].flatten(2, 3).index_select(2, blocks[1:].flatten() - self.graph.heads)
            heads, past = attention.heads.only(blocks), torch.unflatten(past, 2, (2, -1))
            return causal_attention(*self.grid.sides[side].inputs(heads, Rows(projected), past)).flatten(0, 1)

        z = attend(by_head, step.blocks, step.side)
        if len(self.grid.sides) == 2 and len(step.others):
            other = attend(by_head.index_select(2, step.others), step.blocks[:, step.others], -1 - step.side)
            z = z.index_copy(1, step.others, self._in_other_layout(attention, step, z, other))
        return z

    def write(self, sublayer: Sublayer, inner: Rows) -> Rows:
        corrupt, read = self.run.inner[sublayer], self.plan.outputs[sublayer].places
        offset = self.run.offsets.get(sublayer)
        if isinstance(sublayer, Attention):
            heads, corrupt = self.plan.heads[sublayer].heads, corrupt if offset is None else corrupt - offset
            change = inner.stored - torch.unflatten(corrupt, 1, (self.graph.heads, -1)).index_select(1, heads)
            change = change.to(operand_dtype(sublayer.writer.weight))
            self._keep(sublayer, sublayer.outputs(change.index_select(1, read).flatten(1), heads[read]))
            out = sublayer.writer.change(change.reshape(-1, corrupt.shape[1])) if self.plan.subtracts else change
        else:
            change = torch.unflatten(inner.values, 0, (len(corrupt), -1)) - corrupt[:, None]
            out = sublayer.writer.change(change.flatten(0, 1)).view(len(corrupt), -1)
            out = out if offset is None else out + offset.repeat(1, change.shape[1])
            out = out if len(out) == self.grid.tokens else self.grid.whole_span(out)
            self._keep(sublayer, out.view(len(out), change.shape[1], -1).index_select(1, read).transpose(0, 1))
        if self._unlisted is not None:
            self._unlisted += out.view_as(self._unlisted)
        return Rows(out)

    def finish(self) -> Tensor:
        self.restart(self._inputs(self.plan.logits, self.run.final[:, None]).flatten(0, 1).contiguous(), None)
        return (
            torch.unflatten(super().finish(), 0, (self.grid.batch, self.grid.read, -1)).permute(2, 0, 1, 3).flatten(2)
        )

    def _inputs(self, edges: Edges, corrupt: Tensor) -> Tensor:
        """What an MLP or `logits` reads in each circuit. The last MLP and `logits` have only the last slots."""
        change = self._sums(edges) if self._unlisted is None else self._unlisted - self._sums(edges)
        return corrupt + (change if len(change) == len(corrupt) else self.grid.last_slots(change))

    @property
    def _dtype(self) -> torch.dtype:
        return operand_dtype(self.model.embedding)

    def _sums(self, edges: Edges) -> Tensor:
        sums = edges.sums(self.differences)
        return sums if self._where is None else sums * self._where[:, None, None].to(sums.dtype)

    def _keep(self, sublayer: Sublayer, outputs: Tensor) -> None:
        self.differences[self.plan.outputs[sublayer].slots] = outputs

    def _in_other_layout(self, attention: Attention, step: HeadsPlan, z: Tensor, other: Tensor) -> Tensor:
        return other
