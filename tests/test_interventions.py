"""Mean and zero ablation, circuits of nodes, patches at chosen positions and whole answers, against literal runs."""

import copy
import io

import pytest
import torch
from literal import Literal, difference, lay_out
from support import HIGH, LOW, PAIRS, TINY, awkward_pairs, cli, error, read, read_pairs, theirs

import cmc
from cmc.engine.circuit import Circuit
from cmc.engine.graph import Graph
from cmc.engine.pairs import Pair
from cmc.errors import InputError
from cmc.results.pairs import Selection

SOME = [awkward_pairs()[n] for n in (0, 1, 2, 4, 7)]
ANSWERS = [[5], [6, 7, 8], [9, 9], [4, 3, 2, 1], [7, 7]]


def task_on(model, pairs, correct=None, metric="logit-diff"):
    sides = ([getattr(pair, side) for pair in pairs] for side in ("clean", "corrupt"))
    return model.task(*sides, correct or [HIGH] * len(pairs), [LOW] * len(pairs), metric)


def random_circuits(graph, *shares):
    generator = torch.Generator().manual_seed(1)
    circuits = [(torch.rand(graph.shape, generator=generator) < share) & graph.mask for share in shares]
    circuits[0][::2, -1] = True  # so that the sparsest has nodes that write without reading
    return circuits


def ablated_literals(reference, pairs, ablation):
    """Each one's corrupt run is a constant output for every source."""
    if ablation == "corrupt":
        return [Literal(reference, pair) for pair in pairs]
    literals = [Literal(reference, Pair(pair.clean, pair.clean)) for pair in pairs]
    first_mean = torch.stack([literal.clean[:, 0] for literal in literals]).mean(0)
    later_mean = torch.cat([literal.clean[:, 1:] for literal in literals], 1).mean(1)
    for literal in literals:
        literal.corrupt = torch.zeros_like(literal.clean)
        if ablation == "mean":
            literal.corrupt[:, 0] = first_mean
            literal.corrupt[:, 1:] = later_mean[:, None]
    return literals


def mean_metric(literals, kept):
    return sum(literal.circuit(kept) for literal in literals) / len(literals)


@pytest.mark.parametrize("ablation", ["mean", "zero"])
def test_circuits_and_effects_under_an_ablation(checkpoint, ablation):
    model = cmc.load(checkpoint, dtype="float32")
    task, graph, literals = (
        task_on(model, SOME[:3]),
        model.graph,
        ablated_literals(theirs(checkpoint), SOME[:3], ablation),
    )
    circuits = random_circuits(graph, 0.03, 0.3)
    empty, full = mean_metric(literals, 0 * graph.mask), mean_metric(literals, graph.mask)
    for point, kept in zip(model.curve(task, circuits, ablation=ablation), circuits, strict=True):
        expected = [mean_metric(literals, each) for each in (kept, ~kept)]
        assert [point.circuit, point.ablated] == pytest.approx(expected, abs=1e-4)
        assert point.faithfulness in (None, pytest.approx((expected[0] - empty) / (full - empty), rel=0.01, abs=1e-3))
    everywhere, at_the_end = (model.effects(task, where, ablation=ablation) for where in ("all", "last"))
    for name in ("a0.h1", "m1", "m2"):
        assert everywhere[name] == pytest.approx(mean_metric(literals, ~model.circuit(name)) - full, abs=1e-4)
        last = [(model.circuit(name)[..., None] & (torch.arange(n) == n - 1)) for n in (len(p.clean) for p in SOME[:3])]
        values = [
            each.run(each.ends[1], each.blend(1), 1 - at.double())[0] for each, at in zip(literals, last, strict=True)
        ]
        assert at_the_end[name] == pytest.approx(sum(map(difference, values, values)).item() / 3 - full, abs=1e-4)


@pytest.mark.parametrize("ablation", ["mean", "zero"])
def test_an_ablation_in_half_precision(checkpoint, ablation, native_half):
    values = []
    for dtype in ("float32", "bfloat16"):
        model = cmc.load(checkpoint, dtype=dtype)
        task, circuits = task_on(model, SOME), random_circuits(model.graph, 0.3, 0.9)
        points = [point for n in range(5) for point in model.curve(task[n], circuits, ablation=ablation)]
        values.append([[point.circuit, point.ablated] for point in points])
    assert error(values[1], values[0]) < 0.05


