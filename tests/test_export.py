"""`export`, and reading its files back."""

import io
import json
import shutil

import pytest
import torch
from support import GOLDEN, ROOT, TINY, cli, contents, ours, read, theirs

import cmc
from benchmarks.peer import Peer
from benchmarks.setup import make_pairs, metric_of
from cmc.engine.attribution import attribute
from cmc.engine.graph import Graph
from cmc.engine.patching import evaluate
from cmc.errors import InputError
from cmc.results.circuit_file import read_circuit
from cmc.results.exchange import SUFFIXES, export
from cmc.results.folder import RunFolder

GRAPH = Graph(layers=3, heads=4)
CFG = {"n_layers": 3, "n_heads": 4, "parallel_attn_mlp": False, "d_model": 64}


@pytest.fixture
def folder(own_pairs):
    return RunFolder(own_pairs)


def kept_names(path):
    return {name for name, edge in read(path)["edges"].items() if edge["in_graph"]}


def test_both_formats_hold_every_score_and_the_circuit():
    scores = torch.arange(16.0 * 40).view(GRAPH.shape) - 7
    circuit = torch.zeros(GRAPH.shape, dtype=torch.bool)
    circuit[5, 13 + 4 + 3] = circuit[0, -1] = circuit[15, 0] = True  # the last is no edge
    touched = ["input", "m0", "a1.h3"]

    found = json.loads(export(GRAPH, scores, circuit, 64, ".json"))
    assert list(found) == ["cfg", "nodes", "edges", "cmc"] and found["cfg"] == CFG and len(found["edges"]) == 262
    assert found["nodes"] == {name: {"in_graph": name in [*touched, "logits"]} for name in [*GRAPH.sources, "logits"]}
    assert {name: edge for name, edge in found["edges"].items() if edge["in_graph"]} == {
        "m0->a1.h3<k>": {"score": 213, "in_graph": True},
        "input->logits": {"score": 32, "in_graph": True},
    }
    assert found["edges"]["input->a0.h0<q>"] == {"score": -7, "in_graph": False}

    found = torch.load(io.BytesIO(export(GRAPH, scores, circuit, 64, ".pt")), weights_only=True)
    assert (found["cfg"], found["src_nodes"], found["dst_nodes"]) == (CFG, GRAPH.sources, GRAPH.destinations)
    assert torch.equal(found["edges_scores"], scores * GRAPH.mask)
    assert torch.equal(found["edges_in_graph"], circuit & GRAPH.mask)
    assert found["nodes_in_graph"].tolist() == [name in touched for name in GRAPH.sources]

    with pytest.raises(InputError, match=r"\.json or \.pt"):
        export(GRAPH, scores, circuit, 64, ".csv")
    with pytest.raises(InputError, match="one model"):
        export(GRAPH, scores[0], circuit, 64, ".pt")


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_validate_reads_an_export_back(folder, tmp_path, suffix):
    file = tmp_path / "new" / f"circuit{suffix}"
    assert cli("export", folder.path, "--to", file, "--k", 40) is None
    assert list(file.parent.iterdir()) == [file]
    assert cli("validate", folder.path, "--k", 40) is None
    expected = folder.read_json("validation.json")["curve"]
    assert cli("validate", folder.path, "--circuit", file) is None
    assert folder.read_json("validation.json")["curve"] == [*expected, expected[0] | {"given": file.name}]
    with pytest.raises(InputError, match="3 layers of 4 heads"):
        read_circuit(file, Graph(3, 6))


def test_the_default_size_is_capped_or_the_masks(folder, tmp_path):
    file, run, summary = tmp_path / "circuit.json", folder.read_json("run.json"), folder.read_json("attribution.json")
    assert cli("export", folder.path, "--to", file) is None
    assert len(kept_names(file)) == 27
    run["settings"]["edges"] = 20
    folder.write_json("run.json", run)
    assert cli("export", folder.path, "--to", file) is None
    assert kept_names(file) == {edge["name"] for edge in summary["top_edges"]}


def test_only_a_run_without_its_width_needs_the_model(folder, tmp_path):
    file, run, summary = tmp_path / "circuit.json", folder.read_json("run.json"), folder.read_json("attribution.json")
    run["settings"]["model"] = str(tmp_path / "gone")
    folder.write_json("run.json", run)
    assert cli("export", folder.path, "--to", file) is None
    folder.write_json("attribution.json", {key: value for key, value in summary.items() if key != "width"})
    assert "--model" in cli("export", folder.path, "--to", file)
    assert cli("export", folder.path, "--to", file, "--model", TINY) is None
    assert read(file)["cfg"] == CFG


def test_refusals_change_nothing(folder, tmp_path):
    (tmp_path / "link.json").symlink_to(folder.path / "run.json")
    (tmp_path / "folder.pt").mkdir()
    assert cli("validate", shutil.copytree(folder.path, tmp_path / "other"), "--k", 5) is None
    before = contents(tmp_path)
    for name, message in {
        "circuit.csv": ".json or .pt",
        "folder.pt": "is a folder",
        "own/attribution.json": "run's own files",
        "own/validation.json": "run's own files",
        "other/run.json": "run's own files",
        next(tmp_path.glob("other/results/*/validation.json")): "run's own files",
        "link.json": "run's own files",
    }.items():
        assert message in cli("export", folder.path, "--to", tmp_path / name)
    assert "262 edges" in cli("export", folder.path, "--to", tmp_path / "circuit.pt", "--k", 263)
    assert "Run `attribute` first" in cli("export", tmp_path, "--to", tmp_path / "circuit.pt")
    assert contents(tmp_path) == before


