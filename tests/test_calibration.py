"""Steering against hooks; metrics and baselines against hand-worked cases and scikit-learn."""

import numpy as np
import pytest
import torch
from hooked import last_outputs, replacing
from sklearn.metrics import brier_score_loss, roc_auc_score
from support import GOLDEN, awkward_pairs, error, ours, theirs

from cmc.engine.pairs import Pair
from cmc.engine.steering import MEAN_ABLATION, Dose, References
from cmc.models.cache import Branch
from cmc.models.generate import generate
from cmc.models.tokenizer import Tokenizer
from cmc.results.calibration import SweepPoint
from cmc.study.baselines import BASELINES, rescale
from cmc.study.calibration_metrics import bin_of, calibration_metrics
from cmc.study.dose import DoseCurve, broken
from cmc.study.gains import balance
from cmc.study.recalibration import best_alpha
from cmc.study.signals import SCALARS, fit_predictors
from cmc.study.steering import Readings, Steerer

COMPONENTS = ["m0", "a1.h3", "a1.h0", "m1", "a2.h1", "m2"]
SETTINGS = [Dose(0), Dose(0.5), Dose(6), MEAN_ABLATION]


def test_steered_and_ablated_generation_matches_hooks(checkpoint):
    model, reference, pairs = ours(checkpoint), theirs(checkpoint), awkward_pairs()
    steerer = Steerer(model, Tokenizer(checkpoint))
    references = References.measure(steerer.cache, pairs, COMPONENTS)
    clean, corrupt = (
        {name: torch.cat([each[name] for each in outputs]).mean(0) for name in COMPONENTS}
        for outputs in ([last_outputs(reference, getattr(p, side)) for p in pairs] for side in ("clean", "corrupt"))
    )
    prompts = [pair.clean for pair in pairs[::4]] + [[9]]
    hidden, paths = references.apply(steerer.cache, prompts, [SETTINGS] * len(prompts))
    found = zip(model.logits(hidden), generate(steerer.cache, hidden, paths, 3, ()), strict=True)
    for prompt in prompts:
        for alpha, ablate in SETTINGS:

            def edit(name, alpha=alpha, ablate=ablate):
                return lambda out: corrupt[name] if ablate else out - alpha * (clean[name] - corrupt[name])

            logits, generation = next(found)
            with replacing(reference, {name: edit(name) for name in COMPONENTS}, len(prompt) - 1):
                expected = reference(torch.tensor([prompt + generation.tokens[:2]])).logits[0, -3:]
            assert error(logits, expected[0]) < 1e-4
            assert error(generation.log_probs, expected.log_softmax(-1).amax(-1)) < 1e-4


def test_an_edit_leaves_no_trace_in_the_cache(digit_model):
    model, prompt = ours(digit_model), [1, 2, 3, 4]
    steerer = Steerer(model, Tokenizer(digit_model))
    references = References.measure(steerer.cache, awkward_pairs(), COMPONENTS)
    steerer.read([prompt], references, [[Dose(50)]])
    hidden, _ = steerer.cache.extend([[Branch([*prompt, 5])]])
    assert error(hidden, model.contributions([*prompt, 5])[1][-1:]) < 1e-5


def test_steering_in_half_precision_follows_float32(native_half):
    def directions_and_shifts(dtype):
        steerer = Steerer(ours(GOLDEN / "tiny-qwen2", dtype), Tokenizer(GOLDEN / "tiny-qwen2"))
        tail = list(range(20, 220)) * 4  # which leaves clean and corrupt nearly equal at the end
        references = References.measure(steerer.cache, [Pair([1, n, *tail], [1, 2, *tail]) for n in (3, 4)], COMPONENTS)
        hidden, _ = references.apply(steerer.cache, [[1, 2, 3, 4]], [SETTINGS[:3]])
        return references.direction[[1, 2, 4]], hidden[1:] - hidden[0]

    for half, exact in zip(directions_and_shifts("bfloat16"), directions_and_shifts("float32"), strict=True):
        assert error(half, exact) < 0.03


def test_gains_make_zero_likelier_than_any_common_strength(digit_model):
    steerer, prompt = Steerer(ours(digit_model), Tokenizer(digit_model)), [1, 2, 3, 4]
    equal = References.measure(steerer.cache, awkward_pairs(), COMPONENTS)
    balanced = balance(steerer, [prompt], equal)

    def best_p_zero(references):
        hidden, _ = references.apply(steerer.cache, [prompt], [[Dose(2 ** (n / 2)) for n in range(-4, 21)]])
        return steerer.model.logits(hidden).softmax(-1)[:, steerer.tokenizer.encode("0")].max()

    assert best_p_zero(balanced) > 1.1 * best_p_zero(equal)
    assert ((balanced.direction * equal.direction).sum(1) >= 0).all()


