"""The commands, end to end on small models."""

import json
import shutil
import subprocess
import sys

import filelock
import pytest
from safetensors.torch import load_file
from support import GOLDEN, PAIRS, ROOT, TINY, cli, contents, error, read, read_lines

import cmc
from cmc.results.folder import RunFolder
from cmc.study import elicit_jobs
from cmc.study.intervention import Intervention


def test_help_needs_no_torch_and_mistakes_give_no_traceback(tmp_path):
    for arguments, listed in (([], "attribute"), (["attribute"], "[eap-ig|secant|eap|gim|")):
        command = [sys.executable, "-X", "importtime", ROOT / "cli.py", *arguments, "--help"]
        shown = subprocess.run(command, capture_output=True, text=True)
        assert listed in shown.stdout and "torch" not in shown.stderr
    failed = subprocess.run([sys.executable, ROOT / "cli.py", "validate", tmp_path], capture_output=True, text=True)
    assert failed.returncode == 1 and failed.stderr.startswith("Error:") and "Run `attribute` first" in failed.stderr


def test_own_pairs_give_the_golden_files(own_pairs):
    expected = read(GOLDEN / "expected.json")["tiny-qwen2"]
    (scores,) = load_file(GOLDEN / "tiny-qwen2.scores.safetensors").values()
    assert error(load_file(own_pairs / "attribution.safetensors")["edges"], scores) < 1e-4
    summary = read(own_pairs / "attribution.json")
    assert (summary["pairs"], summary["clean"]) == (5, pytest.approx(expected["clean"], abs=1e-5))
    assert abs(summary["components"][0]["score"]) == pytest.approx(scores[1:].sum(1).abs().max().item(), abs=1e-5)

    assert cli("validate", own_pairs, "--k", "10,40,120", "--mib") is None
    found = read(own_pairs / "validation.json")
    for row, golden in zip(found["curve"], expected["curve"], strict=True):
        assert {key: row[key] for key in golden} == pytest.approx(golden, abs=1e-5)
        gap = expected["clean"] - expected["corrupt"]
        assert row["faithfulness"] == pytest.approx((golden["circuit"] - expected["corrupt"]) / gap, abs=1e-4)
        assert row["completeness"] == pytest.approx(1 - golden["ablated"] / expected["clean"], abs=1e-4)
    assert {c["name"]: c["effect"] for c in found["components"]} == pytest.approx(expected["effects"], abs=1e-5)
    assert found["held_out"] is None and found["mib"]["cmd"] > 0
    assert "262 edges" in cli("validate", own_pairs, "--k", 263)
    assert "not a confidence study" in cli("recalibrate", own_pairs)


def test_a_task_of_ones_own_is_ablated_at_every_position(tmp_path, capsys):
    model = cmc.load(TINY, dtype="float32")
    task, flags = model.read_task(PAIRS, "kl"), ["--model", TINY, "--pairs", PAIRS, "--metric", "kl"]
    assert cli("attribute", *flags, "--dtype", "float32", "--out", tmp_path) is None
    for more, positions, words in (([], "all", "every"), (["--positions", "last"], "last", "the last")):
        assert cli("validate", tmp_path, "--k", 5, *more) is None
        found = read(tmp_path / "validation.json")
        assert found["positions"] == positions and f"output at {words} position" in capsys.readouterr().out
        effects = {each["name"]: each["effect"] for each in found["components"]}
        assert effects == pytest.approx(model.effects(task, *more[1:]), abs=1e-5)


def test_identical_pairs_get_a_message_and_no_percentage(tmp_path, capsys):
    (tmp_path / "same.csv").write_text("clean,corrupt\nabc,abc\n")
    flags = ["--model", TINY, "--pairs", tmp_path / "same.csv", "--metric", "tsld"]
    assert cli("attribute", *flags, "--out", tmp_path / "run") is None
    assert cli("validate", tmp_path / "run") is None
    assert "gap is near zero" in capsys.readouterr().out
    assert {row["faithfulness"] for row in read(tmp_path / "run" / "validation.json")["curve"]} == {None}


def test_a_run_holds_its_files_and_its_pairs_reproduce_the_records(attributed):
    run, records = read(attributed / "run.json"), read_lines(attributed / "records.jsonl")
    assert run["format_version"] == 1 and run["settings"]["revision"] and run["versions"]["torch"]
    assert len(records) == 70 and {"question", "answer", "correct", "confidence", "tsld", "split"} < set(records[0])
    by_source = {record["source"]: record for record in records}
    used = [by_source[row["name"]] for row in read_lines(attributed / "pairs.jsonl") if row["use"] == "discovery"]
    assert {(record["split"], record["correct"]) for record in used} == {("fit", False)}
    gaps = read(attributed / "attribution.json")["convergence"]["gaps"]
    assert gaps == pytest.approx([-record["dtsld"] for record in used], abs=1e-4)


