"""Circuit values and exact effects, against the golden values, the literal implementation and hooks."""

import contextlib
import json

import pytest
import torch
from hooked import last_outputs, replacing
from literal import Literal
from safetensors.torch import load_file
from support import GOLDEN, awkward_pairs, error, metric_of, ours, plain_metric, read_pairs, theirs, tsld_of

from cmc.engine.effects import effects
from cmc.engine.graph import Graph
from cmc.engine.pairs import Pair
from cmc.engine.patching import evaluate
from cmc.engine.plan import Plan


def random_circuits(graph, shares):
    generator = torch.Generator().manual_seed(0)
    return [torch.rand(graph.shape, generator=generator) < share for share in shares]


@pytest.mark.parametrize("name", ["tiny-qwen2", "tiny-llama3"])
def test_golden_circuits_and_effects(name):
    model, expected = ours(GOLDEN / name), json.loads((GOLDEN / "expected.json").read_text())[name]
    pairs, metric = read_pairs(GOLDEN / "tiny-pairs.jsonl", GOLDEN / name), tsld_of(model, GOLDEN / name)
    graph, (scores,) = Graph.of(model), load_file(GOLDEN / f"{name}.scores.safetensors").values()
    for row in expected["curve"]:
        kept = graph.circuit(graph.ranking(scores.abs())[: row["k"]])
        values = evaluate(model, pairs, metric, [kept, ~kept]).circuits.mean(1)
        assert values.tolist() == pytest.approx([row["circuit"], row["ablated"]], abs=1e-5)
    found = effects(model, pairs, metric, torch.eye(len(graph.components), dtype=torch.bool), positions="last").mean(1)
    assert dict(zip(graph.components, found.tolist(), strict=True)) == pytest.approx(expected["effects"], abs=1e-5)


def test_all_edges_give_the_clean_value_and_none_the_corrupt(checkpoint):
    model, reference, pairs = ours(checkpoint), theirs(checkpoint), awkward_pairs()
    everything = Graph.of(model).mask
    kept, removed = evaluate(model, pairs, metric_of(model), [everything, ~everything]).circuits.tolist()
    assert kept == pytest.approx([plain_metric(reference, pair.clean) for pair in pairs], abs=1e-4)
    assert removed == pytest.approx([plain_metric(reference, pair.corrupt) for pair in pairs], abs=1e-4)


@pytest.mark.parametrize("dense_from", [0.1, 1.0])  # as on a GPU, and never
def test_any_circuit_matches_the_literal_implementation(checkpoint, dense_from, monkeypatch):
    monkeypatch.setattr("cmc.engine.plan._DENSE_ON_CPU", dense_from)
    model, reference, pairs = ours(checkpoint), theirs(checkpoint), awkward_pairs()[::2]
    circuits = random_circuits(Graph.of(model), [0.04, 0.3, 0.7, 0.97])
    circuits[0][0, ::3] = circuits[0][:, -1] = True  # so that the sparse one has paths
    literals = [Literal(reference, pair) for pair in pairs]
    expected = [[literal.circuit(kept) for literal in literals] for kept in circuits]
    assert error(evaluate(model, pairs, metric_of(model), circuits).circuits, expected) < 1e-4


def test_circuits_that_share_a_pass_match_the_literal_implementation(checkpoint, native_half, monkeypatch):
    model, reference, pairs = ours(checkpoint), theirs(checkpoint), awkward_pairs()[:3]
    circuits = random_circuits(Graph.of(model), [0.04, 0.99, 0.0, 0.02, 1.0, 0.93, 0.001, 0.97])
    for kept in circuits[0], circuits[3]:
        kept[0, ::3] = kept[::2, -1] = True  # so that they have paths
    literal = Literal(reference, pairs[1])
    alone = torch.cat([evaluate(model, pairs, metric_of(model), [kept]).circuits for kept in circuits])
    assert error(alone[:, 1], [literal.circuit(kept) for kept in circuits]) < 1e-4
    passes = []
    monkeypatch.setattr("cmc.engine.patching._IN_CACHE", 5000)  # so that the own inputs come in several parts
    monkeypatch.setattr("cmc.engine.patching.Plan", lambda model, few: passes.append(len(few)) or Plan(model, few))
    found = evaluate(model, pairs, metric_of(model), circuits)
    assert error(found.circuits, alone) < 1e-4 and passes == [4, 4]
    half = evaluate(ours(checkpoint, "float16"), pairs, metric_of(model), circuits)
    assert error(half.circuits - half.corrupt, found.circuits - found.corrupt) < 0.01


