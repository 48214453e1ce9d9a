"""Answer only where the probability is high enough, with a guarantee (Learn then Test, arXiv 2110.01052).

The thresholds are fixed in advance. On held-out questions, each gets an exact binomial (Clopper-Pearson) upper bound on
the error of the answers that pass it. Bonferroni's correction makes all the bounds hold together, so the guarantee
holds for whichever threshold is then chosen.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import betaincinv

from cmc.engine.intervals import Estimate
from cmc.errors import InputError
from cmc.study.bayesian_bootstrap import BayesianBootstrap

CONFIDENCE = 0.95
THRESHOLDS = (0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
_POINTS = 50  # of a risk-coverage curve


@dataclass(frozen=True)
class Promise:
    """What one threshold did on held-out questions."""

    threshold: float
    answered: int
    wrong: int
    coverage: float  # the share that it answered
    max_error: float  # the upper bound on the error of new answers


@dataclass(frozen=True)
class RiskCoverage:
    """The error among the most probable answers, against their share of all."""

    coverage: list[float]
    risk: list[Estimate]
    area: Estimate  # under the whole curve. Answering in a random order gives the overall error.


def promises(probability: np.ndarray, correct: np.ndarray, allowed: np.ndarray) -> list[Promise]:
    """From independent questions that nothing was fitted on. Only the `allowed` ones are ever answered."""
    level, made = 1 - (1 - CONFIDENCE) / len(THRESHOLDS), []
    for threshold in THRESHOLDS:
        answered = allowed & (probability >= threshold)
        count, wrong = int(answered.sum()), int((answered & ~correct).sum())
        bound = float(betaincinv(wrong + 1, count - wrong, level)) if wrong < count else 1.0
        made.append(Promise(threshold, count, wrong, count / len(correct), bound))
    return made


def tightest(made: Sequence[Promise]) -> Promise:
    """With its bound rounded up, so that it can be asked for as it is printed."""
    best = min(made, key=lambda each: each.max_error)
    return replace(best, max_error=math.ceil(1000 * best.max_error) / 1000)


def promise_for(made: Sequence[Promise], max_error: float) -> Promise:
    """The one that answers most."""
    if not 0 < max_error < 1:
        raise InputError(f"The maximum error is a share between 0 and 1, as in 0.1, not {max_error!r}.")
    if kept := [each for each in made if each.max_error <= max_error]:
        return kept[0]
    lowest = (best := tightest(made)).max_error
    remedy = f"The lowest that can be promised is {lowest:g}, which answers {best.coverage:.1%} of the questions"
    raise InputError(
        f"No threshold can promise an error of at most {max_error:g} with {CONFIDENCE:.0%} confidence. "
        f"{remedy if lowest < 1 else 'Too few held-out answers were right to promise anything'}. A run with more "
        "questions can promise more."
    )


def risk_coverage(probability: np.ndarray, correct: np.ndarray, keys: Sequence[Hashable]) -> RiskCoverage:
    """Answers of equal probability count as if taken in a random order."""
    bootstrap = BayesianBootstrap(keys)
    order = np.argsort(-probability, kind="stable")
    tie_starts = np.unique(-probability[order], return_index=True)[1]
    coverages = np.arange(1, 20 * _POINTS + 1) / (20 * _POINTS)

    def compute_risks(weights: np.ndarray, pseudo_weight: float = 0, pseudo_error: float = 0) -> np.ndarray:
        """Return the risk at each of `coverages`. The pseudo-observation ties with the most probable answer."""
        answered = np.add.reduceat(weights[order], tie_starts).cumsum() + pseudo_weight
        errors = np.add.reduceat((weights * ~correct)[order], tie_starts).cumsum() + pseudo_weight * pseudo_error
        return np.asarray(np.interp(coverages, np.append(0, answered), np.append(0, errors)) / coverages)

    risks = compute_risks(np.full(len(correct), 1 / len(correct)))
    resamples = list(zip(bootstrap.weights.T, bootstrap.pseudo_weights, strict=True))
    resampled_risks = np.array([[compute_risks(*resample, error) for resample in resamples] for error in (0, 1)])
    shown = range(19, len(coverages), 20)
    curve = [bootstrap.build_estimate(float(risks[index]), resampled_risks[..., index]) for index in shown]
    area = bootstrap.build_estimate(float(risks.mean()), resampled_risks.mean(2))
    return RiskCoverage(coverages[shown].tolist(), curve, area)
