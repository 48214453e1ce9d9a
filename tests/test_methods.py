"""EAP, GIM, automatic steps, every metric, positions and soft circuits, against literal autograd."""

import pytest
import torch
from literal import Literal
from support import GOLDEN, awkward_pairs, error, metric_of, ours, theirs
from torch.nn.functional import kl_div, pad

from cmc.engine.attribution import attribute
from cmc.engine.effects import effects
from cmc.engine.graph import Graph
from cmc.engine.methods import path_points
from cmc.engine.metric import LogitDifference, OfLogits, minus_kl
from cmc.engine.pairs import Pair
from cmc.engine.patching import evaluate
from cmc.engine.soft import SoftCircuits
from cmc.errors import InputError

TINY = GOLDEN / "tiny-qwen2"
PAIRS = [awkward_pairs()[n] for n in (0, 1, 4, 7)]
PADDED = [Pair([*pair.clean, *range(20, 50)], [*pair.corrupt, *range(20, 50)]) for pair in awkward_pairs()[:7]]


@pytest.mark.parametrize("method", ["eap", "gim"])
def test_one_gradient_methods_and_their_positions(checkpoint, method):
    model, reference = ours(checkpoint), theirs(checkpoint)
    found = attribute(model, PAIRS, metric_of(model), method=method)
    by_slot = [Literal(reference, pair, gim=method == "gim").by_slot([1.0]) * found.graph.mask for pair in PAIRS]
    assert error(found.scores, sum(each.sum(0) for each in by_slot) / len(PAIRS)) < 1e-4
    span = found.positions.shape[1]
    outgoing = [pad(each[:, 1:].sum(-1).T, (span - len(each), 0)) for each in by_slot]
    assert error(found.positions, sum(outgoing) / len(PAIRS)) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("block", [1, 3])
