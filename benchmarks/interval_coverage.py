"""Measure by simulation how often the calibration intervals cover the true value, and how wide they are.

    python -m benchmarks.interval_coverage --accuracy 0.02 --sizes 50 200 500 2000

Each sample is drawn from a finite population, whose true values come from scikit-learn or from their definitions.
"""

import argparse
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit
from sklearn.metrics import brier_score_loss, roc_auc_score

from cmc.engine.intervals import Interval
from cmc.study.abstention import risk_coverage
from cmc.study.bayesian_bootstrap import BayesianBootstrap
from cmc.study.calibration_metrics import calibration_metrics, estimate_skill_difference

POPULATION_SIZE = 200_000

Distribution = Callable[[np.random.Generator, np.ndarray], np.ndarray]  # from labels to confidences in [0, 1]


def draw_calibrated(rng: np.random.Generator, correct: np.ndarray, separation: float = 1.5) -> np.ndarray:
    """Return the exact posterior of a normal score whose class means are `separation` standard deviations apart."""
    scores = rng.normal(size=len(correct)) + separation * (correct - 0.5)
    return np.asarray(expit(separation * scores + logit(correct.mean())))


DISTRIBUTIONS: dict[str, Distribution] = {
    "always-99": lambda rng, correct: np.full(len(correct), 0.99),
    "overconfident": lambda rng, correct: np.round(20 * expit(rng.normal(1.5 + correct))) / 20,
    "calibrated": draw_calibrated,
    "separating": lambda rng, correct: draw_calibrated(rng, correct, separation=3.5),
    "few-confident": lambda rng, correct: np.where(correct & (rng.random(len(correct)) < 0.25), 0.99, 0.0),
}


@dataclass(frozen=True)
class Population:
    probabilities: np.ndarray
    control_probabilities: np.ndarray  # a noisy copy, for the paired difference
    correct: np.ndarray


class Coverage(NamedTuple):
    shown: float  # the fraction of samples that have an interval
    covered: float  # the fraction of those intervals that contain the true value
    median_width: float


def build_population(distribution: str, accuracy: float) -> Population:
    rng = np.random.default_rng(1)
    correct = np.arange(POPULATION_SIZE) < accuracy * POPULATION_SIZE
    probabilities = DISTRIBUTIONS[distribution](rng, correct)
    control_probabilities = expit(logit(probabilities.clip(0.001, 0.999)) + rng.normal(0, 0.5, POPULATION_SIZE))
    return Population(probabilities, control_probabilities, correct)


def compute_true_values(population: Population) -> dict[str, float]:
    probabilities = population.probabilities
    correct = population.correct
    accuracy = correct.mean()
    brier = brier_score_loss(correct, probabilities)
    control_brier = brier_score_loss(correct, population.control_probabilities)
    bin_indices = np.minimum(np.round(10 * probabilities, 6).astype(int), 9)
    order = np.lexsort([np.random.default_rng(2).random(len(correct)), -probabilities])
    risks = np.cumsum(~correct[order]) / np.arange(1, len(correct) + 1)
    return {
        "ece": np.abs(np.bincount(bin_indices, probabilities - correct)).sum() / len(correct),
        "brier": brier,
        "brier_skill": 1 - brier / correct.var(),
        "auroc": roc_auc_score(correct, probabilities),
        "accuracy": accuracy,
        "skill_difference": (control_brier - brier) / correct.var(),
        "risk_at_10%": risks[len(risks) // 10 - 1],
        "risk_area": risks.mean(),
    }


def compute_intervals(population: Population, rows: np.ndarray, keys: list[int]) -> dict[str, Sequence[float] | None]:
    confidence = 100 * population.probabilities[rows]
    control = 100 * population.control_probabilities[rows]
    correct = population.correct[rows]
    base_rate = float(population.correct.mean())
    difference = estimate_skill_difference(confidence, control, correct, base_rate, keys)
    return {
        **calibration_metrics(confidence, correct, base_rate, keys).intervals,
        "accuracy": BayesianBootstrap(keys).estimate_mean(correct).interval,
        "skill_difference": difference.interval if difference else None,
    }


def compute_risk_intervals(
    population: Population, rows: np.ndarray, keys: list[int]
) -> dict[str, Sequence[float] | None]:
    curve = risk_coverage(population.probabilities[rows], population.correct[rows], keys)
    return {"risk_at_10%": curve.risk[curve.coverage.index(0.1)].interval, "risk_area": curve.area.interval}


def measure_coverage(
    population: Population, question_count: int, max_copies: int, trial_count: int, risk: bool = False
) -> dict[str, Coverage]:
    """Each sample has `question_count` questions, and each question has from 1 to `max_copies` identical rows."""
    rng = np.random.default_rng(3)
    compute = compute_risk_intervals if risk else compute_intervals
    intervals = defaultdict[str, list[Interval]](list)
    for _ in range(trial_count):
        keys = np.arange(question_count).repeat(rng.integers(1, max_copies + 1, question_count))
        rows = rng.integers(POPULATION_SIZE, size=question_count)[keys]
        for name, interval in compute(population, rows, keys.tolist()).items():
            if interval is not None:
                intervals[name].append((interval[0], interval[1]))
    true_values = compute_true_values(population)
    coverages = {}
    for name, bounds in intervals.items():
        lower_bounds, upper_bounds = np.transpose(bounds)
        covered = (lower_bounds - 1e-9 <= true_values[name]) & (true_values[name] <= upper_bounds + 1e-9)
        coverages[name] = Coverage(len(bounds) / trial_count, covered.mean(), np.median(upper_bounds - lower_bounds))
    return coverages


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--accuracy", type=float, nargs="+", default=[0.02], help="fractions of right answers")
    parser.add_argument("--sizes", type=int, nargs="+", default=[50, 200, 500, 2000], help="distinct questions")
    parser.add_argument("--distributions", nargs="+", choices=DISTRIBUTIONS, default=list(DISTRIBUTIONS))
    parser.add_argument("--max-copies", type=int, default=1, help="each question has from 1 to this many rows")
    parser.add_argument("--trials", type=int, default=400, help="samples per setting")
    parser.add_argument("--risk", action="store_true", help="measure the risk-coverage curve, which is slower")
    options = parser.parse_args()
    print("accuracy,questions,distribution,metric,shown,covered,median_width")
    for accuracy, size, distribution in itertools.product(options.accuracy, options.sizes, options.distributions):
        population = build_population(distribution, accuracy)
        coverages = measure_coverage(population, size, options.max_copies, options.trials, options.risk)
        for name, coverage in coverages.items():
            print(accuracy, size, distribution, name, *(f"{value:.4f}" for value in coverage), sep=",", flush=True)


if __name__ == "__main__":
    main()
