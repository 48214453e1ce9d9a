"""A circuit as a value: a set of edges, with their names."""

import reprlib
from collections.abc import Iterable
from itertools import compress
from numbers import Number
from typing import Any, cast

import torch
from torch import Tensor

from cmc.engine.graph import Graph
from cmc.errors import InputError


class Circuit(Tensor):
    """A bool [sources, destinations] matrix of the kept edges.

    `|`, `&`, `-`, `^` and `~` give circuits. Every other operation gives a plain tensor.
    """

    __torch_function__ = cast(Any, torch._C)._disabled_torch_function_impl

    @staticmethod
    def of(graph: Graph, kept: Tensor) -> "Circuit":
        return graph.checked(kept).as_subclass(Circuit)

    @staticmethod
    def named(graph: Graph, names: Iterable[str]) -> "Circuit":
        """A node's name stands for all of its outgoing edges."""
        kept = torch.zeros_like(graph.mask)
        for name in names:
            if name in graph.sources:
                kept[graph.sources.index(name)] = True
            elif (edge := graph.find_edge(name)) is not None:
                kept.view(-1)[edge] = True
            elif name != "logits":
                raise InputError(
                    f"This model has no node or edge {name!r}. Nodes run from input and a0.h0 to {graph.sources[-1]}, "
                    "and an edge joins one to a later input, as in m0->a1.h0<k>, a0.h0->m0 or input->logits."
                )
        return Circuit.of(graph, kept)

    @property
    def graph(self) -> Graph:
        return Graph.shaped(*self.shape)

    @property
    def edges(self) -> list[str]:
        return self.graph.edge_names(self)

    @property
    def nodes(self) -> list[str]:
        """Those at either end of an edge, in the order in which they run."""
        graph, (sources, destinations) = self.graph, self.nonzero().T
        names = [*graph.sources, "logits"]
        return [names[row] for row in torch.cat([sources, graph.owners[destinations]]).unique().tolist()]

    @property
    def sources(self) -> list[str]:
        """The nodes that have an outgoing edge."""
        return list(compress(self.graph.sources, self.any(1).tolist()))

    def pruned(self) -> "Circuit":
        """Only the edges on a path from `input` to `logits`."""
        graph = self.graph
        return Circuit.of(graph, graph.among(self, graph.on_a_path(self)))

    def __or__(self, other: Any) -> "Circuit":
        return self._with(torch.logical_or, other)

    def __and__(self, other: Any) -> "Circuit":
        return self._with(torch.logical_and, other)

    def __xor__(self, other: Any) -> "Circuit":
        return self._with(torch.logical_xor, other)

    def __sub__(self, other: Any) -> "Circuit":
        return self._with(torch.gt, other)

    __isub__ = __sub__

    def __invert__(self) -> "Circuit":
        return Circuit.of(self.graph, self.logical_not())

    def _with(self, operation: Any, other: Any) -> "Circuit":
        """`other` may be anything that broadcasts, such as a column that marks some sources."""
        if isinstance(other, Circuit) and other.shape != self.shape:
            raise InputError("These circuits are of models with different layers or heads, so share no edges.")
        try:
            kept = operation(self, torch.as_tensor(other, device="cpu"))
        except (RuntimeError, TypeError, ValueError):
            raise InputError(
                f"The other operand must be a circuit, or a bool tensor that broadcasts to {list(self.shape)}, but got "
                f"{type(other).__name__} {reprlib.repr(other)}. `model.circuit(names)` makes a circuit from names."
            ) from None
        return Circuit.of(self.graph, kept)

    def __contains__(self, name: Any, /) -> bool:
        if not isinstance(name, str):
            if not isinstance(name, Tensor | Number):
                raise InputError(f"`name in circuit` takes one node's or edge's name, but got {reprlib.repr(name)}.")
            return super().__contains__(name)
        edge = self.graph.find_edge(name)
        return name in self.nodes if edge is None else bool(self.flatten()[edge])

    def __deepcopy__(self, memo: Any) -> "Circuit":
        return Circuit.of(self.graph, self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """It is saved as a plain tensor, which `torch.load` opens without CMC."""
        return cast(Any, self.as_subclass(Tensor)).__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<Circuit of {int(self.count_nonzero()):,} edges among {len(self.nodes):,} nodes>"