@pytest.mark.slow
@pytest.mark.parametrize("ablation", ["corrupt", "mean"])
def test_validate_at_the_level_of_nodes(own_pairs, ablation):
    assert cli("validate", own_pairs, "--level", "node", "--ablation", ablation, "--k", "0,4,10", "--mib") is None
    found, graph = cmc.load_run(own_pairs).attribution, cmc.load_run(own_pairs).attribution.graph
    example = Selection.load(cmc.open_study(own_pairs).folder).discovery[0]
    literals = ablated_literals(theirs(TINY), read_pairs(PAIRS, TINY), ablation)
    for literal in literals:
        literal.metric = lambda logits, clean: logits[example.high].mean() - logits[example.low].mean()
    for row in read(own_pairs / "validation.json")["curve"][1:]:
        rows = torch.tensor([name in list(found.components)[: row["k"]] for name in graph.sources])[:, None]
        is_input = torch.arange(len(rows))[:, None] == 0
        expected = [mean_metric(literals, each & graph.mask) for each in (rows | is_input, ~rows)]
        assert [row["circuit"], row["ablated"]] == pytest.approx(expected, abs=1e-4)
        assert torch.equal(found.node_circuit(row["k"]), (rows | is_input) & graph.mask)
    assert cli("report", own_pairs) is None
    page = (own_pairs / "report.html").read_text()
    assert "nodes" in page and (f"{ablation}-ablated" in page) == (ablation != "corrupt")


def test_a_patch_at_chosen_positions(checkpoint):
    model, reference = cmc.load(checkpoint, dtype="float32"), theirs(checkpoint)
    task, (removed,) = task_on(model, SOME), random_circuits(model.graph, 0.3)
    places = [[3, -1], [-2], [2, 3, 4], [0], [0, -1]]
    expected = []
    for pair, own in zip(SOME, places, strict=True):
        literal, (_, (_, positions, visible)) = Literal(reference, pair), lay_out(pair)
        chosen = visible[-1] & torch.isin(positions, torch.tensor(own) % len(pair.clean))  # spare slots are unseen
        logits = literal.run(literal.ends[1], literal.blend(1), 1 - (removed[..., None] & chosen).double())[0]
        expected.append(literal.metric(logits, None) - literal.metric(literal.clean_logits, None))
    assert error(model.patch(task, removed, places).by_pair, torch.stack(expected)) < 1e-4


def test_patching_a_node_is_its_effect():
    model = cmc.load(TINY, dtype="float32")
    task = task_on(model, SOME)
    assert model.patch(task, "a0.h1").effect == pytest.approx(model.effects(task)["a0.h1"], abs=1e-5)
    assert model.patch(task, ["m1"], -1).effect == pytest.approx(model.effects(task, "last")["m1"], abs=1e-5)
    assert model.patch(task[:3], "input", [0, 1]).effect == pytest.approx(0, abs=1e-6)  # their prompts start alike
    for positions, words in ([[0]], "one such list"), (6, "no position 6"), ([], "a number"), ([0.5], "a number"):
        with pytest.raises(InputError, match=words):
            model.patch(task, "m0", positions)
    with pytest.raises(InputError, match="no node or edge 'm1->m0'"):
        model.patch(task, "m1->m0")


@pytest.mark.slow
@pytest.mark.parametrize("method", ["eap-ig", "secant"])
def test_the_log_probability_of_a_whole_answer(checkpoint, method):
    model, reference = cmc.load(checkpoint, dtype="float32"), theirs(checkpoint)
    task = task_on(model, SOME, ANSWERS, "log-prob")

    def log_prob(answer):
        return lambda logits, clean=None: logits.view(len(answer), -1).log_softmax(-1)[range(len(answer)), answer].sum()

    found = model.attribute(task, method, **({"steps": 2} if method == "eap-ig" else {}))
    for side in ("clean", "corrupt"):
        prompts = [getattr(pair, side) + answer[:-1] for pair, answer in zip(SOME, ANSWERS, strict=True)]
        logits = [reference(torch.tensor([prompt])).logits[0] for prompt in prompts]
        expected = [log_prob(answer)(each[-len(answer) :]) for answer, each in zip(ANSWERS, logits, strict=True)]
        assert error(getattr(found, side), torch.stack(expected)) < 1e-5
    if method == "secant":
        assert found.shortfall.abs().max() < 1e-3
        return
    literals = [Literal(reference, pair, log_prob(answer)) for pair, answer in zip(task.pairs, ANSWERS, strict=True)]
    assert error(found.scores, sum(each.scores([0.25, 0.75]) for each in literals) / 5 * found.graph.mask) < 1e-4
    (kept,) = random_circuits(model.graph, 0.3)
    point = model.evaluate(task, kept)
    assert [point.circuit, point.ablated] == pytest.approx([mean_metric(literals, c) for c in (kept, ~kept)], abs=1e-4)
    effect = mean_metric(literals, ~model.circuit("m1")) - found.clean.mean().item()
    assert model.effects(task)["m1"] == pytest.approx(effect, abs=1e-4)