def test_metrics_on_a_hand_worked_case():
    found = calibration_metrics(np.array([90, 90, 95, 20, np.nan]), np.array([True, False, True, False, True]), 0.5)
    assert found.ece == pytest.approx((abs(2.75 - 2) + 0.2) / 4)
    assert found.brier == pytest.approx((0.01 + 0.81 + 0.0025 + 0.04) / 4)
    assert found.brier_skill == pytest.approx(1 - found.brier / 0.25)
    assert found.auroc == pytest.approx(3.5 / 4)
    assert found.unreadable == pytest.approx(0.2)
    assert [each.count for each in found.bins] == [0, 0, 1, 0, 0, 0, 0, 0, 0, 3]


def test_undefined_metrics_are_none():
    assert calibration_metrics(np.array([10.0, 20]), np.array([False, False]), 0.5).auroc is None
    assert calibration_metrics(np.array([np.nan]), np.array([True]), 0.5).ece is None


def test_values_on_an_edge_go_in_the_bin_above():
    assert bin_of(np.array([0, 9, 30, 60, 70, 99, 100])).tolist() == [0, 0, 3, 6, 7, 9, 9]
    assert bin_of(100 * np.array([0.1 * 3, 0.1 + 0.7, 1 - 0.9])).tolist() == [3, 8, 1]


@pytest.mark.parametrize("seed", range(3))
def test_metrics_match_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    confidence = rng.integers(0, 21, 300) * 5.0
    correct = rng.random(300) < confidence / 150
    found = calibration_metrics(confidence, correct, 0.3)
    assert found.auroc == pytest.approx(roc_auc_score(correct, confidence))
    assert found.brier == pytest.approx(brier_score_loss(correct, confidence / 100))
    assert found.intervals["auroc"][0] < found.auroc < found.intervals["auroc"][1]


@pytest.mark.parametrize("name", BASELINES)
def test_each_baseline_undoes_overconfidence(name):
    rng = np.random.default_rng(0)
    logits = rng.normal(size=8000)
    confidence, correct = 100 / (1 + np.exp(-2.5 * logits)), rng.random(8000) < 1 / (1 + np.exp(-logits))
    new = np.append(confidence[4000:-1], np.nan)
    rescaled = rescale(name, confidence[:4000], correct[:4000], new)
    assert np.isnan(rescaled[-1])
    assert (
        calibration_metrics(rescaled, correct[4000:], 0.5).ece
        < 0.04
        < 0.1
        < calibration_metrics(new, correct[4000:], 0.5).ece
    )


def test_a_setting_that_breaks_the_output_is_never_best():
    stated = np.array([[90, 40, np.nan, 10]] * 4 + [[90, 40, 10, 10]])
    readings = Readings(stated, stated, np.array([[1, 0.95, 1, 0.2]] * 5))
    breaks = broken(readings)
    assert breaks.tolist() == [False, False, True, True]
    sweep = [SweepPoint(n, breaks[n], 0, 1, {"stated": ece}) for n, ece in enumerate([0.8, 0.3, 0.0, 0.0])]
    assert best_alpha(sweep, "stated") == 1


def test_a_dose_curve_inverts_and_keeps_the_order_of_low_targets():
    curve = DoseCurve(np.array([-2.0, 0, 4, 8]), np.array([80.0, 60, 20, 1]))
    assert curve.alpha_for(np.array([99, 60, 20, 0])).tolist() == pytest.approx([-2, 0, 4, 8], abs=0.01)
    assert (np.diff(curve.alpha_for(np.array([0.1, 0.5, 1]))) < 0).all()


def test_the_predictor_finds_signal_and_is_not_fooled_by_noise():
    rng = np.random.default_rng(0)
    x = 3 + 2 * rng.normal(size=(4000, len(SCALARS) + 40))
    truth = 1 / (1 + np.exp(3 - x[:, 0] / 2 - x[:, -1] / 2))
    predictor = fit_predictors(x[:2000], rng.random(2000) < truth[:2000], range(2000)).predictors["logistic"]
    assert np.abs(predictor(x[2000:]) - truth[2000:]).mean() < 0.08
    noise = fit_predictors(x[:2000], rng.random(2000) < 0.2, range(2000)).predictors["logistic"]
    assert np.abs(noise(x[2000:]) - 0.2).mean() < 0.05