def test_the_same_command_changes_nothing_and_another_is_refused(study, run, capsys):
    before = contents(run)
    assert cli("attribute", *study, "--max-pairs", 6, "--out", run) is None
    assert "Top components" in capsys.readouterr().out
    assert "steps 5, not 7" in cli("attribute", *study, "--max-pairs", 6, "--steps", 7, "--out", run)
    assert "other questions" in cli("elicit", *study, "--limit", 9, "--out", run)
    assert contents(run) == before


def test_a_folder_of_other_files_or_in_use_is_refused(study, run, tmp_path):
    assert "not a run" in cli("elicit", *study, "--out", tmp_path)
    (tmp_path / "run.json").write_text('{"mine": 1}')
    assert "damaged" in cli("elicit", *study, "--out", tmp_path)
    assert read(tmp_path / "run.json") == {"mine": 1}
    with filelock.FileLock(run / ".lock"):
        assert "Another command" in cli("validate", run)


def test_an_empty_bucket_keeps_the_records_for_another_try(study, tmp_path, monkeypatch):
    assert "Lower --tau" in cli("attribute", *study, "--limit", 16, "--tau", 99, "--out", tmp_path)
    monkeypatch.setattr(elicit_jobs, "elicit", None)
    assert cli("attribute", *study, "--limit", 16, "--out", tmp_path) is None


def test_a_model_that_writes_no_digits_is_stopped(tmp_path):
    assert "on digits" in cli("attribute", "--model", TINY, "--limit", 3, "--out", tmp_path)


