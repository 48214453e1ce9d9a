"""An EAP-IG graph with a neuron mask is read only if the mask keeps whole edges."""

import json

import pytest
import torch

from cmc.engine.graph import Graph
from cmc.errors import InputError
from cmc.results.circuit_file import read_circuit

GRAPH = Graph(2, 2)
CONFIG = {"n_layers": 2, "n_heads": 2, "d_model": 2}


@pytest.fixture(params=[".pt", ".json"])
def write_graph(request, tmp_path):
    def write_graph(masks_by_node):
        """Write a graph whose only edge is m0->logits. Nodes outside `masks_by_node` have no neurons."""
        path = tmp_path / f"graph{request.param}"
        masks = [masks_by_node.get(name, [False, False]) for name in GRAPH.sources]
        if request.param == ".pt":
            edges = torch.zeros(GRAPH.shape, dtype=torch.bool)
            edges[GRAPH.row("m0"), -1] = True
            torch.save({"cfg": CONFIG, "edges_in_graph": edges, "neurons_in_graph": torch.tensor(masks)}, path)
        else:
            nodes = {name: {"neurons": mask} for name, mask in zip(GRAPH.sources, masks, strict=True)}
            path.write_text(json.dumps({"cfg": CONFIG, "nodes": nodes, "edges": {"m0->logits": {"in_graph": True}}}))
        return path

    return write_graph


def test_full_mask_is_read_as_whole_edges(write_graph):
    assert GRAPH.edge_names(read_circuit(write_graph({"m0": [True, True]}), GRAPH)) == ["m0->logits"]


@pytest.mark.parametrize("masks", [{}, {"m0": [True, False]}, {"m0": [True, True], "m1": [True, False]}])
def test_partial_mask_is_refused(write_graph, masks):
    with pytest.raises(InputError, match="neurons_in_graph"):
        read_circuit(write_graph(masks), GRAPH)
