"""Read the edge list that `validate --circuit` evaluates."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cmc.engine.graph import Graph
from cmc.errors import InputError
from cmc.files import user_path

_FORMS = "Give names such as m0->a1.h3<k>, one a line or as a JSON list, or an EAP-IG graph's .json or .pt."


def read_circuit(path: str, graph: Graph) -> Tensor:
    """The bool [sources, destinations] matrix of the listed edges."""
    edges = []
    for place, name in _names(path, graph):
        if (edge := graph.find_edge(name)) is None:
            raise InputError(f"{path}, {place}: this model has no edge {str(name)[:60]!r}. {_FORMS}")
        edges.append(edge)
    if not edges:
        raise InputError(f"{path} lists no edge. {_FORMS}")
    return graph.circuit(torch.tensor(edges, dtype=torch.int64))


def _names(path: str, graph: Graph) -> list[tuple[str, object]]:
    """Each name, after its place in the file."""
    try:
        if Path(path).suffix.lower() == ".pt":
            return [("edges_in_graph", name) for name in _names_in_pt(path, graph)]
        text = user_path(path).read_text("utf-8-sig")
        if not text.lstrip().startswith(("[", "{")):
            lines = [(f"line {n}", line.strip()) for n, line in enumerate(text.splitlines(), 1)]
            return [(place, line) for place, line in lines if line and not line.startswith("#")]
        content = json.loads(text)
        if isinstance(content, dict) and "cfg" in content:
            _check_model(content["cfg"], graph)
        edges = content["edges"] if isinstance(content, dict) else content
        names = [name for name, edge in edges.items() if _is_kept(name, edge)] if isinstance(edges, dict) else edges
        if isinstance(content, dict) and isinstance(content.get("nodes"), dict):
            _check_neuron_masks(_get_neuron_masks(content["nodes"]), names)
        return [(f"edge {n}", name) for n, name in enumerate(names, 1)]
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8. {_FORMS}") from None
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"Cannot read the circuit in {path} ({type(error).__name__}: {error}). {_FORMS}") from None


def _names_in_pt(path: str, graph: Graph) -> list[str]:
    with user_path(path).open("rb") as file:
        try:
            content = torch.load(file, map_location="cpu", weights_only=True)
        except Exception:  # a damaged archive raises almost anything
            raise ValueError("it is damaged, or holds more than tensors and plain values") from None
    if not isinstance(content, dict):
        raise ValueError("it holds no graph")
    _check_model(content["cfg"], graph)
    kept = content["edges_in_graph"]
    if not isinstance(kept, Tensor) or kept.shape != graph.shape or not torch.equal(kept, kept.bool().to(kept.dtype)):
        raise ValueError(f"edges_in_graph must be a bool tensor of shape {list(graph.shape)}")
    # The library marks whole rows when it keeps a node, including places where there is no edge.
    names = graph.edge_names(kept.bool())
    if (masks := content.get("neurons_in_graph")) is not None:
        if not isinstance(masks, Tensor) or masks.ndim != 2 or len(masks) != len(graph.sources):
            raise ValueError(f"neurons_in_graph must be a bool tensor of shape [{len(graph.sources)}, d_model]")
        _check_neuron_masks(dict(zip(graph.sources, masks.tolist(), strict=True)), names)
    return names


def _get_neuron_masks(nodes: dict[str, Any]) -> dict[str, list[float]]:
    """Return the `neurons` list of each source node that has one, by name."""
    return {
        name: node["neurons"]
        for name, node in nodes.items()
        if name != "logits" and isinstance(node, dict) and "neurons" in node
    }


def _check_neuron_masks(masks: dict[str, list[float]], edge_names: list[str]) -> None:
    """Raise `ValueError` unless each mask is all true, or is all false for a node that has no kept outgoing edge."""
    if not masks:
        return
    kept_sources = {str(name).partition("->")[0] for name in edge_names}
    for name in sorted(kept_sources | masks.keys()):
        values = set(masks.get(name, [False]))  # EAP-IG reads a missing mask as all false
        if values != {True} and (name in kept_sources or values != {False}):
            raise ValueError(
                f"its neuron mask omits neurons of {name}, and only whole edges can be evaluated. "
                "Save the graph with neurons_in_graph set to None"
            )


def _check_model(cfg: dict[str, Any], graph: Graph) -> None:
    made_for = Graph(cfg["n_layers"], cfg["n_heads"])
    if made_for != graph:
        raise ValueError(
            f"its cfg says {made_for.layers!r} layers of {made_for.heads!r} heads, not {graph.layers} of {graph.heads}"
        )


def _is_kept(name: str, edge: dict[str, Any]) -> bool:
    if edge["in_graph"] not in (True, False):
        raise ValueError(f"in_graph of {name} is {edge['in_graph']!r}, not true or false")
    return bool(edge["in_graph"])
