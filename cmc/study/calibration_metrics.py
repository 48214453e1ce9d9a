"""How well confidences match correctness. Confidences run from 0 to 100, with NaN for an unreadable one."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cmc.engine.intervals import Estimate, Interval, assign_group_indices
from cmc.study.bayesian_bootstrap import TAIL_PROBABILITY, BayesianBootstrap

BINS = 10
# With this many distinct right answers and as many wrong ones, a pseudo-observation takes only observed confidences.
_MIN_CLASS_SIZE = 30
_PSEUDO_LABELS = np.array([0, 1])


@dataclass(frozen=True)
class Bin:
    count: int
    confidence: float | None  # the mean, from 0 to 1
    accuracy: float | None


@dataclass(frozen=True)
class CalibrationMetrics:
    """Over the readable confidences. A value is None where it is undefined, as AUROC is with no right answer."""

    ece: float | None
    brier: float | None
    brier_skill: float | None
    auroc: float | None
    unreadable: float
    intervals: dict[str, Interval | None]
    bins: list[Bin]


def bin_of(confidence: np.ndarray) -> np.ndarray:
    """0-9, 10-19, ... 90-100. Rounding first keeps 0.3 * 100 and its like in the bin of the integer."""
    return np.asarray(np.minimum(np.round(confidence, 6) // (100 // BINS), BINS - 1), dtype=int)


def calibration_metrics(
    confidence: np.ndarray, correct: np.ndarray, base_rate: float | np.ndarray, keys: Sequence[Hashable] = ()
) -> CalibrationMetrics:
    """`base_rate` is the constant that the Brier skill is measured against. Repeated questions share their `keys`."""
    readable = ~np.isnan(confidence)
    if not readable.any():
        names = ("ece", "brier", "brier_skill", "auroc")
        return CalibrationMetrics(None, None, None, None, 1.0, dict.fromkeys(names), [])
    sample = _Sample(confidence, correct, base_rate, keys, readable)
    bin_members = np.eye(BINS, dtype=bool)[bin_of(confidence[readable])].T
    extreme_losses = [sample.pseudo_losses.min(), sample.pseudo_losses.max()]
    estimates = {
        "ece": _estimate_ece(sample, bin_members),
        "brier": sample.bootstrap.estimate_mean(sample.losses, extreme_losses),
        "brier_skill": _estimate_skill_gain(sample, sample.constant_losses, sample.pseudo_constant_losses),
        "auroc": _estimate_auroc(sample),
    }
    return CalibrationMetrics(
        unreadable=float(1 - readable.mean()),
        intervals={name: (bounds[0], bounds[1]) if bounds else None for name, (_, bounds) in estimates.items()},
        bins=[
            Bin(int(inside.sum()), float(sample.probabilities[inside].mean()), float(sample.labels[inside].mean()))
            if inside.any()
            else Bin(0, None, None)
            for inside in bin_members
        ],
        **{name: estimate.value for name, estimate in estimates.items()},
    )


def estimate_skill_difference(
    confidence: np.ndarray, control: np.ndarray, correct: np.ndarray, base_rate: float, keys: Sequence[Hashable]
) -> Estimate | None:
    """Return the Brier skill of `confidence` minus that of `control`, on the rows where both are readable, if any."""
    readable = ~np.isnan(confidence) & ~np.isnan(control)
    if not readable.any():
        return None
    sample = _Sample(confidence, correct, base_rate, keys, readable)
    control_sample = _Sample(control, correct, base_rate, keys, readable)
    # Reversing the first axis pairs the lowest confidence of one method with the highest of the other.
    return _estimate_skill_gain(sample, control_sample.losses, control_sample.pseudo_losses[::-1])


class _Sample:
    """The `readable` rows, with their squared errors and those of the bootstrap's candidate pseudo-observations.

    `pseudo_probabilities` is [2, rows]: the lowest and the highest confidence that a candidate like each row can have.
    A candidate has either label, so `pseudo_losses` is [2, rows, 2] and `pseudo_constant_losses` is [rows, 2].
    """

    def __init__(
        self,
        confidence: np.ndarray,
        correct: np.ndarray,
        base_rate: float | np.ndarray,
        keys: Sequence[Hashable],
        readable: np.ndarray,
    ) -> None:
        self.group_indices = assign_group_indices(keys or range(len(correct)))[readable]
        constants = np.broadcast_to(base_rate, readable.shape)[readable]
        self.probabilities = confidence[readable] / 100
        self.labels = correct[readable].astype(float)
        self.losses = (self.probabilities - self.labels) ** 2
        self.constant_losses = (constants - self.labels) ** 2

        # A small class can lack its most extreme confidences. The constant baseline has no others by definition.
        class_size = min(len(np.unique(self.group_indices[self.labels == label])) for label in (0, 1))
        if class_size >= _MIN_CLASS_SIZE or np.allclose(self.probabilities, constants):
            self.pseudo_probabilities = np.stack([self.probabilities, self.probabilities])
        else:
            self.pseudo_probabilities = np.stack([np.zeros(len(constants)), np.ones(len(constants))])
        self.pseudo_losses = (self.pseudo_probabilities[..., None] - _PSEUDO_LABELS) ** 2
        self.pseudo_constant_losses = (constants[:, None] - _PSEUDO_LABELS) ** 2

    @cached_property
    def bootstrap(self) -> BayesianBootstrap:
        return BayesianBootstrap(self.group_indices.tolist())


def _estimate_skill_gain(
    sample: _Sample, reference_losses: np.ndarray, pseudo_reference_losses: np.ndarray
) -> Estimate:
    """Estimate (the reference's Brier score - the sample's) / the constant's. Against the constant, it is the skill."""
    if not sample.constant_losses.any():
        return Estimate(None, None)
    gains = reference_losses - sample.losses
    pseudo_gains = pseudo_reference_losses - sample.pseudo_losses
    extreme_gains = np.concatenate([pseudo_gains.min((0, 1)), pseudo_gains.max((0, 1))])  # of each label
    extreme_scales = np.tile(sample.pseudo_constant_losses.mean(0), 2)
    resampled_gains = sample.bootstrap.resample_mean(gains, extreme_gains)
    resampled_scales = sample.bootstrap.resample_mean(sample.constant_losses, extreme_scales)
    value = float(gains.mean() / sample.constant_losses.mean())
    return sample.bootstrap.build_estimate(value, resampled_gains / resampled_scales)


