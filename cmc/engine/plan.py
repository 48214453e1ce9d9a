"""Circuits, planned so that running them touches only what their edges need.

A destination's input is the corrupt residual stream plus the differences (live - corrupt) of its kept
sources. A small circuit lists its kept edges, and skips every node that no kept path from `input` to
`logits` goes through: such a node cannot change the result. A large one lists its removed edges instead,
and subtracts those from the live residual stream.

Several circuits of one kind run in one pass, as if each layer had all their heads and MLPs side by side.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cmc.engine.graph import Graph
from cmc.kernels.gather import gather_edges
from cmc.models.decoder import Decoder, Sublayer

_DENSE_ON_CPU, _DENSE_ON_GPU = 0.6, 0.1  # from this share of a block's edges on, a matrix product beats gathering,
_REREAD = 2  # if gathering would read the average source this often


class Listing(NamedTuple):
    """One circuit, as it is run."""

    subtracts: bool
    listed: Tensor  # bool [sources, destinations]
    runs: Tensor  # bool, for each source and then `logits`
    clean_layout: Tensor  # bool [destinations]: a head takes that layout with its edge input -> head<k>
    read: Tensor  # bool [sources]: those that have listed edges, and always `input`
    dense: bool  # whether it lists so many edges that it is better run alone

    @staticmethod
    def of(graph: Graph, kept: Tensor, subtracts: bool | None = None, ablated: bool = False) -> "Listing":
        """`kept` is bool [sources, destinations]. By default it lists whichever are fewer: the kept or the removed.

        Where the other edges are `ablated` to constants, a node differs from its constant even with no kept input.
        The kept edges are then always listed: a subtraction that should leave zero leaves rounding, which a norm
        would scale up.
        """
        kept = graph.checked(kept)
        if subtracts is None:
            subtracts = not ablated and 2 * int(kept.count_nonzero()) > graph.edges
        runs = torch.ones(graph.shape[0] + 1, dtype=torch.bool) if subtracts else graph.on_a_path(kept, not ablated)
        listed = graph.mask & ~kept if subtracts else graph.among(kept, runs)
        read, dense = listed.any(1), int(listed.count_nonzero()) > _DENSE_ON_GPU * graph.edges
        read[0] = True
        return Listing(subtracts, listed, runs, kept[0].clone(), read, dense)


class Lists(NamedTuple):
    """The true entries of a bool matrix, row by row."""

    rows: Tensor
    columns: Tensor
    offsets: Tensor  # where each row's entries start, and the last row's end

    @staticmethod
    def of(matrix: Tensor) -> "Lists":
        rows, columns = matrix.nonzero().T.contiguous()
        return Lists(rows, columns, torch.searchsorted(rows, torch.arange(len(matrix) + 1)))

    def to(self, device: torch.device) -> "Lists":
        return Lists(*(each.to(device) for each in self))


class Edges:
    """The listed edges into a few destinations, each of one circuit, from their bool [destinations, sources] block.

    `slots` [circuits, sources] says where the table of differences holds each source.
    """

    def __init__(
        self, destinations: Tensor, circuits: Tensor, listed: Tensor, slots: Tensor, device: torch.device
    ) -> None:
        lists, earlier = Lists.of(listed), int(slots.max()) + 1
        members, share = (
            slots[circuits[lists.rows], lists.columns],
            _DENSE_ON_GPU if device.type == "cuda" else _DENSE_ON_CPU,
        )
        self.destinations, self.circuits, self.slots = (each.to(device) for each in (destinations, circuits, members))
        self.lists, self._dense = lists.to(device), None
        if len(members) > max(share * len(listed), _REREAD) * earlier:
            self._dense = torch.zeros(len(listed), earlier, dtype=torch.bool, device=device)
            self._dense[self.lists.rows, self.slots] = True

    def sums(self, differences: Tensor) -> Tensor:
        """Each destination's sum of its listed differences: [tokens, destinations, width], in their dtype."""
        if self._dense is None:
            return gather_edges(differences, self.slots, self.lists.offsets)
        sums = self._dense.to(differences.dtype) @ differences[: self._dense.shape[1]].flatten(1)
        return sums.view(-1, *differences.shape[1:]).transpose(0, 1)


