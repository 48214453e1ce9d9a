"""A soft circuit and its gradient. An edge of weight w carries corrupt + w (live - corrupt)."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from cmc.engine.graph import Graph
from cmc.engine.metric import Metric
from cmc.engine.pairs import Pair, batched, grids
from cmc.engine.patching import CircuitStream, CorruptRun
from cmc.engine.plan import Edges, HeadsPlan, Listing, Lists, Plan
from cmc.kernels.gather import sum_listed
from cmc.models.decoder import Attention, Decoder, Sublayer
from cmc.models.memory import Keeps, default_budget

_LEAST_CHANGE = 1e-6  # of the hidden state's squared size: below it, the two runs differ by rounding
_PADDING = 1.5  # a batch is small, so it is worth more padding than usual

# From each pair's error, drift and gap to its loss. The error is how far its metric is above the clean one. The drift
# is the squared distance of its last hidden state from the clean one, as a share of the corrupt run's.
Loss = Callable[[Tensor, Tensor, Tensor], Tensor]


class Targets(NamedTuple):
    """How far a circuit should move each pair from its corrupt run. By default, that is to its clean run."""

    gaps: Tensor  # in the metric, [pairs]
    changes: Tensor  # in the last hidden state, [pairs, width]

    def only(self, rows: Sequence[int]) -> "Targets":
        return Targets(self.gaps[list(rows)], self.changes[list(rows)])


class Measured(NamedTuple):
    """On the CPU."""

    errors: Tensor  # [pairs]
    gaps: Tensor  # with `changes`, the pairs' own `Targets`
    changes: Tensor
    slopes: Tensor  # the summed loss's gradient at the weights, [edges]

    @staticmethod
    def joined(parts: Sequence["Measured"]) -> "Measured":
        errors, gaps, changes, slopes = zip(*parts, strict=True)
        return Measured(torch.cat(errors), torch.cat(gaps), torch.cat(changes), torch.stack(slopes).sum(0))


class SoftPlan(Plan):
    """A plan with weights on its edges (flat indices), and with each sublayer's outgoing edges for the way back."""

    def __init__(self, model: Decoder, edges: Tensor, weights: Tensor) -> None:
        graph, device = Graph.of(model), model.device
        super().__init__(model, [Listing.of(graph, graph.circuit(edges), subtracts=False)])
        listed = self.circuits[0].listed
        matrix = torch.zeros(graph.mask.numel()).index_copy_(0, edges, weights).view(graph.shape)
        reads = pad(listed[:, :-1].any(0), (0, 1), value=True)  # `logits` does, even with no edges
        self.weights, self.readers = matrix.to(device), int(reads.sum())
        self.places = (reads.cumsum(0) - 1).to(device)  # of each destination among those that read

        self.outgoing: dict[Sublayer, tuple[Lists, Tensor]] = {}
        for sublayer in self.edges:
            block, values = (each[graph.sources_of(sublayer), reads] for each in (listed, matrix))
            self.outgoing[sublayer] = Lists.of(block[block.any(1)]).to(device), values[block].to(device)

        # Beyond a hard circuit: autograd's tape, every input and its gradient, and each edge's index and weight.
        hard, config = CircuitStream.keeps(model, self.circuits), model.config
        self.keeps = hard._replace(
            inner=hard.inner + 2,
            keys=hard.keys + 2 * config.heads / config.kv_heads,
            per_token=hard.per_token + 4 * ((2 * self.readers + self.slots) * config.width + 6 * len(edges)),
            per_prompt=matrix.nbytes,
        )

    def _side(self, clean_layout: Tensor) -> int:
        """A head that has the edge input -> head<k> blends both layouts."""
        return 0


