"""95% intervals. Samples with equal keys are duplicates, and count as one."""

import math
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, stdtrit
from torch import Tensor

Interval = tuple[float, float]

MIN_SAMPLES = 5  # fewer say nothing about their own spread
RESAMPLE_COUNT = 1000


class Estimate(NamedTuple):
    value: float | None
    interval: Sequence[float] | None


def _reach(samples: int) -> float:
    """Half of an interval's width, in plug-in standard errors. It is 1.96 for many samples, and more for few."""
    return float(stdtrit(samples - 1, 0.975)) * math.sqrt(samples / (samples - 1))


def assign_group_indices(keys: Iterable[Hashable]) -> np.ndarray:
    """Return each sample's group index. Equal `keys` form a group, and groups are numbered by first occurrence."""
    index_by_key: dict[Hashable, int] = {}
    return np.array([index_by_key.setdefault(key, len(index_by_key)) for key in keys], dtype=int)


def find_first_rows(keys: Iterable[Hashable]) -> np.ndarray:
    """Return the row index of each distinct key's first occurrence, in ascending order."""
    return np.unique(assign_group_indices(keys), return_index=True)[1]


class Bootstrap:
    """Seeded resamples. A statistic is an array of its value in the sample itself and then in each resample."""

    def __init__(self, keys: Iterable[Hashable]) -> None:
        labels = assign_group_indices(keys)
        self.distinct = count = len(np.unique(labels))
        drawn = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), RESAMPLE_COUNT)
        counts = np.vstack([np.ones(count), drawn])[:, labels]
        self.weights = counts / counts.sum(1, keepdims=True)  # `weights @ values` is the statistic of their mean

    def bounds(self, statistic: np.ndarray) -> Interval | None:
        """Percentiles, further out when samples are few. None with too few, or if the statistic is often undefined."""
        defined = np.isfinite(statistic)
        if self.distinct < MIN_SAMPLES or not defined[0] or defined.mean() < 0.975:
            return None
        tail = ndtr(-_reach(self.distinct))
        low, high = np.quantile(statistic[defined], [tail, 1 - tail])
        return float(min(low, statistic[0])), float(max(high, statistic[0]))

    def estimate(self, statistic: np.ndarray) -> Estimate:
        return Estimate(float(statistic[0]) if np.isfinite(statistic[0]) else None, self.bounds(statistic))

    def mean(self, values: Sequence[float] | np.ndarray) -> Estimate:
        # The sample's own mean is taken exactly, so that it rounds as it does wherever else it is printed.
        return self.estimate(np.r_[math.fsum(values) / len(values), self.weights[1:] @ np.asarray(values, dtype=float)])

    def correlation(self, x: Sequence[float] | np.ndarray, y: Sequence[float] | np.ndarray) -> Estimate:
        """Pearson's r, which is undefined where either never varies."""
        a, b = (np.asarray(each, dtype=float) - each[0] for each in (x, y))

        def covariance(u: np.ndarray, v: np.ndarray) -> np.ndarray:
            return np.asarray(self.weights @ (u * v) - (self.weights @ u) * (self.weights @ v))

        with np.errstate(divide="ignore", invalid="ignore"):
            return self.estimate((covariance(a, b) / np.sqrt(covariance(a, a) * covariance(b, b))).clip(-1, 1))


def copies_of(keys: Tensor) -> Tensor:
    """For each sample, how many have its key."""
    _, labels, counts = keys.unique(return_inverse=True, return_counts=True)
    copies: Tensor = counts[labels].float()
    return copies


def margin(mean: Tensor, moments: Tensor, keys: Tensor) -> Tensor | None:
    """Half the width of the t interval of each mean, from running sums, so that no sample need be kept.

    `moments` are the means of c x and c x^2, where c is `copies_of` the sample x. The c copies move together, so the
    mean's variance is the sum of c (x - mean)^2 over the samples, divided by their number squared.
    """
    if (distinct := len(keys.unique())) < MIN_SAMPLES:
        return None
    squares = moments[1] - 2 * mean * moments[0] + mean.square() * copies_of(keys).mean()
    return _reach(distinct) * (squares.clamp(min=0) / len(keys)).sqrt()