class HeadsPlan(NamedTuple):
    """The heads of one layer that run, circuit by circuit."""

    heads: Tensor
    blocks: Tensor  # [3, heads]: the blocks of the layer's projection that are their q, k and v
    starts: (
        Tensor  # the flattened blocks, counted through the projections of each circuit's live stream if it subtracts
    )
    own: Tensor  # the places among the flattened blocks that have listed edges, and so an input of their own
    others: Tensor  # the places among `heads` of those that do not attend in the layout `side`
    side: int  # the layout in which most of them attend: 0 is the corrupt side's, and -1 the clean side's


class Outputs(NamedTuple):
    """Those of a sublayer's running nodes that have listed outgoing edges."""

    places: Tensor
    slots: slice


class Plan:
    """One pass of circuits that all subtract, or of which none does."""

    def __init__(self, model: Decoder, circuits: Sequence[Listing]) -> None:
        graph, device, count, kv_heads = Graph.of(model), model.device, model.config.heads, model.config.kv_heads
        self.circuits, self.subtracts, everyone = circuits, circuits[0].subtracts, torch.arange(len(circuits))
        runs, clean_layout, read = (
            torch.stack([getattr(circuit, name) for circuit in circuits]) for name in ("runs", "clean_layout", "read")
        )
        incoming = torch.stack([circuit.listed.T for circuit in circuits])
        slots = torch.zeros_like(read, dtype=torch.int64)
        slots[:, 0], self.slots = everyone, len(circuits)

        def into(which: Tensor, columns: Tensor, sources: int) -> Edges:
            return Edges(columns, which, incoming[which, columns, :sources], slots[:, :sources], device)

        def outputs(which: Tensor, sources: Tensor) -> Outputs:
            places, start = read[which, sources].nonzero()[:, 0], self.slots
            self.slots += len(places)
            slots[which[places], sources[places]] = torch.arange(start, self.slots)
            return Outputs(places.to(device), slice(start, self.slots))

        self.edges: dict[Sublayer, Edges] = {}  # for each sublayer that runs
        self.outputs: dict[Sublayer, Outputs] = {}
        self.heads: dict[Sublayer, HeadsPlan] = {}
        has_edges = incoming.any(2)
        for attention, mlp in model.layers:
            rows, first = graph.sources_of(attention), graph.first_destination(attention.layer)
            which, heads = runs[:, rows].nonzero().T
            if len(heads):
                columns, shared = first + heads + count * torch.arange(3)[:, None], count + heads // (count // kv_heads)
                blocks, own = (
                    torch.stack([heads, shared, shared + kv_heads]),
                    has_edges[which, columns].flatten().nonzero()[:, 0],
                )
                starts, clean = (
                    blocks + self.subtracts * which * (count + 2 * kv_heads),
                    clean_layout[which, columns[1]],
                )
                side = self._side(clean)
                tensors = heads, blocks, starts.flatten(), own, (clean != bool(side)).nonzero()[:, 0]
                self.heads[attention] = HeadsPlan._make([*(each.contiguous().to(device) for each in tensors), side])
                self.edges[attention] = into(which.repeat(3)[own], columns.flatten()[own], rows.start)
                self.outputs[attention] = outputs(which, rows.start + heads)
            if len(which := runs[:, rows.stop].nonzero()[:, 0]):
                self.edges[mlp] = into(which, torch.full_like(which, first + 3 * count), rows.stop)
                self.outputs[mlp] = outputs(which, torch.full_like(which, rows.stop))
        self.logits = into(everyone, torch.full_like(everyone, graph.shape[1] - 1), graph.shape[0])

    def _side(self, clean_layout: Tensor) -> int:
        return -1 if 2 * clean_layout.sum() > len(clean_layout) else 0