def test_answers_of_mixed_lengths_give_the_same_in_any_batch():
    model = cmc.load(TINY, dtype="float32")
    padded = [Pair([*pair.clean, *range(20, 50)], [*pair.corrupt, *range(20, 50)]) for pair in SOME]
    task = task_on(model, padded, ANSWERS, "log-prob")
    alone = sum(model.attribute(task[n], steps="auto").scores for n in range(5)) / 5
    assert error(model.attribute(task, steps="auto").scores, alone) < 1e-4
    alone = torch.cat([model.patch(task[n], "a0.h1", -1).by_pair for n in range(5)])
    assert error(model.patch(task, "a0.h1", -1).by_pair, alone) < 1e-3
    (kept,) = random_circuits(model.graph, 0.3)
    alone = sum(model.evaluate(task[n], kept, ablation="zero").circuit for n in range(5)) / 5
    assert model.evaluate(task, kept, ablation="zero").circuit == pytest.approx(alone, abs=1e-4)
    assert torch.equal(*(model.steer(each, "m1").references.direction for each in (task, task_on(model, padded))))
    with pytest.raises(InputError, match="several positions"):
        model.effects(task, "last")


def test_the_probability_difference(checkpoint):
    def probabilities(logits, clean):
        return logits.softmax(-1)[[3, 5]].sum() - logits.softmax(-1)[LOW].sum()

    model, reference = cmc.load(checkpoint, dtype="float32"), theirs(checkpoint)
    found = model.attribute(task_on(model, SOME[:2], metric="prob-diff"), steps=1)
    expected = sum(Literal(reference, pair, probabilities).scores([0.5]) for pair in SOME[:2]) / 2
    assert error(found.scores, expected * found.graph.mask) < 1e-4


def test_circuits_are_sets_of_named_edges():
    model = cmc.load(TINY, dtype="float32")
    path, dead = ["input->a0.h1<v>", "a0.h1->m1", "m1->logits"], ["input->m0", "a1.h0->logits"]
    one, other = model.circuit(path + dead[:1]), model.circuit(path[1:] + dead[1:])
    assert set((one | other).edges) == {*path, *dead} and (one & other).edges == path[1:]
    assert (one - other).edges == [path[0], dead[0]] and set((one ^ other).edges) == {path[0], *dead}
    assert (one | other).pruned().edges == path and not other.pruned().any()
    assert one.nodes == ["input", "a0.h1", "m0", "m1", "logits"] and repr(one) == "<Circuit of 4 edges among 5 nodes>"
    assert "m0" in one and "input->m0" in one and "m0" not in other and "input->m0" not in other
    assert (~one).sum() == model.graph.edges - 4 and type(one.sum()) is type(one * 2.0) is torch.Tensor
    assert copy.deepcopy(one).edges == one.edges == model.circuit(one.clone()).edges
    assert model.circuit(one.nodes).sources == one.nodes[:-1] and other.sources == ["a0.h1", "a1.h0", "m1"]
    other -= one
    assert other.edges == dead[1:]
    torch.save(one, file := io.BytesIO())
    assert torch.equal(torch.load(io.BytesIO(file.getvalue())), one)


def test_a_circuit_knows_its_graph(checkpoint):
    model = cmc.load(checkpoint)
    assert model.circuit([]).graph == model.graph
    with pytest.raises(InputError, match="different layers or heads"):
        _ = model.circuit("m0") | Circuit.named(Graph(1, 1), ["m0"])
