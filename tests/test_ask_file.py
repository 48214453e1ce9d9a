"""Probabilities in bulk, abstention, and questions that are unlike the fitted ones."""

import datetime
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from scipy.stats import binomtest
from support import ROOT, cli, read, read_lines

import cmc
from cmc.errors import InputError
from cmc.pipeline import asking, journal
from cmc.study.abstention import THRESHOLDS, promise_for, promises, risk_coverage
from cmc.study.familiarity import Familiarity
from cmc.study.intervention import Intervention
from cmc.study.signals import SCALARS, fit_predictors


def test_the_guarantee_holds_in_simulation_where_the_bare_error_rate_fails():
    """Probabilities are uniform and calibrated, so answering from t up has an error of exactly (1 - t) / 2."""
    rng, broken, naive, made = np.random.default_rng(0), 0, 0, 0
    for _ in range(400):
        p = rng.random(300)
        own = promises(p, rng.random(300) < p, np.ones(300, dtype=bool))
        broken += any(each.max_error < (1 - each.threshold) / 2 for each in own)
        made += any(each.max_error <= 0.24 for each in own)
        naive += next(each for each in own if each.wrong <= 0.24 * each.answered).threshold < 0.52
    assert broken / 400 < 0.05 and made / 400 > 0.3 and naive / 400 > 0.2
    exact = binomtest(own[3].wrong, own[3].answered, alternative="less").proportion_ci(1 - 0.05 / len(THRESHOLDS))
    assert own[3].max_error == pytest.approx(exact.high)

    with pytest.raises(InputError, match="lowest that can be promised") as refusal:
        promise_for(own, 0.01)
    lowest = float(str(refusal.value).split("promised is ")[1].split(",")[0])
    assert lowest - 0.001 < promise_for(own, lowest).max_error <= lowest
    assert promise_for(own, 0.9).threshold == 0


def test_the_area_under_risk_against_coverage():
    correct, keys = np.arange(200) < 100, range(200)
    assert risk_coverage(-np.arange(200.0), correct, keys).area.value == pytest.approx(
        0.5 + 0.5 * np.log(0.5), abs=1e-3
    )
    assert [risk.value for risk in risk_coverage(np.zeros(200), correct, keys).risk] == pytest.approx([0.5] * 50)


def test_the_probability_uses_tsld_or_the_answer_only_where_that_is_clearly_better():
    x = np.random.default_rng(0).normal(size=(600, len(SCALARS) + 4))
    noise = np.random.default_rng(1).logistic(size=600)
    for signal, best in (0 * noise, "constant"), (3 * x[:, 0], "answer_logistic"), (3 * x[:, 4], "logistic"):
        fitted = fit_predictors(x, signal + noise > 0, range(600))
        assert fitted.best == best and fitted.predictors["answer_logistic"].weights[SCALARS.index("tsld")] == 0


def test_few_familiar_questions_are_flagged_and_those_off_their_subspace_are():
    rng = np.random.default_rng(0)
    own, other = rng.normal(size=(2, 8, 64))
    x = rng.normal(size=(2500, 8)) @ own + 0.3 * rng.normal(size=(2500, 64))
    familiarity = Familiarity.fit(x[:500])
    assert 0 < familiarity.unfamiliar(x[500:]).mean() < 0.03
    assert familiarity.unfamiliar(rng.normal(size=(100, 8)) @ other).all()


def test_the_replies_are_what_recalibrate_judged(recalibrated, study, tmp_path):
    run, out = cmc.load_run(recalibrated), tmp_path / "out.jsonl"
    assert cli("ask", recalibrated, "--file", study[3], "--to", out, "--steer") is None
    rows = read_lines(out)
    assert [(r["question"], r["answer"], r["input_answer"], r["raw"]["stated"]) for r in rows] == [
        (r.question, r.answer, r.gold, r.confidence) for r in run.records
    ]
    test = [(row, record) for row, record in zip(rows, run.records, strict=True) if record.split == "test"]
    brier = np.mean([(row["probability"] - record.correct) ** 2 for row, record in test])
    assert brier == pytest.approx(run.calibration.method("probability", "stated").brier, abs=1e-4)
    familiar = [record for row, record in test if not row["unfamiliar"]]
    promise = Intervention.load(recalibrated).probability.promises[0]
    assert (promise.answered, promise.wrong) == (len(familiar), sum(not record.correct for record in familiar))

    assert "No threshold can promise" in cli("ask", recalibrated, "--file", study[3], "--to", out, "--max-error", 0.01)
    assert cli("ask", recalibrated, "--file", study[3], "--to", out, "--max-error", 0.9999999) is None
    again, least = read_lines(out), Intervention.load(recalibrated).probability.promise(0.9999999).threshold
    assert [r["abstain"] for r in again] == [r["unfamiliar"] or r["probability"] < least for r in again]
    assert [r["probability"] for r in again] == pytest.approx([r["probability"] for r in rows], abs=1e-4)
    assert "raw" not in again[0]


