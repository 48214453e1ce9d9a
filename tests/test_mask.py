"""The learned ranking. `test_methods` checks the gradient of a soft circuit."""

import pytest
import torch
from safetensors.torch import load_file
from support import PAIRS, TINY, cli, read, read_lines

import cmc
from cmc.engine import mask
from cmc.engine.patching import evaluate
from cmc.engine.soft import SoftCircuits

EDGES = 30


@pytest.fixture(scope="module")
def model():
    return cmc.load(TINY, dtype="float32")


@pytest.fixture(scope="module")
def task(model):
    clean, corrupt = ([row[side] for row in read_lines(PAIRS)] for side in ("clean", "corrupt"))
    return model.task(clean, corrupt, ["7"] * 5, ["1"] * 5)


@pytest.mark.slow
def test_it_matches_the_clean_run_better_than_the_top_edges_at_several_sizes(model, task):
    with torch.inference_mode():
        top, learned = model.attribute(task), model.attribute(task, "mask", edges=EDGES)
    circuits = [found.circuit(k) for found in (top, learned) for k in (15, EDGES, 60, 120)]
    values = evaluate(model.decoder, task.pairs, task.metric, circuits)
    before, after = (values.circuits - values.clean).square().mean(1).chunk(2)
    assert torch.equal(learned.circuit(), circuits[5]) and (after < before).all() and after.sum() < before.sum() / 2


def test_the_top_scores_are_the_learned_ranking_despite_ties_and_zeros(model):
    graph, generator = model.graph, torch.Generator().manual_seed(0)
    scores = torch.randint(-1, 3, graph.shape, generator=generator) * graph.mask * 1.0
    ranking = graph.ranking(scores)[torch.randperm(graph.edges, generator=generator)]
    dealt = mask.Mask(ranking, (1, 2), []).rescore(scores)
    assert torch.equal(graph.ranking(dealt.abs()), ranking) and not dealt[~graph.mask].any()
    assert torch.equal(dealt.sign()[scores != 0], scores.sign()[scores != 0])


@pytest.mark.parametrize("shuffled", [False, True])
def test_each_step_has_both_kinds_of_pair_and_the_control_has_other_pairs_targets(model, task, shuffled, monkeypatch):
    found, soft, steps = model.attribute(task), SoftCircuits(model.decoder), []

    def measure(batch, edges, weights, loss, targets):
        measured = soft.measure(task[batch].pairs, task[batch].metric, edges, weights, loss, targets)
        if len(edges) > 1:
            plain = soft.measure(task[batch].pairs, task[batch].metric, edges, weights, loss)
            steps.append((batch, plain.gaps + plain.errors - measured.errors))
        return measured

    monkeypatch.setattr(mask, "STEPS", 9)
    mask.learn_mask(model.attribute(task[:3]), task.pairs, EDGES, measure, shuffled=shuffled)
    assert len(steps) == 9 and all(min(batch) < 3 <= max(batch) for batch, _ in steps)
    aims = {index: aim for batch, aims in steps for index, aim in zip(batch, aims.tolist(), strict=True)}
    aims, gaps = [aims[index] for index in range(5)], (found.clean - found.corrupt).tolist()
    assert sorted(aims) == pytest.approx(sorted(gaps), abs=1e-4)
    assert (aims == pytest.approx(gaps, abs=1e-4)) != shuffled


def test_validate_learns_the_ranking_again_once(run, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(mask, "STEPS", 6)
    out = tmp_path / "mask"
    assert cli("attribute", "--from", run, "--method", "mask", "--out", out) is None
    assert cli("validate", out, "--k", "20,65") is None
    again, said = read(out / "validation.json")["retraining"], capsys.readouterr()
    assert "again, shuffled" in said.err and "shuffled" in said.out
    (kept,) = out.glob("results/reseeded-*/ranking.safetensors")
    own, other = cmc.load_run(out).attribution.circuit(65), load_file(kept)["edges"][:65].long()
    assert again["overlaps"][1] == own.flatten()[other].sum().item() / 65 < 1
    assert [point["k"] for point in again["shuffled"]] == [20, 65] and again["shuffled"] != again["reseeded"]

    assert cli("validate", out, "--k", "65") is None and "Learning" not in capsys.readouterr().err
    assert cli("report", out) is None and "the ranking, learned again" in (out / "report.html").read_text()
    assert cli("validate", out, "--k", "65", "--no-control") is None
    assert "has not been checked against another seed" in " ".join(capsys.readouterr().out.split())


def test_identical_prompts_give_zero_scores(model, monkeypatch):
    monkeypatch.setattr(mask, "STEPS", 3)
    assert not model.attribute(model.task(["ab"], ["ab"], ["1"], ["2"]), "mask").scores.any()


def test_later_commands_use_the_learned_circuit(own_pairs, tmp_path, monkeypatch):
    monkeypatch.setattr(mask, "STEPS", 10)
    run = tmp_path / "mask"
    assert cli("attribute", "--from", own_pairs, "--method", "mask", "--edges", 10, "--out", run) is None
    assert cli("compare", run, own_pairs) is None
    assert read(run / "comparison.json")["k"] == 10
    stored = cmc.load_run(own_pairs).attribution
    own = dict(zip(stored.graph.edge_names(stored.graph.mask), stored.scores[stored.graph.mask].tolist(), strict=True))
    assert all(edge["score"] == own[edge["name"]] for edge in read(run / "attribution.json")["top_edges"])


def test_a_mask_reuses_scores_only_where_they_apply(own_pairs, tmp_path, monkeypatch, capsys):
    def learned(out, *flags):
        assert cli("attribute", *flags, "--method", "mask", "--out", tmp_path / out) is None
        return (tmp_path / out / "attribution.safetensors").read_bytes(), "Scoring" in capsys.readouterr().err

    monkeypatch.setattr(mask, "STEPS", 3)
    afresh, scored = learned(
        "afresh", "--model", TINY, "--pairs", PAIRS, "--metric", "tsld", "--rule", "left", "--dtype", "float32"
    )
    assert scored and learned("reused", "--from", own_pairs) == (afresh, False)
    assert learned("again", "--from", tmp_path / "reused") == (afresh, False)
    assert learned("other", "--from", own_pairs, "--steps", 2)[1]
