"""Faithfulness, completeness and the summaries of effects, on hand-worked numbers."""

import json

import pytest
import torch
from scipy.stats import pearsonr
from support import cli, read, read_lines

import cmc
from cmc.engine.graph import Graph
from cmc.engine.mib import compute_mib_summary
from cmc.engine.pairs import Pair
from cmc.engine.patching import evaluate
from cmc.engine.task import split
from cmc.engine.validation import Ends, ablation_sets, choose_circuit_size, sizes, summarise_effects, top_circuits
from cmc.errors import InputError
from cmc.results.circuit_file import read_circuit
from cmc.results.comparison import edge_overlap, layer_profile

GRAPH = Graph(2, 1)


def test_shares_are_ratios_of_means():
    ends = Ends(torch.tensor([4.0, 12.0] * 4), torch.tensor([2.0, 6.0] * 4), range(8))
    point = ends.point(GRAPH, GRAPH.mask, torch.tensor([4.0, 10.0] * 4), torch.tensor([2.0, 10.0] * 4))
    assert (point.faithfulness, point.completeness, point.completeness_of_gap) == (0.75, 0.25, 0.5)
    low, high = point.intervals["faithfulness"]
    assert 2 / 3 - 1e-9 <= low < 0.75 < high <= 1
    assert ends.caveats() == []


def test_r_and_the_opposite_pairs_expose_a_circuit_that_adds_a_constant():
    generator = torch.Generator().manual_seed(0)
    gaps, noise, zero = (
        1 + torch.rand(2, 30, generator=generator),
        torch.randn(2, 30, generator=generator),
        torch.zeros(30),
    )
    ends = Ends(gaps[0], zero, range(30), Ends(-gaps[1], zero, range(30, 60)))
    gaps[1] *= -1
    constant, true = (
        ends.point(GRAPH, GRAPH.mask, values[0], zero, values[1]) for values in (1.5 + 0.1 * noise, gaps + 0.1 * noise)
    )
    assert [constant.faithfulness, constant.opposite, constant.r] == pytest.approx([1, -1, 0], abs=0.2)
    assert [true.faithfulness, true.opposite] == pytest.approx([1, 1], abs=0.05)
    assert true.r == pytest.approx(pearsonr((gaps + 0.1 * noise).flatten(), gaps.flatten())[0], abs=1e-6)
    assert true.intervals["r"][0] < true.r < true.intervals["r"][1]
    assert ends.point(GRAPH, GRAPH.mask, 1e-7 * noise[0], zero, 1e-7 * noise[1]).r is None  # only rounding varies


