"""Python does what the commands do, and the commands only parse and print."""

import ast
import shutil

import pytest
import torch
from support import GOLDEN, PAIRS, ROOT, TINY, cli, contents, read

import cmc
from cmc.engine.methods import METHODS
from cmc.study.settings import CHOICES


def test_only_the_commands_import_the_commands_or_click():
    importers = set()
    for path in (path for folder in ("cmc", "models", "kernels") for path in (ROOT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                stem = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                if any(f"{stem}{alias.name}.".startswith(("click.", "cmc.commands.")) for alias in node.names):
                    importers.add(path.parent)
    assert importers == {ROOT / "cmc" / "commands"}


@pytest.mark.slow
def test_a_study_writes_the_files_of_the_commands_and_prints_nothing(study, recalibrated, tmp_path, capsys):
    flags = {flag.removeprefix("--"): value for flag, value in zip(study[::2], study[1::2], strict=True)}
    ours = cmc.new_study(**flags, max_pairs=6, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
    records, found, calibration = ours.elicit(), ours.attribute(), ours.recalibrate(sweep_size=6)
    validation = ours.validate([10, 40], control=False)
    comparison, circuit = ours.compare(recalibrated, k=20), ours.export(tmp_path / "circuit.json", 7)
    assert ours.report(recalibrated).exists() and capsys.readouterr().out == ""
    for name in ("run.json", "records.jsonl", "pairs.jsonl", "attribution.safetensors", "calibration.json"):
        assert (tmp_path / "run" / name).read_bytes() == (recalibrated / name).read_bytes(), name

    run = cmc.load_run(tmp_path / "run")
    assert (run.records, run.validation, run.calibration) == (records, validation, calibration)
    assert run.comparison == comparison and comparison.to_frame().edges.tolist() == [1]
    assert run.attribution.summary == found.summary and torch.equal(circuit, found.circuit(7))
    assert (run.random_control, run.transfer) == (None, None)

    ours.validate([10], control=False)
    printed = capsys.readouterr()
    assert printed.out == "" and f"Removed {tmp_path / 'run' / 'report.html'}" in printed.err


def test_a_loaded_model_serves_a_whole_run(tmp_path, monkeypatch):
    model, events = cmc.load(TINY, dtype="float32"), []
    other = cmc.load(GOLDEN / "tiny-llama3", dtype="float32")
    monkeypatch.setattr("cmc.language_model.load_decoder", None)
    study = cmc.new_study(model=model, pairs=PAIRS, metric="kl", out=tmp_path, listener=lambda _, e: events.append(e))
    run = study.run([262])
    assert run.validation.curve[0].faithfulness == pytest.approx(1, abs=1e-3) and run.calibration is None
    kinds = ["Selection", "AttributionResult", "Validation", "Explanation", "str"]
    assert [type(event).__name__ for event in events] == kinds
    assert cmc.open_study(tmp_path, model=model).validate([5]).curve[0].k == 5
    with pytest.raises(ValueError, match="This run needs"):
        cmc.open_study(tmp_path, model=other)
    with pytest.raises(ValueError, match="loaded in float32"):
        cmc.new_study(model=model, pairs=PAIRS, dtype="bfloat16")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_pair": 3}, "Unknown setting 'max_pair'"),
        ({"revision": "main"}, "Unknown setting"),
        ({"protocol": "papr"}, "Unknown protocol"),
        ({"inject": "lie"}, "Unknown inject"),
        ({"bucket": 4}, "Unknown bucket"),
        ({"limit": 0}, "at least 1"),
        ({"tau": float("nan")}, "at least 0"),
        ({"seed": "one"}, "setting seed"),
        ({"columns": "question=q"}, "setting columns"),
        ({"high": [70, 101]}, "between 0 and 100"),
        ({"method": "gim", "steps": 3}, "does not apply"),
        ({"device": "abacus", "dtype": "float32"}, "not available"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        cmc.new_study(model=TINY, **settings)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda study: study.validate(positions="first"), "Unknown positions"),
        (lambda study: study.validate(max_pairs=0), "at least 1"),
        (lambda study: study.validate([-1]), "not a number of"),
        (lambda study: study.recalibrate("efect"), "Unknown components"),
        (lambda study: study.compare(), "two or more"),
        (lambda study: study.export("circuit.json", 0), "at least 1"),
    ],
)
def test_bad_options_are_named_and_change_nothing(run, call, message):
    before = contents(run)
    with pytest.raises(ValueError, match=message):
        call(cmc.open_study(run))
    assert contents(run) == before


def test_a_study_never_works_on_a_run_that_replaced_its_own(own_pairs, tmp_path):
    study = cmc.open_study(own_pairs)
    assert cli("attribute", "--from", own_pairs, "--steps", 2, "--out", tmp_path / "other") is None
    shutil.copytree(tmp_path / "other", own_pairs, dirs_exist_ok=True)
    with pytest.raises(ValueError, match="different settings"):
        study.validate([5])


def test_every_entry_of_the_table_of_methods_is_offered_and_labelled(tmp_path):
    assert CHOICES["method"] == [*METHODS, "mask"]
    for name, method in METHODS.items():
        study = cmc.new_study(model=TINY, pairs=PAIRS, metric="tsld", method=name, out=tmp_path / name)
        assert method.label in repr(study.attribute())
        assert (read(tmp_path / name / "attribution.json")["convergence"] is not None) == (name in ("eap-ig", "secant"))