def test_attention_in_blocks_of_queries(checkpoint, block, monkeypatch):
    monkeypatch.setattr("cmc.models.attention.QUERY_BLOCK", block)
    model, reference, pairs = ours(checkpoint), theirs(checkpoint), PAIRS[1:3]
    for method, alphas in ("eap-ig", [0.25, 0.75]), ("gim", [1.0]):
        found = attribute(model, pairs, metric_of(model), method=method, steps=2)
        expected = sum(Literal(reference, pair, gim=method == "gim").scores(alphas) for pair in pairs) / len(pairs)
        assert error(found.scores, expected * found.graph.mask) < 1e-4
    kept = found.circuit(found.graph.edges // 3)
    expected = [[Literal(reference, pair).circuit(kept) for pair in pairs]]
    assert error(evaluate(model, pairs, metric_of(model), [kept]).circuits, expected) < 1e-4


@pytest.mark.parametrize("method", ["eap", "gim"])
def test_one_gradient_methods_in_half_precision(checkpoint, method, native_half):
    models = ours(checkpoint), ours(checkpoint, "float16")
    exact, half = (attribute(model, PAIRS, metric_of(model), method=method).scores for model in models)
    assert 0 < error(half, exact) < 0.01


@pytest.mark.parametrize(("rule", "share"), [("midpoint", 0.008), ("left", 0.1)])
def test_auto_gives_each_pair_the_fewest_steps_that_converge(rule, share, monkeypatch):
    monkeypatch.setattr("cmc.engine.attribution.CONVERGED", share)  # midpoint meets the usual share at once here
    model, reference = ours(TINY), theirs(TINY)
    found = attribute(model, PADDED, metric_of(model), steps="auto", rule=rule)
    assert len(set(found.steps.tolist())) > 1
    alone = []
    for pair, taken in zip(PADDED, found.steps.tolist(), strict=True):
        for steps in (5, 15, 45):
            fixed = attribute(model, [pair], metric_of(model), steps=steps, rule=rule)
            if fixed.shortfall.abs() <= share * (fixed.clean - fixed.corrupt).abs():
                break
        assert taken == steps
        alone.append(fixed)
    assert error(found.scores, sum(each.scores for each in alone) / len(alone)) < 1e-4
    assert error(found.positions.sum(1), found.graph.outgoing(found.scores)) < 1e-4
    longest = int(found.steps.argmax())
    expected = Literal(reference, PADDED[longest]).scores(path_points(int(found.steps[longest]), rule))
    assert error(alone[longest].scores, expected * found.graph.mask) < 1e-4


def test_joined_parts_equal_the_whole():
    model, pairs = ours(TINY), awkward_pairs()
    whole, first, second = (attribute(model, part, metric_of(model)) for part in (pairs, pairs[:1], pairs[1:]))
    for name in ("scores", "positions", "clean", "corrupt", "from_input", "steps"):
        assert error(getattr(first.join(second), name), getattr(whole, name)) < 1e-5


def test_kl_divergence():
    def literal_kl(logits, clean):
        return -kl_div(logits.log_softmax(-1), clean.softmax(-1), reduction="sum")

    model, reference = ours(TINY), theirs(TINY)
    metric, literals = OfLogits(model, minus_kl), [Literal(reference, pair, literal_kl) for pair in PAIRS]
    found = attribute(model, PAIRS, metric, steps=2)
    assert error(found.scores, sum(each.scores([0.25, 0.75]) for each in literals) / 4 * found.graph.mask) < 1e-4
    assert found.clean.abs().max() < 1e-6 and (found.corrupt < 0).all()
    kept = found.circuit(100)
    assert error(evaluate(model, PAIRS, metric, [kept]).circuits[0], [each.circuit(kept) for each in literals]) < 1e-4
    with pytest.raises(InputError, match="is zero"):
        attribute(model, PAIRS, metric, method="eap")


def test_a_function_of_the_logits_equals_the_fast_path():
    model, high = ours(TINY), torch.arange(len(PADDED)) + 40
    fast = LogitDifference(model, [([token], [9]) for token in high.tolist()])
    own = OfLogits(model, lambda logits, clean, pairs: logits[range(len(pairs)), high[pairs]] - logits[:, 9])
    with torch.inference_mode():
        assert error(*(attribute(model, PADDED, metric).scores for metric in (own, fast))) < 1e-4
    ablations = torch.rand(60, len(Graph.of(model).components), generator=torch.Generator().manual_seed(0)) < 0.3
    assert error(*(effects(model, PADDED, metric, ablations) for metric in (own, fast))) < 1e-4


@pytest.mark.parametrize("function", [lambda x, *_: x.mean(), lambda x, *_: x.argmax(-1), lambda x, *_: 1.0])
def test_a_function_that_is_no_metric_is_refused(function):
    model = ours(TINY)
    with pytest.raises(InputError, match="one value for each row"):
        attribute(model, PAIRS, OfLogits(model, function))


@pytest.mark.slow
@pytest.mark.parametrize("share", [0.15, 0.9])
def test_soft_circuits_and_their_gradients(checkpoint, share):
    model, reference, generator = ours(checkpoint), theirs(checkpoint), torch.Generator().manual_seed(0)
    graph, pairs, soft = Graph.of(model), PADDED[:3], SoftCircuits(model)
    kept = torch.rand(graph.shape, generator=generator) < share
    kept[0, ::3] = kept[::2, -1] = True  # so that the sparse one has paths
    edges = (kept & graph.mask).flatten().nonzero()[:, 0]
    weights = torch.rand(len(edges), generator=generator)

    def loss(miss, drift, gap):
        return miss.square() * gap + drift

    soft.measure(pairs, metric_of(model), edges, 1 - weights, loss)  # the next call reuses its corrupt runs
    (errors, _, _, slopes), expected = soft.measure(pairs, metric_of(model), edges, weights, loss), 0
    for pair, found in zip(pairs, errors, strict=True):
        literal, leaf = Literal(reference, pair), weights.double().requires_grad_()
        matrix = leaf.new_zeros(graph.mask.numel()).index_copy(0, edges, leaf).view(graph.shape)
        (value, hidden), (clean_value, clean), (corrupt_value, corrupt) = (
            literal.soft_circuit(each.double()) for each in (matrix, graph.mask, 0 * graph.mask)
        )
        drift = (hidden - clean).square().sum() / ((corrupt - clean).square() + 1e-6 * clean.square()).sum()
        assert found.item() == pytest.approx((value - clean_value).item(), abs=1e-4)
        expected += torch.autograd.grad(loss(value - clean_value, drift, clean_value - corrupt_value), leaf)[0]
    assert error(slopes, expected) < 1e-4
