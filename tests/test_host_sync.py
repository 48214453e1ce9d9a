"""A batch never waits for the GPU. Meta tensors hold no values, so any call that would read one back fails."""

from dataclasses import fields, is_dataclass, replace

import pytest
import torch
from support import awkward_pairs, ours

from cmc.engine.backward import Trace, score_edges
from cmc.engine.graph import Graph
from cmc.engine.methods import METHODS
from cmc.engine.pairs import grids
from cmc.engine.patching import CircuitStream, CorruptRun
from cmc.engine.plan import Listing, Plan
from cmc.engine.soft import SoftPlan, SoftStream


def on_meta(value):
    if torch.is_tensor(value):
        return value.to("meta")
    if is_dataclass(value):
        return replace(value, **{field.name: on_meta(getattr(value, field.name)) for field in fields(value)})
    if hasattr(value, "_fields"):
        return type(value)(*map(on_meta, value))
    return list(map(on_meta, value)) if isinstance(value, list) else value


@pytest.fixture
def batches(checkpoint):
    model = on_meta(ours(checkpoint, "bfloat16"))
    return grids(model, awkward_pairs()[:3], lambda prefix, span: 0, 10**9)


def test_scoring_reads_nothing_back(batches):
    for grid in batches:
        trace = Trace(grid, [0.25, 0.75])
        scores, *_ = score_edges(trace, trace.end_runs.clean.repeat(2, 1, 1), METHODS["eap-ig"])
        assert scores.shape == (grid.batch, *Graph.of(grid.model).shape)
    with pytest.raises((RuntimeError, NotImplementedError), match="meta"):
        grid.finite(scores.sum((1, 2)))  # which ends a batch


def test_a_circuit_reads_nothing_back(batches):
    for grid in batches:
        graph, run = Graph.of(grid.model), CorruptRun(grid)
        for share in 0.3, 0.9:
            kept = torch.rand(graph.shape, generator=torch.Generator().manual_seed(0)) < share
            plan = Plan(grid.model, [Listing.of(graph, kept)] * 2)
            assert grid.model.forward(CircuitStream(run, plan)).shape == (2, *run.clean.shape)


def test_a_soft_circuit_reads_nothing_back(batches):
    for grid in batches:
        graph = Graph.of(grid.model)
        edges = graph.ranking(torch.rand(graph.shape, generator=torch.Generator().manual_seed(0)))[: graph.edges // 3]
        plan = SoftPlan(grid.model, edges, torch.full(edges.shape, 0.5))
        stream = SoftStream(CorruptRun(grid), plan)
        assert stream.backward(grid.model.forward(stream).sum(-1)).shape == (grid.batch, *graph.shape)
