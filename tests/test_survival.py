"""Runs that are killed, shared, redone, or short of memory or disk."""

import errno
import os
import shutil
import subprocess
import sys
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file
from support import PAIRS, ROOT, TINY, cli, contents, error, read, read_lines

from cmc.engine import attribution
from cmc.study import elicit_jobs

TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1", "--standalone"]
JOBS = ["_ask", "_attribute", "_measure", "_evaluate", "_ablate", "_read", "_patch"]
JOBS += ["output_sums", "steered_readings", "interventions"]


def rigged(flags, folder, launcher=(), kill=""):
    return launch(["run", *flags, "--out", folder / "run"], folder, launcher, kill)


def launch(arguments, folder, launcher=(), kill=""):
    command = [sys.executable, *launcher, ROOT / "tests" / "rigged.py", *arguments]
    environment = os.environ | {"LOG": str(folder / "log"), "KILL": kill, "OMP_NUM_THREADS": "1"}
    environment["CUDA_VISIBLE_DEVICES"] = ""  # two ranks cannot share one GPU
    return subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True)


def results(folder):
    """Every file but the report, whose page names its folder, and without the time taken."""
    found = {str(path.relative_to(folder)): content for path, content in contents(folder).items()}
    found["attribution.json"] = read(folder / "attribution.json") | {"seconds": 0}
    return {name: content for name, content in found.items() if not name.startswith("report")}


def chunks(folder):
    return [line.split() for line in (folder / "log").read_text().splitlines()]


@pytest.fixture(scope="module")
def flags(study):
    return [*study, "--limit", 40, "--max-pairs", 6, "--method", "mask", "--k", "20,65", "--sweep-size", 5]


