"""Earlier releases' runs still open. In `stored/`, `study` is on a random model and the rest on a golden one."""

import shutil

import pytest
import torch
from support import GOLDEN, PAIRS, ROOT, TINY, cli, contents, read

import cmc
from cmc.errors import InputError
from cmc.pipeline.records import load_checked_records
from cmc.results.folder import RunFolder
from cmc.results.pairs import Selection
from cmc.study.intervention import Intervention


@pytest.fixture(params=sorted((ROOT / "tests" / "stored").iterdir()), ids=lambda path: path.name)
def stored(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "stored")


@pytest.mark.slow
def test_a_whole_study_opens_and_is_left_unchanged(stored):
    run, before = cmc.load_run(stored / "study"), contents(stored)
    assert len(run.records) == 40 and len(Selection.load(RunFolder(run.path)).discovery) == 5
    assert Intervention.load(run.path).settings == run.settings
    summary, found = read(stored / "study" / "attribution.json"), run.attribution
    assert found.top_components(3) == {each["name"]: each["score"] for each in summary["components"][:3]}
    assert found.to_frame("edges").name[:20].tolist() == [edge["name"] for edge in summary["top_edges"]]
    assert (found.margins is None) == (found.intervals()["m0"] is None) == ("stability" not in summary)
    for result, name, rows, key in (
        (run.validation, "validation", "curve", "circuit"),
        (run.calibration, "calibration", "methods", "unreadable"),
    ):
        expected = [row[key] for row in read(stored / "study" / f"{name}.json")[rows]]
        assert result.to_frame()[key].tolist()[: len(expected)] == expected
    assert cli("report", stored / "study", stored / "pairs") is None
    page = (stored / "study" / "report.html").read_text()
    assert all(f"<h2>{name}</h2>" in page for name in ("Confidence", "Components", "Validation", "Calibration"))
    assert before.items() <= contents(stored).items()


def test_a_run_resumes_validates_and_exports(stored):
    run, before = stored / "pairs", contents(stored)
    (run / "run.json").touch()  # a checkout may have written the weights later
    flags = ["--model", TINY, "--pairs", PAIRS, "--rule", "left", "--dtype", "float32"]
    assert cli("attribute", *flags, "--out", run) is None
    assert contents(stored) == before

    expected = read(GOLDEN / "expected.json")["tiny-qwen2"]["curve"][0]
    assert cli("validate", run, "--model", TINY, "--k", expected["k"]) is None
    assert read(run / "validation.json")["curve"][0]["circuit"] == pytest.approx(expected["circuit"], abs=1e-5)
    assert cli("export", run, "--model", TINY, "--to", stored / "circuit.pt") is None
    assert torch.equal(torch.load(stored / "circuit.pt")["edges_scores"], cmc.load_run(run).attribution.scores)


def test_a_learned_mask_keeps_its_circuit(tmp_path):
    run = shutil.copytree(ROOT / "tests" / "stored" / "0.2.1" / "mask", tmp_path / "mask")
    assert cli("export", run, "--model", TINY, "--to", tmp_path / "circuit.json") is None
    kept = {name for name, edge in read(tmp_path / "circuit.json")["edges"].items() if edge["in_graph"]}
    assert kept == {edge["name"] for edge in read(run / "attribution.json")["top_edges"]} and len(kept) == 20
    assert cli("report", run) is None


def test_an_explanation_an_adapters_figures_and_the_promises_open():
    folder = ROOT / "tests" / "stored" / "0.6.0" / "study"
    run, raw = cmc.load_run(folder), read(folder / "explanation.json")
    assert [each.name for each in run.explanation.components] == [each["name"] for each in raw["components"]]
    assert sum(neuron.score for neuron in run.explanation["m1"].neurons) == pytest.approx(
        run.explanation["m1"].score, 1e-3
    )
    assert run.tuning.methods[1] == run.calibration.method("adapter", "expected")
    assert b"Attends" in cmc.explore(folder).content
    assert Intervention.load(folder).probability.promises == run.calibration.selective.thresholds


def test_a_new_stage_refuses_stored_answers_that_were_all_truncated():
    with pytest.raises(InputError, match="--max-answer-tokens"):
        load_checked_records(RunFolder(ROOT / "tests" / "stored" / "0.6.0" / "study"))