class SoftCircuits:
    """Training takes several steps on the same pairs, so the latest corrupt runs are kept if they fit `memory`."""

    def __init__(self, model: Decoder, memory: int | None = None) -> None:
        self.model, self.budget = model, memory or default_budget(model.device)
        self._key, self._kept = list[list[tuple[int, int]]](), list[CorruptRun]()

    def measure(
        self,
        pairs: Sequence[Pair],
        metric: Metric,
        edges: Tensor,
        weights: Tensor,
        loss: Loss,
        targets: Targets | None = None,
    ) -> Measured:
        """Run the circuit that has these weights on these edges (flat indices), and no other edge."""
        plan, width = SoftPlan(self.model, edges, weights), self.model.config.width
        errors, gaps, changes = torch.empty(len(pairs)), torch.empty(len(pairs)), torch.empty(len(pairs), width)
        slopes = torch.zeros(len(edges))
        for run in self._runs(pairs, plan):
            stream, indices, rows = SoftStream(run, plan), run.grid.indices, list(run.grid.chosen)
            with torch.enable_grad():
                hidden = self.model.forward(stream)[0]
                values = metric(torch.stack([run.corrupt, run.clean, hidden]), indices, run.clean)
                corrupt, clean, _ = values.detach()
                own = Targets(clean - corrupt, (run.clean - run.corrupt)[:, -width:])
                gap, change = (each.to(clean.device) for each in (targets.only(rows) if targets else own))
                apart = (change.square() + _LEAST_CHANGE * run.clean[:, -width:].square()).sum(-1)
                error = values[2] - corrupt - gap
                drift = ((hidden - run.corrupt)[:, -width:] - change).square().sum(-1) / apart
                gradient = stream.backward(loss(error, drift, gap)).flatten(1)[:, edges]
            run.grid.finite(error + gradient.sum(1))
            errors[rows], gaps[rows], changes[rows] = error.detach().cpu(), own.gaps.cpu(), own.changes.cpu()
            slopes += gradient.sum(0).cpu()
        return Measured(errors, gaps, changes, slopes)

    def _runs(self, pairs: Sequence[Pair], plan: SoftPlan) -> Iterator[CorruptRun]:
        """Kept runs serve only where they are batched as new ones would be, so that a resumed run rounds the same."""
        prefix, span = max(pair.prefix for pair in pairs), max(pair.span for pair in pairs)
        size = len(pairs) * Keeps(reads=1, inner=1, keys=2).bytes(self.model, prefix, span)
        keeps, cost = size <= self.budget // 2, partial(plan.keeps.bytes, self.model)
        room = self.budget - keeps * size
        key = [[(n, pairs[n].key) for n in batch] for batch in batched(self.model, pairs, cost, room, _PADDING)]
        runs = map(CorruptRun, grids(self.model, pairs, cost, room, padding=_PADDING))
        if key != self._key:
            self._key, self._kept = [], []
            if keeps:
                self._kept, self._key = list(runs), key
        return iter(self._kept or runs)


class SoftStream(CircuitStream):
    """Autograd takes each sublayer's gradient, and the tape carries it along the edges between them."""

    def __init__(self, run: CorruptRun, plan: SoftPlan) -> None:
        super().__init__(run, plan)
        self._soft, self.weights, self.tape = plan, plan.weights, list[Callable[[], None]]()
        self.d_weights = self.weights.new_zeros(self.grid.batch, *self.weights.shape)
        self.d_inputs = self.differences.new_empty(plan.readers, *self.differences.shape[1:])

    def backward(self, values: Tensor) -> Tensor:
        """The gradient of each pair's value at the weights: [batch, sources, destinations]."""
        torch.autograd.backward(values.sum())
        while self.tape:
            self.tape.pop()()
        return self.d_weights

    @property
    def _dtype(self) -> torch.dtype:
        return torch.float32

    def _sums(self, edges: Edges) -> Tensor:
        sources, destinations = edges.lists.columns, edges.destinations[edges.lists.rows]
        weights = self.weights[sources, destinations].repeat(self.grid.tokens, 1).requires_grad_()
        # `.data`, because later sources are written into the table, which autograd would take for a change.
        inputs = sum_listed(self.differences.data, edges.slots, edges.lists.offsets, weights)
        inputs.retain_grad()

        def backward() -> None:
            assert inputs.grad is not None and weights.grad is not None
            self.d_weights[:, sources, destinations] += weights.grad.view(self.grid.batch, self.grid.span, -1).sum(1)
            self.d_inputs.index_copy_(0, self._soft.places[edges.destinations], inputs.grad.transpose(0, 1))

        self.tape.append(backward)
        return inputs

    def _keep(self, sublayer: Sublayer, outputs: Tensor) -> None:
        super()._keep(sublayer, outputs.detach())

        def backward() -> None:
            lists, weights = self._soft.outgoing[sublayer]
            d_outputs = sum_listed(self.d_inputs, lists.columns, lists.offsets, weights.repeat(outputs.shape[-2], 1))
            torch.autograd.backward(outputs, d_outputs.transpose(0, 1).to(outputs.dtype))

        self.tape.append(backward)

    def _in_other_layout(self, attention: Attention, step: HeadsPlan, z: Tensor, other: Tensor) -> Tensor:
        """A head blends the two layouts by the weight of its edge input -> head<k>."""
        columns = self.graph.first_destination(attention.layer) + self.graph.heads + step.heads[step.others]
        blend = self.weights[0, columns].repeat(self.grid.batch, 1).requires_grad_()

        def backward() -> None:
            assert blend.grad is not None
            self.d_weights[:, 0, columns] += blend.grad

        self.tape.append(backward)
        return z.index_select(1, step.others).lerp(other, blend.repeat_interleave(self.grid.span, 0)[..., None])