def test_joint_effects_match_hooks(checkpoint):
    model, reference, pairs = ours(checkpoint), theirs(checkpoint), awkward_pairs()[1::2]
    names = Graph.of(model).components
    ablations = torch.rand(4, len(names), generator=torch.Generator().manual_seed(0)) < 0.3
    ablations[1, :20], ablations[2], ablations[3] = False, True, False
    found = effects(model, pairs, metric_of(model), ablations, positions="last")
    for pair, row in zip(pairs, found.T, strict=True):
        corrupt, expected = last_outputs(reference, pair.corrupt), []
        for chosen in ablations:
            edits = {name: lambda _, out=corrupt[name]: out for name, on in zip(names, chosen, strict=True) if on}
            with replacing(reference, edits, len(pair.clean) - 1):
                expected.append(plain_metric(reference, pair.clean))
        assert row.tolist() == pytest.approx([e - plain_metric(reference, pair.clean) for e in expected], abs=1e-4)


@pytest.mark.parametrize("memory", [None, 1])
def test_effects_at_every_position_match_hooks_and_the_literal_circuit(checkpoint, memory):
    model, reference, pairs = ours(checkpoint), theirs(checkpoint), awkward_pairs()[:4]
    graph = Graph.of(model)
    ablations = torch.rand(9, len(graph.components), generator=torch.Generator().manual_seed(0)) < 0.2
    ablations[1, :20], ablations[2], ablations[3] = False, True, False
    found = effects(model, pairs, metric_of(model), ablations, memory=memory)
    for pair, row in zip(pairs, found.T, strict=True):
        literal, clean = Literal(reference, pair), plain_metric(reference, pair.clean)
        circuits = [graph.mask & ~torch.nn.functional.pad(chosen, (1, 0))[:, None] for chosen in ablations[:3]]
        assert row[:3].tolist() == pytest.approx([literal.circuit(kept) - clean for kept in circuits], abs=1e-4)

    pair, names = pairs[0], [name for name, on in zip(graph.components, ablations[8], strict=True) if on]
    with contextlib.ExitStack() as hooks:
        ends = [last_outputs(reference, pair.corrupt[: at + 1]) for at in range(len(pair.corrupt))]
        for at, corrupt in enumerate(ends):
            hooks.enter_context(replacing(reference, {name: lambda _, out=corrupt[name]: out for name in names}, at))
        patched = plain_metric(reference, pair.clean)
    assert found[8, 0].item() == pytest.approx(patched - plain_metric(reference, pair.clean), abs=1e-4)


def test_padded_batches_and_half_precision_agree_with_single_pairs(native_half):
    tail = list(range(20, 60))
    pairs = [Pair([*pair.clean, *tail], [*pair.corrupt, *tail]) for pair in awkward_pairs()]

    def run(dtype, memory):
        model = ours(GOLDEN / "tiny-llama3", dtype)
        graph = Graph.of(model)
        values = evaluate(model, pairs, metric_of(model), random_circuits(graph, [0.3, 0.95]), memory=memory)
        singles = torch.eye(len(graph.components), dtype=torch.bool)
        both = (effects(model, pairs, metric_of(model), singles, positions=at, memory=memory) for at in ("all", "last"))
        return values.circuits - values.corrupt, *both

    for alone, together, half in zip(run("float32", 1), run("float32", None), run("bfloat16", None), strict=True):
        assert error(together, alone) < 1e-4
        assert error(half, alone) < 0.06