def test_other_columns_are_kept_in_every_format(recalibrated, tmp_path):
    (tmp_path / "a.csv").write_text("ID;Question;probability;probability\n007; Why? ;x;y\n", "utf-8-sig")
    (tmp_path / "b.json").write_text('[{"question": "Why?", "choices": ["a", "b"], "id": 7, "m": {"k": [NaN, {}]}}]')
    table = pyarrow.table({"question": ["Why?"], "when": [datetime.date(2020, 1, 2)], "answer": [None]})
    pyarrow.parquet.write_table(table, tmp_path / "c.parquet")
    expected = {
        "a.csv": {"ID": "007", "Question": "Why? ", "input_probability": "x", "input_input_probability": "y"},
        "b.json": {"choices": ["a", "b"], "id": 7, "m": {"k": [None, {}]}},
        "c.parquet": {"when": "2020-01-02", "input_answer": None},
    }
    recalibrator = cmc.load_recalibrator(recalibrated)
    for name, kept in expected.items():
        assert cmc.ask_file(recalibrated, tmp_path / name, tmp_path / f"{name}.jsonl").questions == 1
        (row,), reply = read_lines(tmp_path / f"{name}.jsonl"), recalibrator.ask("Why?", kept.get("choices", ()))
        assert row.pop("probability") == pytest.approx(reply.probability, abs=1e-4)
        reply_keys = ["question", "answer", "unfamiliar", "beats_base_rate", "truncated"]
        if "choices" in kept:
            reply_keys += ["shown_choices", "chosen_text"]
        assert row == {key: getattr(reply, key) for key in reply_keys} | kept


def test_it_resumes_and_replaces_only_its_own_file(recalibrated, tmp_path, monkeypatch):
    file, out, asked, original = tmp_path / "q.jsonl", tmp_path / "out.jsonl", [], journal.ranks.run_job
    file.write_text("".join(json.dumps({"question": f"{n}?"}) + "\n" for n in range(10)))

    def dying(model, job, questions):
        if len(asked) == 6:
            asked.append(None)
            raise KeyboardInterrupt
        asked.extend(question.text for question in questions)
        return original(model, job, questions)

    monkeypatch.setattr(asking, "_BLOCK", 4)
    monkeypatch.setattr(journal.ranks, "run_job", dying)
    assert cli("ask", recalibrated, "--file", file, "--to", out) and not out.exists()
    for _ in range(2):
        assert cli("ask", recalibrated, "--file", file, "--to", out) is None
    assert cli("ask", recalibrated, "--file", file, "--to", out, "--max-error", 0.9999999) is None
    assert all("abstain" in row for row in read_lines(out))
    assert list(filter(None, asked)) == [row["question"] for row in read_lines(out)] == [f"{n}?" for n in range(10)]

    assert "not a file of replies" in cli("ask", recalibrated, "--file", file, "--to", file)
    file.write_text('{"question": "another?"}')
    assert "other questions" in cli("ask", recalibrated, "--file", file, "--to", out)
    out.write_text("mine")
    assert (
        "not a file of replies" in cli("ask", recalibrated, "--file", file, "--to", out) and out.read_text() == "mine"
    )
    file.write_text('{"question": "fine?"}\n{"question": " "}')
    assert "line 2: no question" in cli("ask", recalibrated, "--file", file, "--to", tmp_path / "new.jsonl")
    assert not list(tmp_path.glob("*new*"))


def test_unread_options_are_refused_and_a_column_never_passes_for_a_replys_key(recalibrated, tmp_path):
    (tmp_path / "a.csv").write_text("question,opt_w,opt_x,opt_y,answer\nA?,p,q,r,B\nB?,p,q,r,C\n")
    assert "--column choices=" in cli("ask", recalibrated, "--file", tmp_path / "a.csv", "--to", tmp_path / "a.jsonl")
    (tmp_path / "b.csv").write_text("question,abstain\nA?,no\n")
    cmc.ask_file(recalibrated, tmp_path / "b.csv", tmp_path / "b.jsonl")
    assert {"abstain", "input_abstain"} & set(read_lines(tmp_path / "b.jsonl")[0]) == {"input_abstain"}


def test_a_files_own_answers_promise_nothing_of_the_models(study, tmp_path):
    rows = [row | {"said": row["answer"][0] if n % 4 else "4"} for n, row in enumerate(read_lines(study[3])[:30])]
    (tmp_path / "given.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags, run = ["--dataset", tmp_path / "given.jsonl", "--column", "model_answer=said"], tmp_path / "run"
    assert cli("attribute", *study, *flags, "--max-pairs", 2, "--out", run) is None
    assert cli("recalibrate", run, "--sweep-size", 5) is None
    assert "model_answer" in cli("ask", run, "Who?", "--max-error", 0.9) and "model_answer" in cli("tune", run)
    assert cmc.load_recalibrator(run).ask(rows[0]["question"]).unfamiliar


def test_an_earlier_releases_intervention_gives_a_probability_and_no_promise():
    run = ROOT / "tests/stored/0.3.0/study"
    old = Intervention.load(run)
    assert old.probability.predictor is old.predictor and "selective" not in read(run / "calibration.json")
    with pytest.raises(InputError, match="`recalibrate` again"):
        old.probability.promise(0.5)