def test_a_long_prompt_is_refused_by_row_before_the_weights_load(tmp_path):
    model = shutil.copytree(TINY, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    (tmp_path / "long.csv").write_text(f"question,answer\nshort,a\n{'long ' * 900},b\n")
    message = cli("elicit", "--model", model, "--dataset", tmp_path / "long.csv", "--out", tmp_path / "run")
    assert "line 3" in message and "limit" in message


def test_controls_reuse_the_records_and_compare(run, tmp_path, monkeypatch):
    monkeypatch.setattr(elicit_jobs, "elicit", None)
    assert cli("attribute", "--from", run, "--bucket", 3, "--tau", 0.01, "--out", tmp_path / "unmoved") is None
    summary = read(tmp_path / "unmoved" / "attribution.json")
    assert max(map(abs, summary["convergence"]["gaps"])) < 0.01
    assert cli("attribute", "--from", run, "--lengths", "any", "--tau", 0.005, "--out", tmp_path / "unequal") is None
    assert cli("compare", run, run, tmp_path / "unequal", "--k", 30) is None
    same, different, _ = read(run / "comparison.json")["overlaps"]
    assert (len(same["components"]), same["edges"]) == (10, 1) and different["edges"] < 1


def test_validation_holds_pairs_out_or_says_why_not(run, capsys):
    assert cli("validate", run, "--k", 262, "--random-circuits", 2) is None
    held_out = read(run / "validation.json")["held_out"]
    assert held_out["curve"][0]["faithfulness"] == pytest.approx(1, abs=1e-3)
    assert len(held_out["random_curves"]) == 2 and len(held_out["joint"]) == 10
    assert cli("validate", run, "--k", 262, "--max-pairs", 2) is None
    assert "too few held-out pairs" in capsys.readouterr().out


def test_calibration_has_every_method_for_both_readouts(recalibrated):
    result = read(recalibrated / "calibration.json")
    methods = {(method["name"], method["readout"]): method for method in result["methods"]}
    names = "baseline constant mean_ablation steering adaptive_steering temperature platt isotonic histogram logistic"
    names += " probability"
    assert methods.keys() == {(name, readout) for name in names.split() for readout in ("stated", "expected")}
    test = [r for r in read_lines(recalibrated / "records.jsonl") if r["split"] == "test"]
    brier = sum((r["expected"] / 100 - r["correct"]) ** 2 for r in test) / len(test)
    assert methods["baseline", "expected"]["brier"] == pytest.approx(brier)
    assert methods["constant", "expected"]["brier_skill"] == pytest.approx(0)
    alphas = [point["alpha"] for point in result["sweep"]]
    assert alphas[:11] == [n / 10 for n in range(11)] and alphas[-1] > result["alpha"]["expected"]


@pytest.mark.slow
def test_changing_the_test_labels_changes_nothing_that_was_fitted(run, recalibrated):
    rows = [r | {"correct": r["correct"] ^ (r["split"] == "test")} for r in read_lines(run / "records.jsonl")]
    (run / "records.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert cli("recalibrate", run, "--sweep-size", 6) is None
    assert (run / "intervention.safetensors").read_bytes() == (recalibrated / "intervention.safetensors").read_bytes()
    flipped, original = read(run / "calibration.json"), read(recalibrated / "calibration.json")
    assert original["signal_auroc"] and flipped["sweep"] == original["sweep"]
    for ours, theirs in zip(flipped["methods"], original["methods"], strict=True):
        assert [(b["count"], b["confidence"]) for b in ours["bins"]] == [
            (b["count"], b["confidence"]) for b in theirs["bins"]
        ]
    assert flipped["methods"] != original["methods"]


def test_asking_gives_what_was_reported(recalibrated, capsys):
    test = [r for r in read_lines(recalibrated / "records.jsonl") if r["split"] == "test"]
    replies = cmc.load_recalibrator(recalibrated / "intervention.safetensors").ask_all([r["question"] for r in test])
    assert [reply.raw.expected for reply in replies] == pytest.approx([r["expected"] for r in test], abs=1e-3)
    brier = sum((reply.recalibrated.expected / 100 - r["correct"]) ** 2 for reply, r in zip(replies, test, strict=True))
    methods = {(m["name"], m["readout"]): m for m in read(recalibrated / "calibration.json")["methods"]}
    assert brier / len(test) == pytest.approx(methods["adaptive_steering", "expected"]["brier"], abs=1e-4)
    assert cli("ask", recalibrated, test[0]["question"]) is None
    assert f"{replies[0].recalibrated.expected:.1f}" in capsys.readouterr().out
    assert "empty" in cli("ask", recalibrated, " ")


def test_an_intervention_moves_to_another_run_but_not_to_another_model(run, recalibrated, digit_model, study, tmp_path):
    assert "recalibrate" in cli("ask", run, "Why?")
    assert cli("recalibrate", run, "--apply", recalibrated) is None
    moved, own = read(run / "transfer.json"), read(recalibrated / "calibration.json")
    assert [m["brier"] for m in moved["methods"]] == pytest.approx([m["brier"] for m in own["methods"]], abs=1e-5)
    edited = shutil.copytree(digit_model, tmp_path / "edited")
    (edited / "config.json").write_text(json.dumps(read(edited / "config.json") | {"rms_norm_eps": 1e-3}))
    assert cli("elicit", *study, "--model", edited, "--limit", 30, "--out", tmp_path / "other") is None
    assert "means nothing to" in cli("recalibrate", tmp_path / "other", "--apply", recalibrated)
    other = read(run / "run.json")
    other["settings"]["revision"] = "another"
    (run / "run.json").write_text(json.dumps(other))
    assert "are not those" in cli("validate", run)


@pytest.mark.slow
def test_components_by_effect_and_at_random(run):
    assert "validate" in cli("recalibrate", run, "--components", "effect")
    assert cli("validate", run, "--k", 5) is None
    assert cli("recalibrate", run, "--components", "effect", "--sweep-size", 5) is None
    strongest = min(read(run / "validation.json")["components"], key=lambda component: component["effect"])
    by_effect = read(run / "calibration.json")["components"]
    assert by_effect[0] == strongest["name"]
    assert cli("recalibrate", run, "--components", "random", "--sweep-size", 5) is None
    assert read(run / "control.json")["components"] != by_effect
    assert Intervention.load(run).references.components == by_effect


@pytest.mark.slow
def test_the_papers_protocol(run, tmp_path, capsys):
    paper = tmp_path / "paper"
    assert cli("attribute", "--from", run, "--protocol", "paper", "--out", paper) is None
    summary, records = read(paper / "attribution.json"), read_lines(paper / "records.jsonl")
    assert (summary["rule"], summary["ranked_by"]) == ("left", "incident")
    assert summary["pairs"] == sum((record["dtsld"] or 0) < 0 for record in records)
    assert cli("recalibrate", paper, "--sweep-size", 5) is None
    result = read(paper / "calibration.json")
    assert result["questions"] == {"fit": 70, "test": 70} and result["sweep"][-1]["alpha"] == 1
    assert "paper's protocol" in capsys.readouterr().out
    assert "test questions" in cli("recalibrate", run, "--apply", paper)
    assert cli("elicit", "--from", paper, "--protocol", "split", "--out", tmp_path / "back") is None
    assert RunFolder(tmp_path / "back").settings().rule == "midpoint"


def test_a_moved_model_is_found_again(tmp_path):
    model = shutil.copytree(TINY, tmp_path / "model")
    assert cli("attribute", "--model", model, "--pairs", PAIRS, "--metric", "kl", "--out", tmp_path / "run") is None
    moved = model.rename(tmp_path / "moved")
    assert "--model" in cli("validate", tmp_path / "run")
    assert "are not those" in cli("validate", tmp_path / "run", "--model", GOLDEN / "tiny-llama3")
    assert cli("validate", tmp_path / "run", "--model", moved) is None
