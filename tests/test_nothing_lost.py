"""Later commands add to a run, notice damage, and say what they remove."""

import functools
import json
import os
import shutil
import time
from dataclasses import replace

import pytest
from support import PAIRS, ROOT, TINY, cli, contents, read, read_lines

import cmc
from cmc.models.checkpoint import Checkpoint
from cmc.study import checks, elicit_jobs


@pytest.mark.slow
def test_a_given_circuit_joins_the_curve_and_stays(own_pairs, tmp_path):
    def curve(*flags):
        assert cli("validate", own_pairs, *flags) is None
        found = read(own_pairs / "validation.json")
        assert [row["k"] for row in found["random_curves"][0]] == [row["k"] for row in found["curve"]]
        return found["curve"]

    names = [edge["name"] for edge in read(own_pairs / "attribution.json")["top_edges"]]
    (tmp_path / "top.txt").write_text("\n".join(names))
    earlier = curve("--k", "10,20")
    given = pytest.approx(earlier[1]["circuit"], abs=1e-6)
    *same, added = curve("--circuit", tmp_path / "top.txt")
    assert same == earlier and (added["given"], added["circuit"]) == ("top.txt", given)
    assert curve("--circuit", tmp_path / "top.txt") == [*earlier, added]
    (tmp_path / "ends.txt").write_text("input->logits")
    assert curve("--circuit", tmp_path / "ends.txt")[-1]["k"] == 1
    (tmp_path / "ends.txt").write_text("input->m0\nm0->logits\nm1->logits\ninput->a2.h0<q>")
    assert [curve("--circuit", tmp_path / "ends.txt")[-1][key] for key in ("k", "connected")] == [4, 2]
    (tmp_path / "top.txt").unlink()
    rows = curve("--k", 30, "--max-pairs", 3)
    assert [(row["k"], row["given"]) for row in rows] == [(30, None), (20, "top.txt"), (4, "ends.txt")]
    assert cli("report", own_pairs) is None
    page = (own_pairs / "report.html").read_text()
    assert "the top 30 edges" in page and "the given 20 edges of top.txt" in page
    shutil.rmtree(own_pairs / "results")
    assert [row["given"] for row in curve("--k", 30)] == [None]


@pytest.mark.slow
def test_a_report_is_brought_up_to_date_or_its_going_is_said(own_pairs, tmp_path, capsys):
    assert cli("report", own_pairs) is None
    assert cli("validate", own_pairs, "--k", 33) is None
    assert "the top 33 edges" in (own_pairs / "report.html").read_text() and "Removed" not in capsys.readouterr().out
    assert cli("report", own_pairs, shutil.copytree(own_pairs, tmp_path / "other")) is None
    assert cli("validate", own_pairs, "--k", 34) is None
    assert f"Removed {own_pairs / 'report.html'}" in capsys.readouterr().out


def test_an_interrupted_validation_resumes_after_another(run, tmp_path, monkeypatch):
    plain, ablate, calls = shutil.copytree(run, tmp_path / "plain"), checks._ablate, iter(range(9))

    @functools.wraps(ablate)
    def interrupted(*arguments, **options):
        if next(calls) >= 2:
            raise KeyboardInterrupt
        return ablate(*arguments, **options)

    with monkeypatch.context() as patch:  # once the discovery pairs' effects are done
        patch.setattr(checks, "_ablate", interrupted)
        assert cli("validate", run, "--k", 10, "--no-control") == 1
    for folder, k in ((run, 20), (run, 10), (plain, 10)):
        assert cli("validate", folder, "--k", k, "--no-control") is None
    assert read(run / "validation.json") == read(plain / "validation.json")


@pytest.mark.parametrize("name", ["records.jsonl", "pairs.jsonl"])
def test_a_file_that_lost_its_end_is_refused(run, name):
    (run / name).write_text("".join((run / name).read_text().splitlines(keepends=True)[:-2]))
    assert f"{name} is missing or damaged" in cli("recalibrate", run)


def test_so_are_the_short_records_of_an_earlier_release(tmp_path):
    run = shutil.copytree(ROOT / "tests" / "stored" / "0.2.2" / "study", tmp_path / "study")
    (run / "records.jsonl").write_text("".join((run / "records.jsonl").read_text().splitlines(keepends=True)[:30]))
    assert "does not hold all" in cli("report", run)


def test_an_earlier_releases_grades_are_not_passed_on(study, run, tmp_path):
    whole, settings = read_lines(run / "records.jsonl"), read(run / "run.json")
    del settings["lines"]
    (run / "run.json").write_text(json.dumps(settings))
    early_rows = [{key: value for key, value in row.items() if key != "truncated"} for row in whole]
    (run / "records.jsonl").write_text("".join(json.dumps(row | {"correct": False}) + "\n" for row in early_rows))
    assert "graded by an earlier release" in cli("elicit", *study, "--out", run)
    assert cli("elicit", "--from", run, "--out", tmp_path / "new") is None
    assert read_lines(tmp_path / "new" / "records.jsonl") == whole