def test_every_json_file_of_a_run_is_protected_before_and_after_it_exists(folder, tmp_path):
    other_run = shutil.copytree(ROOT / "tests" / "stored" / "0.6.0" / "study", tmp_path / "other")
    names = [path.name for path in other_run.glob("*.json")]
    assert {"explanation.json", "tuning.json"} <= set(names)
    names += ["Explanation.JSON", "adapter/adapter_config.json", "report/.written.json"]
    names += ["splits/3/results/calibration-0/calibration.json"]
    model = cmc.load(TINY)
    attribution = cmc.load_run(folder.path).attribution
    before = contents(tmp_path)
    for path in (run / name for run in (folder.path, other_run) for name in names):
        assert cli("export", folder.path, "--to", path, "--force")
        with pytest.raises(InputError):
            model.export(attribution, GRAPH.mask, path, force=True)
    assert contents(tmp_path) == before


def test_a_stage_cannot_write_a_file_that_export_does_not_protect(folder):
    with pytest.raises(ValueError, match=r"new_stage\.json"):
        folder.write_json("new_stage.json", {})


def test_names_are_reserved_only_at_the_top_of_a_run(folder, tmp_path):
    (tmp_path / "run.json").write_text('{"tool": "another"}')
    for path in (tmp_path / "results" / "validation.json", folder.path / "exports" / "validation.json"):
        assert cli("export", folder.path, "--to", path, "--k", 5) is None
        assert len(kept_names(path)) == 5


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_an_export_inside_the_run_can_be_replaced(folder, suffix):
    for k in (5, 9):
        assert cli("export", folder.path, "--to", folder.path / f"circuit{suffix}", "--k", k) is None
        assert read_circuit(folder.path / f"circuit{suffix}", GRAPH).sum() == k


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_only_an_untouched_export_is_replaced_without_force(folder, tmp_path, suffix, capsys):
    file = tmp_path / f"mine{suffix}"
    command = ["export", folder.path, "--to", file, "--k", 9]
    assert cli(*command) is None
    assert f"{GRAPH.connected(read_circuit(file, GRAPH))} of those lie on a path" in capsys.readouterr().out
    edited = io.BytesIO(file.read_bytes().replace(b"true", b"false", 1))
    if suffix == ".pt":
        torch.save(torch.load(file) | {"edges_in_graph": GRAPH.mask}, edited := io.BytesIO())
    for content in (edited.getvalue(), b'{"cfg": "mine"}', b""):
        file.write_bytes(content)
        assert "--force" in cli(*command) and file.read_bytes() == content
    with pytest.raises(InputError, match="force=True"):
        cmc.load(TINY).export(cmc.load_run(folder.path).attribution, GRAPH.mask, file)
    assert cli(*command, "--force") is None and read_circuit(file, GRAPH).sum() == 9


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (GRAPH, "more than tensors"),
        (torch.ones(3), "no graph"),
        ({"cfg": CFG}, "edges_in_graph"),
        ({"cfg": CFG, "edges_in_graph": torch.ones(3, dtype=torch.bool)}, r"shape \[16, 40\]"),
        ({"cfg": CFG, "edges_in_graph": torch.full(GRAPH.shape, 0.2)}, "bool tensor"),
        ({"cfg": CFG, "edges_in_graph": ~GRAPH.mask}, "lists no edge"),
    ],
)
def test_a_bad_pt_is_refused(tmp_path, content, message):
    torch.save(content, tmp_path / "circuit.pt")
    with pytest.raises(InputError, match=message):
        read_circuit(tmp_path / "circuit.pt", GRAPH)


def test_a_flag_in_quotes_is_refused(tmp_path):
    (tmp_path / "circuit.json").write_text('{"edges": {"input->m0": {"in_graph": "false"}}}')
    with pytest.raises(InputError, match="input->m0 is 'false'"):
        read_circuit(tmp_path / "circuit.json", GRAPH)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("name", ["tiny-qwen2", "tiny-llama3"])
def test_the_library_loads_an_export_and_finds_our_value(tmp_path, suffix, name):
    library, model, pairs = pytest.importorskip("eap.graph").Graph, ours(GOLDEN / name), make_pairs(3, 40, 30)
    found, peer = attribute(model, pairs, metric_of(model)), Peer(theirs(GOLDEN / name))
    file = tmp_path / f"circuit{suffix}"
    for k in (3, 40, 200):
        circuit = found.circuit(k)
        file.write_bytes(export(found.graph, found.scores, circuit, model.config.width, suffix))
        graph = (library.from_json if suffix == ".json" else library.from_pt)(file)
        assert torch.equal(graph.scores, found.scores) and torch.equal(graph.in_graph, circuit)
        assert graph.get_dst_nodes() == found.graph.destinations and dict(graph.cfg) == dict(peer.graph.cfg)

        (graph.to_json if suffix == ".json" else graph.to_pt)(file)
        assert torch.equal(read_circuit(file, found.graph), circuit)

        expected = evaluate(model, pairs, metric_of(model), [circuit]).circuits[0]
        assert torch.allclose(peer.evaluate(pairs, graph), expected, atol=1e-5)
        graph.prune()
        assert graph.count_included_edges() == found.graph.connected(circuit)
