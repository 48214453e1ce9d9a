"""The calibration intervals: their coverage when right answers are rare, their width, and exact special cases."""

import csv
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

import cmc
from benchmarks.interval_coverage import build_population, measure_coverage
from cmc.commands.summary_calibration import calibration as format_calibration
from cmc.report.calibration import calibration as build_calibration_blocks
from cmc.report.findings_calibration import steering
from cmc.study.abstention import risk_coverage
from cmc.study.bayesian_bootstrap import BayesianBootstrap
from cmc.study.calibration_metrics import calibration_metrics, estimate_skill_difference


@pytest.mark.parametrize(
    ("distribution", "max_copies"), [("always-99", 1), ("calibrated", 1), ("separating", 3), ("few-confident", 1)]
)
def test_coverage_at_two_percent_accuracy(distribution, max_copies):
    coverages = measure_coverage(build_population(distribution, 0.02), 50, max_copies, trial_count=100)
    assert set(coverages) == {"ece", "brier", "brier_skill", "auroc", "accuracy", "skill_difference"}
    for name, coverage in coverages.items():
        assert coverage.covered >= 0.93, name


@pytest.mark.parametrize(("right_count", "question_count"), [(0, 50), (1, 50), (4, 200), (60, 200), (50, 50)])
def test_a_proportion_has_the_clopper_pearson_interval(right_count, question_count):
    expected = stats.binomtest(right_count, question_count).proportion_ci()
    keys = np.arange(question_count).repeat(3)
    value, interval = BayesianBootstrap(keys).estimate_mean(keys < right_count)
    assert value == right_count / question_count
    assert interval == pytest.approx(expected, abs=0.1 * (expected.high - expected.low))


def test_no_interval_has_zero_width_without_a_right_answer():
    confidence = np.full(50, 99.0)
    correct = np.zeros(50, dtype=bool)
    max_accuracy = stats.binomtest(0, 50).proportion_ci().high
    metrics = calibration_metrics(confidence, correct, 0.02)
    assert metrics.intervals["ece"][0] < 0.99 - 0.7 * max_accuracy
    assert metrics.intervals["brier"][0] == pytest.approx(0.99**2 * (1 - max_accuracy), abs=0.01)
    assert metrics.intervals["auroc"] is None
    curve = risk_coverage(confidence, correct, range(50))
    assert curve.risk[-1].interval == pytest.approx((1 - max_accuracy, 1), abs=0.01)


def test_one_top_ranked_right_answer_does_not_establish_the_auroc():
    metrics = calibration_metrics(np.arange(50.0), np.arange(50) == 49, 0.02)
    assert metrics.auroc == 1
    assert metrics.intervals["auroc"] == pytest.approx((0.025, 1), abs=0.01)


def test_the_constant_baseline_has_exactly_no_skill():
    metrics = calibration_metrics(np.full(50, 4.0), np.arange(50) < 2, 0.04)
    assert metrics.intervals["brier_skill"] == pytest.approx((0, 0))
    assert metrics.intervals["auroc"] == pytest.approx((0.5, 0.5))


def test_widths_at_ordinary_accuracy_are_close_to_scipys_bootstrap():
    population = build_population("calibrated", 0.3)
    rows = np.random.default_rng(0).integers(len(population.correct), size=500)
    probabilities = population.probabilities[rows]
    control = population.control_probabilities[rows]
    correct = population.correct[rows]

    def compute_statistics(indices):
        labels = correct[indices]
        brier = np.mean((probabilities[indices] - labels) ** 2)
        control_brier = np.mean((control[indices] - labels) ** 2)
        constant_brier = np.mean((0.3 - labels) ** 2)
        auroc = (stats.rankdata(probabilities[indices])[labels].mean() - (labels.sum() + 1) / 2) / (~labels).sum()
        return np.array([brier, 1 - brier / constant_brier, auroc, (control_brier - brier) / constant_brier])

    reference = stats.bootstrap(
        [np.arange(500)], compute_statistics, n_resamples=1000, method="percentile", random_state=0
    ).confidence_interval
    intervals = calibration_metrics(100 * probabilities, correct, 0.3).intervals
    difference = estimate_skill_difference(100 * probabilities, 100 * control, correct, 0.3, range(500))
    actual = np.array([intervals["brier"], intervals["brier_skill"], intervals["auroc"], difference.interval])
    width_ratios = (actual[:, 1] - actual[:, 0]) / (reference.high - reference.low)
    assert difference.value == pytest.approx(compute_statistics(np.arange(500))[3])
    assert width_ratios.min() > 0.9
    assert width_ratios.max() < 1.25


def test_four_distinct_questions_have_values_and_no_intervals():
    keys = np.arange(4).repeat(10)
    metrics = calibration_metrics(20.0 * keys, keys > 1, 0.5, keys.tolist())
    assert metrics.auroc == 1
    assert set(metrics.intervals.values()) == {None}
    assert risk_coverage(keys / 4, keys > 1, keys.tolist()).area.interval is None


def test_a_skill_difference_needs_a_row_that_both_methods_can_read():
    confidence = np.array([10, np.nan])
    assert estimate_skill_difference(confidence, confidence[::-1], np.array([True, False]), 0.5, range(2)) is None


def test_tables_and_verdicts_accept_withheld_intervals(recalibrated):
    run = cmc.load_run(recalibrated)
    methods = [replace(method, intervals=dict.fromkeys(method.intervals)) for method in run.calibration.methods]
    calibration = replace(run.calibration, methods=methods, distinct={"right": 100, "wrong": 100})
    run = replace(run, calibration=calibration)
    ece = calibration.method("baseline", "expected").ece

    table = next(block for block in build_calibration_blocks(run) if block.name == "calibration")
    rows = list(csv.DictReader(table.csv().splitlines()))
    finding = steering(run, calibration, "expected")

    assert {row["ECE low"] for row in rows} == {""}
    assert str(ece) in {row["ECE"] for row in rows}
    assert f"{ece:.3f}" in finding.detail
    assert "[" not in finding.detail
    assert f"{ece:.3f}  " in format_calibration(calibration)
