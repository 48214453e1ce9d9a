"""The edge graph, as the rows and columns of a [sources, destinations] matrix.

Sources are `input`, then each layer's heads and its MLP. Destinations are each layer's q inputs, k inputs
and v inputs (one for every query head) and its MLP's input, then `logits`. An edge joins each source to
every later destination. Components are the sources other than `input`.
"""

import heapq
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from cmc.errors import InputError
from cmc.models.decoder import Attention, Decoder, Sublayer
from cmc.models.isolation import isolated
from cmc.models.named import source_names


@dataclass(frozen=True)
class Graph:
    layers: int
    heads: int

    @staticmethod
    def of(model: Decoder) -> "Graph":
        return Graph(model.config.layers, model.config.heads)

    @staticmethod
    def shaped(sources: int, destinations: int) -> "Graph":
        layers = (3 * sources - destinations - 2) // 2
        return Graph(layers, (sources - 1) // layers - 1)

    @property
    def shape(self) -> tuple[int, int]:
        return self.first_source(self.layers), self.first_destination(self.layers) + 1

    def first_source(self, layer: int) -> int:
        """The row of the layer's head 0. Its MLP is `heads` rows further."""
        return 1 + layer * (self.heads + 1)

    def sources_of(self, sublayer: Sublayer) -> slice:
        """The rows of a layer's heads, or the one row of its MLP."""
        mlp = self.first_source(sublayer.layer) + self.heads
        return slice(mlp - self.heads, mlp) if isinstance(sublayer, Attention) else slice(mlp, mlp + 1)

    def first_destination(self, layer: int) -> int:
        """The column of the layer's first q input. Its MLP is `3 * heads` columns further."""
        return layer * (3 * self.heads + 1)

    @cached_property
    def sources(self) -> list[str]:
        return source_names(self.layers, self.heads)

    @cached_property
    def destinations(self) -> list[str]:
        names = []
        for layer in range(self.layers):
            names += [
                *(f"a{layer}.h{head}<{part}>" for part in "qkv" for head in range(self.heads)),
                f"m{layer}",
            ]
        return [*names, "logits"]

    @property
    def components(self) -> list[str]:
        return self.sources[1:]

    @cached_property
    @isolated
    def owners(self) -> Tensor:
        """For each destination, the row of the component that it feeds. For `logits`, one past the last row."""
        unit = torch.tensor([*range(self.heads)] * 3 + [self.heads])
        rows = torch.tensor([self.first_source(layer) for layer in range(self.layers)])[:, None] + unit
        return torch.cat([rows.flatten(), torch.tensor([self.shape[0]])])

    @cached_property
    @isolated
    def mask(self) -> Tensor:
        """Bool [sources, destinations]: where there is an edge."""
        unit = (self.owners - 1) % (self.heads + 1)
        earlier = torch.where(unit == self.heads, self.owners, self.owners - unit)  # a layer's heads run together
        return torch.arange(self.shape[0])[:, None] < earlier

    @cached_property
    def edges(self) -> int:
        return int(self.mask.sum())

    def row(self, component: str) -> int:
        if component not in self.components:
            raise InputError(f"This model has no component {component!r}. They run from a0.h0 to {self.sources[-1]}.")
        return self.sources.index(component)

    def locate(self, component: str) -> tuple[int, int | None]:
        """A component's layer and head. An MLP's head is None."""
        layer, unit = divmod(self.row(component) - 1, self.heads + 1)
        return layer, None if unit == self.heads else unit

    def outgoing(self, scores: Tensor) -> Tensor:
        """Each component's score: the sum over its outgoing edges."""
        return scores[..., 1:, :].sum(-1)

    def incident(self, scores: Tensor) -> Tensor:
        """The sum over all of each component's edges, in and out."""
        owners = self.owners[:-1].to(scores.device, non_blocking=True) - 1
        return self.outgoing(scores).index_add(-1, owners, scores.sum(-2)[..., :-1])

    def ranking(self, priority: Tensor) -> Tensor:
        """The flat index of every edge, highest priority first; ties keep the matrix's order."""
        edges = self.mask.flatten().nonzero()[:, 0]
        return edges[priority.flatten()[edges].argsort(descending=True, stable=True)]

    def greedy_ranking(self, priority: Tensor, count: int) -> Tensor:
        """Hanna et al.'s choice (arXiv 2403.17806): each next edge is the best that feeds a node already reached.

        It starts from `logits`, so every chosen edge has a path to them.
        """
        ranking = self.ranking(priority)
        sources, targets = (ranking // self.shape[1]).tolist(), self.owners[ranking % self.shape[1]]
        sizes = targets.bincount(minlength=self.shape[0] + 1).tolist()
        waiting = [ranks.tolist() for ranks in targets.argsort(stable=True).split(sizes)]  # by the node that they feed
        heap, chosen = waiting.pop(), list[int]()
        while len(chosen) < count:
            chosen.append(heapq.heappop(heap))
            while ranks := waiting[sources[chosen[-1]]]:
                heapq.heappush(heap, ranks.pop())
        return ranking[chosen]

    @isolated
    def circuit(self, edges: Tensor) -> Tensor:
        """The bool [sources, destinations] matrix that keeps the edges with these flat indices."""
        return torch.zeros(self.mask.numel(), dtype=torch.bool).index_fill_(0, edges, True).view(self.shape)

    def checked(self, circuit: Tensor) -> Tensor:
        """A circuit from outside, without whatever it says where there is no edge."""
        if not isinstance(circuit, Tensor) or circuit.shape != self.shape or circuit.dtype != torch.bool:
            raise InputError(f"A circuit of this model is a bool matrix of shape {list(self.shape)}.")
        return torch.logical_and(circuit.cpu(), self.mask)

    @isolated
    def on_a_path(self, circuit: Tensor, from_input: bool = True) -> Tensor:
        """For each source, then `logits`: whether kept edges lead from it to `logits`, and to it `from_input`."""
        nodes = self.shape[0] + 1
        sources, destinations = circuit.nonzero().T
        feeds = torch.zeros(nodes, nodes, dtype=torch.bool)
        feeds[sources, self.owners[destinations]] = True
        links = feeds.numpy()
        forward, backward = links[0].copy(), links[:, -1].copy()
        forward[0] = backward[-1] = True
        for node in range(1, nodes):  # sources are in running order
            if forward[node]:
                forward |= links[node]
            if backward[-1 - node]:
                backward |= links[:, -1 - node]
        return torch.from_numpy(forward & backward if from_input else backward)

    def among(self, circuit: Tensor, nodes: Tensor) -> Tensor:
        """The circuit's edges between the marked nodes, which are the sources and then `logits`."""
        return nodes[:-1, None] & nodes[self.owners] & circuit

    def connected(self, circuit: Tensor) -> int:
        """How many of the circuit's edges lie on a path from `input` to `logits`. Alone, it is only those."""
        return int(self.prune_circuit(circuit).sum())

    def prune_circuit(self, circuit: Tensor) -> Tensor:
        """Return the circuit's edges that lie on a path from `input` to `logits`."""
        edge_mask = self.checked(circuit)
        return self.among(edge_mask, self.on_a_path(edge_mask))

    def edge_name(self, edge: int) -> str:
        source, destination = divmod(edge, self.shape[1])
        return f"{self.sources[source]}->{self.destinations[destination]}"

    def find_edge(self, name: object) -> int | None:
        """The flat index of the edge with this name, if there is one."""
        source, _, destination = (part.strip() for part in str(name).partition("->"))
        row, column = self._rows.get(source), self._columns.get(destination)
        return None if row is None or column is None or not self.mask[row, column] else row * self.shape[1] + column

    @cached_property
    def _rows(self) -> dict[str, int]:
        return {name: row for row, name in enumerate(self.sources)}

    @cached_property
    def _columns(self) -> dict[str, int]:
        return {name: column for column, name in enumerate(self.destinations)}

    def edge_names(self, circuit: Tensor) -> list[str]:
        return [self.edge_name(edge) for edge in (circuit.cpu() & self.mask).flatten().nonzero()[:, 0].tolist()]