@pytest.fixture(scope="module")
def plain(flags, tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    done = rigged(flags, folder)
    assert done.returncode == 0, done.stderr
    return folder


@pytest.mark.slow
def test_a_whole_run_leaves_no_pickles_and_no_scraps(plain):
    files = [path for path in (plain / "run").rglob("*") if path.is_file() and path.name != ".lock"]
    assert {path.suffix for path in files} == {".json", ".jsonl", ".safetensors", ".html", ".csv", ".pdf", ".png"}
    assert not (plain / "run" / ".partial").exists()


@pytest.mark.slow
def test_a_run_that_is_killed_in_every_stage_gives_the_same_bytes_and_repeats_no_chunk(flags, plain, tmp_path):
    places = *JOBS[:3], "attribution.json", *JOBS[3:], "calibration.json", "report.html"
    done = rigged(flags, tmp_path, kill=" ".join(places))
    assert done.returncode == 0, done.stderr
    assert results(tmp_path / "run") == results(plain / "run") and (tmp_path / "run" / "report.html").exists()
    assert chunks(tmp_path) == chunks(plain)


@pytest.mark.slow
def test_two_ranks_share_every_stage_and_give_the_same_bytes(flags, plain, tmp_path):
    done = rigged(flags, tmp_path, TORCHRUN)
    assert done.returncode == 0 and done.stdout.count("Top components") == 1, done.stderr
    assert results(tmp_path / "run") == results(plain / "run")
    assert Counter(tuple(chunk[1:]) for chunk in chunks(tmp_path)) == Counter(tuple(c[1:]) for c in chunks(plain))
    assert {job for rank, job, _ in chunks(tmp_path) if rank == "1"} == set(JOBS) - {"_measure"}  # too small to share


@pytest.mark.slow
def test_two_ranks_share_a_file_of_questions(plain, study, tmp_path):
    asking = ["ask", plain / "run", "--file", study[3], "--to"]
    done = launch([*asking, tmp_path / "two.jsonl"], tmp_path, TORCHRUN)
    assert done.returncode == 0 and cli(*asking, tmp_path / "one.jsonl") is None, done.stderr
    assert {rank for rank, *_ in chunks(tmp_path)} == {"0", "1"}
    for one, two in zip(read_lines(tmp_path / "one.jsonl"), read_lines(tmp_path / "two.jsonl"), strict=True):
        assert one == two | {"probability": pytest.approx(two["probability"], abs=1e-4)}


@pytest.mark.slow
def test_a_mistake_under_torchrun_stops_every_rank(tmp_path):
    done = rigged(["--model", TINY, "--limit", 20], tmp_path, TORCHRUN)
    assert done.returncode != 0 and done.stderr.count("Error: Only") == 1


def test_unfinished_records_are_not_mixed_with_others(study, attributed, tmp_path, monkeypatch):
    elicit, asked = elicit_jobs.elicit, []

    def interrupted(model, interview, questions, *rest):
        asked.append(len(questions))
        if len(asked) == 2:
            raise KeyboardInterrupt
        return elicit(model, interview, questions, *rest)

    monkeypatch.setattr(elicit_jobs, "elicit", interrupted)
    assert cli("elicit", *study, "--out", tmp_path) == 1
    assert "different settings" in cli("elicit", *study, "--inject", "wrong", "--out", tmp_path)
    assert cli("elicit", *study, "--out", tmp_path) is None
    assert asked == [8, 62, 62]
    assert read_lines(tmp_path / "records.jsonl") == read_lines(attributed / "records.jsonl")


@pytest.mark.parametrize("writes", range(6))
def test_a_full_disk_is_named_and_leaves_only_whole_files(writes, own_pairs, tmp_path, monkeypatch):
    command = ["attribute", "--from", own_pairs, "--out", tmp_path / "full"]
    room = iter(range(writes))

    def sync(descriptor):
        if next(room, None) is None:
            os.ftruncate(descriptor, 5)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", sync)
        assert "No space left" in cli(*command)
    assert all(path.stat().st_size != 5 for path in (tmp_path / "full").rglob("*"))
    assert cli(*command) is None
    assert results(tmp_path / "full") == results(own_pairs)


def test_running_out_of_memory_shrinks_the_batch(own_pairs, tmp_path, monkeypatch):
    trace, limit = attribution.Trace, 1

    def small_only(grid, *points):
        if grid.batch > limit:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return trace(grid, *points)

    small_only.keeps = trace.keeps
    monkeypatch.setattr(attribution, "Trace", small_only)
    monkeypatch.setattr("cmc.models.memory._LEAST", 1)
    monkeypatch.setattr("gc.collect", lambda: 0)  # which is slow with many libraries loaded
    assert cli("attribute", "--from", own_pairs, "--out", tmp_path / "tight") is None
    assert (
        error(*(load_file(run / "attribution.safetensors")["edges"] for run in (tmp_path / "tight", own_pairs))) < 1e-4
    )
    limit = 0
    assert "out of memory" in cli("attribute", "--from", own_pairs, "--out", tmp_path / "none")


@pytest.mark.slow
def test_a_redone_stage_leaves_nothing_stale(flags, plain, tmp_path):
    run = shutil.copytree(plain / "run", tmp_path / "run")
    (run / "report" / "tables" / "notes.txt").write_text("mine")

    def left():
        return {path.name for path in contents(run) if not {"results", "streams"} & set(path.parts)}

    assert cli("validate", run, "--k", "20,65") is None
    assert "report.html" in left()
    (run / "report.html").unlink()  # or it would be written again
    assert cli("validate", run, "--k", 5) is None
    assert {name for name in left() if name.endswith(("html", "csv", "pdf", "png"))} == {"explore.html"}

    assert cli("recalibrate", run, "--components", "effect", "--sweep-size", 5) is None
    assert cli("validate", run, "--k", 6) is None
    assert "calibration.json" in left()
    assert cli("validate", run, "--k", 6, "--max-pairs", 2) is None  # other effects
    assert not {"calibration.json", "intervention.safetensors"} & left()

    assert cli("recalibrate", run, "--sweep-size", 5) is None
    (run / "attribution.json").unlink()
    assert cli("attribute", "--from", run, "--method", "eap", "--out", run) is None
    first = {"run.json", "records.jsonl", "notes.txt"}
    assert left() == first | {"pairs.jsonl", "attribution.json", "attribution.safetensors"}
    (run / "records.jsonl").unlink()
    assert cli("elicit", "--from", run, "--out", run) is None
    assert left() == first


def test_run_skips_what_does_not_apply(tmp_path, capsys):
    assert cli("run", "--model", TINY, "--pairs", PAIRS, "--metric", "kl", "--k", 9, "--out", tmp_path) is None
    assert "Not recalibrated" in capsys.readouterr().out and (tmp_path / "report.html").exists()