@pytest.mark.slow
def test_an_earlier_releases_readout_is_not_mixed_with_todays(run, recalibrated, tmp_path):
    whole, settings = read_lines(run / "records.jsonl"), read(run / "run.json")
    del settings["lines"]
    (run / "run.json").write_text(json.dumps(settings))
    assert cli("recalibrate", run, "--apply", recalibrated) is None
    (run / "records.jsonl").write_text("".join(json.dumps(r | {"expected": r["expected"] - 14}) + "\n" for r in whole))
    assert "14 points from today's" in cli("recalibrate", run)
    assert cli("elicit", "--from", run, "--out", tmp_path / "new") is None
    assert read_lines(tmp_path / "new" / "records.jsonl") == whole


def test_an_edit_after_an_earlier_releases_run_is_noticed(tmp_path):
    model, run = shutil.copytree(TINY, tmp_path / "model"), tmp_path / "run"
    flags = ["--model", model, "--pairs", PAIRS, "--metric", "kl", "--out", run]
    assert cli("attribute", *flags) is None
    stored = read(run / "run.json")
    stored["settings"]["revision"] = Checkpoint.find(model).sampled_revision
    (run / "run.json").write_text(json.dumps(stored))
    assert cli("attribute", *flags) is None
    os.utime(model / "model.safetensors", (0, time.time() + 5))  # as after an edit that the samples miss
    assert "other model" in cli("attribute", *flags)


def test_a_model_is_sampled_only_for_an_earlier_releases_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = {"model": TINY, "pairs": PAIRS, "metric": "kl"}
    with monkeypatch.context() as patch:
        patch.delattr(Checkpoint, "sampled_revision")
        study = cmc.new_study(**flags)
        study.attribute()
        assert cmc.new_study(**flags).folder.path == study.folder.path
    early = replace(study.settings, revision=Checkpoint.find(TINY).sampled_revision)
    run = study.folder.path.rename(f"runs/tiny-qwen2-tiny-pairs-{early.identity[:8]}")
    (run / "run.json").write_text(json.dumps(read(run / "run.json") | {"settings": early.stored}))
    assert cmc.new_study(**flags).folder.path == run


@pytest.mark.slow
def test_another_split_finds_its_own_circuit_and_leaves_the_run_alone(recalibrated, tmp_path, monkeypatch):
    run = shutil.copytree(recalibrated, tmp_path / "run")
    before, other = contents(run), run / "splits" / "3"
    monkeypatch.setattr(elicit_jobs, "elicit", None)
    assert cli("recalibrate", run, "--split-seed", 3, "--sweep-size", 5) is None
    assert before.items() <= contents(run).items()
    old, new = ({row["source"]: row["split"] for row in read_lines(each / "records.jsonl")} for each in (run, other))
    assert 20 < sum(old[source] != new[source] for source in old) < 50
    assert {new[row["name"]] for row in read_lines(other / "pairs.jsonl") if row["use"] == "discovery"} == {"fit"}
    assert read(other / "calibration.json")["questions"]["test"] == list(new.values()).count("test")
    assert cli("recalibrate", other, "--apply", run) is None
    assert read(other / "transfer.json")["questions"]["test"] == list(old.values()).count("test")


def test_an_applied_intervention_is_judged_on_every_unseen_question(study, recalibrated, tmp_path):
    fitted = read_lines(recalibrated / "records.jsonl")
    questions = [f"New {n}?" for n in range(20)] + [row["question"].upper() for row in fitted[:10]]
    (tmp_path / "new.csv").write_text("question,answer\n" + "".join(f"{question},x\n" for question in questions))
    assert cli("elicit", *study, "--dataset", tmp_path / "new.csv", "--out", tmp_path / "run") is None
    assert cli("recalibrate", tmp_path / "run", "--apply", recalibrated / "intervention.safetensors") is None
    seen = {row["question"] for row in fitted if row["split"] == "fit"}
    unseen = [row for row in read_lines(tmp_path / "run" / "records.jsonl") if row["question"] not in seen]
    result = read(tmp_path / "run" / "transfer.json")
    baseline = next(m for m in result["methods"] if (m["name"], m["readout"]) == ("baseline", "expected"))
    assert 20 < result["questions"]["test"] == len(unseen) < 30
    assert baseline["brier"] == pytest.approx(
        sum((r["expected"] / 100 - r["correct"]) ** 2 for r in unseen) / len(unseen)
    )


@pytest.mark.parametrize(
    "flags",
    [
        ["--pairs", "~nobody-at-all/x.csv"],
        ["--dataset", "~nobody-at-all/x.csv"],
        ["--prompts", "~nobody-at-all/x"],
        ["--model", "~nobody-at-all/x"],
        ["--from", "~nobody-at-all/x"],
        ["--pairs", PAIRS, "--seed", 10**23],
        ["--pairs", PAIRS, "--steps", 10**23],
        ["--split-seed", -(10**23)],
    ],
)
def test_odd_flags_get_a_message(flags, tmp_path):
    assert cli("attribute", "--model", TINY, *flags, "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_files_name_is_not_asked_as_a_question(recalibrated):
    assert "name of a file" in cli("ask", recalibrated, "questions.csv")
    assert "name of a file" in cli("ask", recalibrated, ROOT / "README.md")
    assert cli("ask", recalibrated, "What opens questions.csv") is None