def _estimate_ece(sample: _Sample, bin_members: np.ndarray) -> Estimate:
    """Estimate the ECE from `bin_members`, a [bins, rows] mask.

    Noise inflates a small ECE, so quantiles of resampled ECEs lie too high. The upper bound is instead that of the mean
    residual, with each bin's sign held fixed. The lower bound subtracts the bins' summed absolute resampling errors.
    """
    bootstrap = sample.bootstrap
    bin_members = bin_members[bin_members.any(1)]
    residuals = bin_members * (sample.probabilities - sample.labels)
    bin_excess = residuals.mean(1)  # each bin's term of the ECE, with its sign
    ece = float(np.abs(bin_excess).sum())
    largest_residual = np.sqrt(sample.pseudo_losses.max())
    signed_interval = bootstrap.estimate_mean(np.copysign(1, bin_excess) @ residuals, [largest_residual]).interval
    if signed_interval is None:
        return Estimate(ece, None)

    # The candidate pseudo-observations have any bin's mean confidence and either label.
    bin_probabilities = bin_members @ sample.probabilities / bin_members.sum(1)
    pseudo_residuals = bin_probabilities - _PSEUDO_LABELS[:, None]
    errors = residuals @ bootstrap.weights - bin_excess[:, None]  # [bins, resamples]
    errors_with_pseudo = errors + pseudo_residuals[..., None] * bootstrap.pseudo_weights  # [labels, bins, resamples]
    total_errors = np.abs(errors).sum(0) - np.abs(errors) + np.abs(errors_with_pseudo)
    error_bound = float(np.quantile(total_errors, 1 - TAIL_PROBABILITY, axis=-1).max())
    return Estimate(ece, (max(0.0, ece - error_bound), min(1.0, max(ece, signed_interval[1]))))


def _estimate_auroc(sample: _Sample) -> Estimate:
    """The chance that a right answer gets more confidence than a wrong one, ties counting half."""
    right_rows = np.flatnonzero(sample.labels == 1)
    wrong_rows = np.flatnonzero(sample.labels == 0)
    if not len(right_rows) or not len(wrong_rows):
        return Estimate(None, None)
    wrong_rows = wrong_rows[np.argsort(sample.probabilities[wrong_rows])]
    lower_counts, lower_or_tied_counts = (
        np.searchsorted(sample.probabilities[wrong_rows], sample.probabilities[right_rows], side)
        for side in ("left", "right")
    )
    auroc = float((lower_counts + lower_or_tied_counts).mean() / (2 * len(wrong_rows)))

    bootstrap = sample.bootstrap
    right_weights = bootstrap.weights[right_rows]
    cumulative_wrong = np.zeros((len(wrong_rows) + 1, len(bootstrap.pseudo_weights)))
    np.cumsum(bootstrap.weights[wrong_rows], axis=0, out=cumulative_wrong[1:])
    outranked_weights = (cumulative_wrong[lower_counts] + cumulative_wrong[lower_or_tied_counts]) / 2
    right_total = right_weights.sum(0)
    wrong_total = cumulative_wrong[-1]
    resampled_aurocs = (right_weights * outranked_weights).sum(0) / (right_total * wrong_total)

    # The pseudo-observation joins the smaller class, and loses or wins every comparison unless all confidences tie.
    class_total = right_total if len(right_rows) < len(wrong_rows) else wrong_total
    pseudo_fraction = bootstrap.pseudo_weights / (class_total + bootstrap.pseudo_weights)
    pseudo_aurocs = np.array([[0.0], [1.0]] if np.ptp(sample.pseudo_probabilities) else [[0.5]])
    return bootstrap.build_estimate(auroc, resampled_aurocs + pseudo_fraction * (pseudo_aurocs - resampled_aurocs))
