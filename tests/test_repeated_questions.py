"""Repeated questions with coin-flip labels give no skill: out of fold, on the test split, or in a guarantee."""

from dataclasses import replace

import numpy as np
import pytest

import cmc
from cmc.errors import InputError
from cmc.results.pairs import Selection
from cmc.study.abstention import promise_for
from cmc.study.elicit import Interview
from cmc.study.folds import own_fold
from cmc.study.questions import Question
from cmc.study.recalibration import Recalibration
from cmc.study.signals import SCALARS, fit_predictors

ENDINGS = {"five copies": ["?"] * 5, "four endings": ["?", " ?", ".", ""]}


@pytest.mark.parametrize("endings", ENDINGS.values(), ids=ENDINGS)
def test_out_of_fold_probabilities_have_no_skill(endings):
    rng = np.random.default_rng(0)
    keys = [Question(f"Question {index}{ending}", ()).key for index in range(200) for ending in endings]
    correct = (rng.random(200) < 0.5).repeat(len(endings))
    signals = rng.normal(size=(200, len(SCALARS) + 128)).repeat(len(endings), axis=0)
    signals += rng.normal(scale=0.05, size=signals.shape)

    fitted = fit_predictors(signals, correct, keys)

    assert fitted.best == "constant"
    for probabilities in fitted.out_of_fold.values():
        assert 1 - np.mean((probabilities - correct) ** 2) / correct.var() < 0.02
    new_probabilities = fitted.predictors["logistic"](rng.normal(size=(2000, signals.shape[1])))
    assert np.mean(new_probabilities > 0.8) < 0.01


def test_copies_do_not_count_toward_the_minimum_class_size():
    keys = np.arange(40).repeat(5)
    signals = np.random.default_rng(0).normal(size=(40, len(SCALARS) + 4))[keys]
    fitted = fit_predictors(signals, keys == 0, keys.tolist())
    assert (fitted.best, fitted.signal_auroc) == ("constant", {})


def test_a_real_signal_is_found_among_copies():
    rng = np.random.default_rng(0)
    keys = rng.permutation(np.arange(200).repeat(3))
    signals = rng.normal(size=(200, len(SCALARS) + 4))
    correct = 3 * signals[:, -1] + rng.logistic(size=200) > 0
    fitted = fit_predictors(signals[keys], correct[keys], keys.tolist())
    assert fitted.best == "answer_logistic"
    assert fitted.signal_auroc["probe"] > 0.85


def test_recalibration_finds_no_skill_and_guarantees_no_error_below_the_base_rate(attributed, monkeypatch):
    """Each question has five rows, with four endings, and each row has its options in another order."""
    # The steered test readings are the slowest step, and no assertion depends on them.
    monkeypatch.setattr(
        "cmc.study.steering_jobs.interventions", lambda model, items, intervention: np.zeros((2, len(items), 3))
    )
    study = cmc.open_study(attributed)
    template = study.results().records[0]
    rng = np.random.default_rng(0)
    records = []
    streams = {}
    for index in range(60):
        correct = bool(rng.random() < 0.5)
        stream = rng.normal(size=128)
        for ending in ("?", "?", " ?", ".", ""):
            text = f"Q{index}{ending}"
            choices = rng.permutation(list("abc")).tolist()
            split = Question(text, ()).split
            records.append(replace(template, question=text, choices=choices, correct=correct, split=split))
            streams[text] = stream + rng.normal(scale=0.05, size=128)
    recalibration = Recalibration(
        work=lambda title, job, items, cost: [job(study.model, items)],
        settings=study.settings,
        interview=Interview.of(study.model.tokenizer, study.settings),
        kept_streams=lambda rows: np.stack([streams[row.question] for row in rows]),
    )
    pairs = [example.pair for example in Selection.load(study.folder).discovery]

    _, calibration = recalibration.fit_and_judge(own_fold(records, study.settings), pairs, ["m1"], [], sweep_size=2)

    assert calibration.signal_auroc["probe"] < 0.7
    assert calibration.selective.method == "constant"
    assert calibration.method("logistic", "expected").brier_skill < 0.05
    assert sum(calibration.distinct.values()) == calibration.questions["test"] / 5
    assert calibration.selective.unfamiliar.value < 0.2
    assert calibration.selective.thresholds[0].answered <= calibration.questions["test"] / 5
    with pytest.raises(InputError):
        promise_for(calibration.selective.thresholds, 1 - calibration.accuracy["test"])