def test_a_study_takes_r_over_both_buckets(run):
    records = read_lines(run / "records.jsonl")
    for record in records[::2]:  # this model's bucket 2 is empty
        record["dtsld"] = record["dtsld"] and -record["dtsld"]
    (run / "records.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    assert cli("validate", run, "--k", 30, "--no-control") is None
    assert cli("attribute", "--from", run, "--bucket", 2, "--out", run.parent / "other") is None
    study, result, rows = cmc.open_study(run), read(run / "validation.json"), []
    circuit = cmc.load_run(run).attribution.circuit(30)
    for folder in (run, run.parent / "other"):
        task = study.model.read_task(folder / "pairs.jsonl", use="discovery")
        values = evaluate(study.model.decoder, task.pairs, task.metric, [circuit])
        rows.append(torch.stack([values.circuits[0], values.clean]) - values.corrupt)
    (point,) = result["curve"]
    assert result["opposite_pairs"] == 6
    assert point["r"] == pytest.approx(pearsonr(*torch.cat(rows, 1))[0], abs=1e-3)
    assert point["opposite"] == pytest.approx((rows[1][0].sum() / rows[1][1].sum()).item(), abs=1e-3)


@pytest.mark.parametrize("gaps", [[0.0, 0.0], [1e-7, 2e-7], [3.0, -2.9]])
def test_a_gap_near_zero_gives_a_message_and_no_share(gaps):
    corrupt = torch.ones(2)
    ends = Ends(corrupt + torch.tensor(gaps), corrupt, range(2))
    point = ends.point(GRAPH, GRAPH.mask, corrupt + 1, corrupt)
    assert point.faithfulness is point.completeness is point.completeness_of_gap is None
    assert compute_mib_summary(ends, torch.ones(10, 2), torch.ones(10, 2)) == {"cpr": None, "cmd": None}
    assert "gap is near zero" in ends.caveats()[0]


def test_a_clean_metric_near_zero_leaves_completeness_of_the_gap():
    ends = Ends(torch.tensor([0.01, 0.01]), torch.tensor([-1.0, -1.0]), range(2))
    point = ends.point(GRAPH, GRAPH.mask, torch.zeros(2), -torch.ones(2))
    assert point.completeness is None
    assert point.completeness_of_gap == pytest.approx(1)
    assert point.intervals["faithfulness"] is None
    assert "too few" in ends.caveats()[1]


def test_cpr_rewards_overshoot_and_cmd_does_not():
    ends, twice = Ends(torch.ones(3), torch.zeros(3), range(3)), torch.full((10, 3), 2.0)
    assert compute_mib_summary(ends, twice, twice) == pytest.approx({"cpr": 2 * 0.999, "cmd": 0.999})


def test_connected_edges_are_those_that_survive_pruning():
    graph, generator = Graph(3, 2), torch.Generator().manual_seed(0)
    for share in (0.05, 0.1, 0.2, 0.4) * 5:
        circuit = torch.rand(graph.shape, generator=generator) < share
        edges, before = [name.split("<")[0].split("->") for name in graph.edge_names(circuit)], None
        while edges != before:
            before, fed, read = edges, {"input", *(v for _, v in edges)}, {"logits", *(u for u, _ in edges)}
            edges = [[u, v] for u, v in edges if u in fed and v in read]
        assert graph.connected(circuit) == len(edges)


def test_sizes():
    assert sizes(Graph(32, 15), None) == [100, 500, 1000, 2000, 3000, 6000, 10_000, 30_000]
    assert sizes(Graph(3, 4), None) == [100, 262]
    with pytest.raises(InputError, match="262 edges"):
        top_circuits(Graph(3, 4), torch.ones(Graph(3, 4).shape), [10, 263])


@pytest.mark.parametrize(
    ("layer_count", "head_count", "expected_size"),
    [(36, 16, 3000), (32, 15, 3000), (30, 9, 1000), (12, 12, 300), (6, 12, 100), (3, 4, 27)],
)
def test_the_circuit_size_suits_the_model(layer_count, head_count, expected_size):
    assert choose_circuit_size(Graph(layer_count, head_count)) == expected_size


@pytest.mark.parametrize("seed", range(5))
def test_a_hold_out_keeps_each_clean_prompt_on_one_side(seed):
    pairs = [Pair([prompt, 0], [prompt, variant]) for prompt in range(12) for variant in (1, 2, 3)]
    pairs += [Pair(pair.corrupt, pair.clean) for pair in pairs[:4]]
    discovery, held_out = ([pairs[index] for index in part] for part in split(pairs, 0.5, seed))
    assert len(discovery) + len(held_out) == len(pairs)
    assert {pair.clean[0] for pair in discovery}.isdisjoint(pair.clean[0] for pair in held_out)
    assert len({pair.clean[0] for pair in held_out}) == 6


def test_joint_effects_and_relays():
    scores = {"m1": 4.0, "a0.h0": -2.0, "m0": 1.0, "a1.h0": 0.5}
    sets = ablation_sets(GRAPH, list(scores))
    assert sets[[0, 5]].tolist() == [[False, False, False, True], [True, False, False, True]]
    changes = torch.tensor([-3.0, 0.125, 0, -1, -3, -2, -2.5, -3])[:, None].repeat(1, 8)
    changes[2, ::2], changes[2, 1::2] = 1, -1  # no effect on average, but not surely none
    singles, joint = summarise_effects(scores, changes, range(8))
    assert not any(single.relay for single in singles)
    singles, _ = summarise_effects(scores, changes, range(8), all_position_changes=changes[:4])
    assert [single.name for single in singles if single.relay] == ["a0.h0"]
    singles, _ = summarise_effects(scores, changes, range(8), all_position_changes=torch.full((4, 8), 2.0))
    assert not any(single.relay for single in singles)  # a0.h0 acts before the last position
    assert singles[1].all_positions_effect == 2
    assert (joint[1].top, joint[1].effect, joint[1].sum_of_singles) == pytest.approx((2, -2, -2.875))


def test_overlap_and_layer_profile():
    first, second = GRAPH.circuit(torch.tensor([0, 17, 44, 35])), GRAPH.circuit(torch.tensor([0, 1, 2, 3]))
    assert edge_overlap(first, second) == 0.25
    assert layer_profile(GRAPH, -torch.ones(GRAPH.shape), first) == [0.25, 0.25, 0.5]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff# mine\r\ninput->a0.h0<k>\r\n\r\n m0 -> logits \r\nm0->logits",
        '["input->a0.h0<k>", "m0->logits"]',
        json.dumps(
            {"edges": {e: {"in_graph": e != "input->m0"} for e in ("input->a0.h0<k>", "input->m0", "m0->logits")}}
        ),
    ],
)
def test_circuit_files(tmp_path, text):
    (tmp_path / "circuit").write_bytes(text.encode())
    assert read_circuit(tmp_path / "circuit", GRAPH).nonzero().tolist() == [[0, 1], [2, 8]]


@pytest.mark.parametrize(
    ("text", "message"), [("m0->m1\nm1->m0", "line 2.*m1->m0"), ('["m9->logits"]', "edge 1"), ("[1,", "line 1")]
)
def test_a_bad_circuit_file_is_refused_with_the_place(tmp_path, text, message):
    (tmp_path / "circuit").write_text(text)
    with pytest.raises(InputError, match=message):
        read_circuit(tmp_path / "circuit", GRAPH)
