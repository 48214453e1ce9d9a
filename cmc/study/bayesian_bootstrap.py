"""95% intervals for statistics of bounded values, which keep their coverage when one outcome is rare.

An ordinary bootstrap cannot draw an outcome that the sample lacks, so with no right answer its interval has zero width.
Here each question gets a random Dirichlet weight, and so does one pseudo-observation, which takes the lowest possible
value for the lower bound and the highest for the upper bound. For a proportion, this is the Clopper-Pearson interval.
"""

import math
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from cmc.engine.intervals import MIN_SAMPLES, RESAMPLE_COUNT, Estimate, assign_group_indices

TAIL_PROBABILITY = 0.025


class BayesianBootstrap:
    """Seeded random weights. Rows with equal `keys` are one question, and share one weight.

    `weights` is [rows, resamples] and `pseudo_weights` is [resamples]. Each resample's weights sum to 1 over both.
    """

    def __init__(self, keys: Iterable[Hashable]) -> None:
        group_indices = assign_group_indices(keys)
        group_sizes = np.bincount(group_indices)
        self.group_count = len(group_sizes)
        draws = np.random.default_rng(0).standard_exponential((self.group_count + 1, RESAMPLE_COUNT))
        pseudo_group_size = group_sizes[group_indices].mean()
        draws /= np.append(group_sizes, pseudo_group_size) @ draws
        self.weights = draws[group_indices]
        self.pseudo_weights = pseudo_group_size * draws[-1]

    def build_estimate(self, value: float, resampled_values: np.ndarray) -> Estimate:
        """Return `value` with its interval, or with None for fewer than `MIN_SAMPLES` questions.

        `resampled_values` is [candidate pseudo-observations, resamples]. Each bound takes its most extreme candidate.
        """
        if self.group_count < MIN_SAMPLES:
            return Estimate(value, None)
        lower_bounds, upper_bounds = np.quantile(resampled_values, [TAIL_PROBABILITY, 1 - TAIL_PROBABILITY], axis=1)
        return Estimate(value, (min(value, float(lower_bounds.min())), max(value, float(upper_bounds.max()))))

    def resample_mean(self, values: np.ndarray, extremes: Sequence[float] | np.ndarray) -> np.ndarray:
        """Return [extremes, resamples]: the mean of `values`, with each of `extremes` as the pseudo-observation."""
        return np.asarray(values @ self.weights + np.outer(extremes, self.pseudo_weights))

    def estimate_mean(
        self, values: Sequence[float] | np.ndarray, extremes: Sequence[float] | np.ndarray = (0, 1)
    ) -> Estimate:
        """`extremes` must include the lowest and the highest possible value. The default suits a proportion."""
        resampled_means = self.resample_mean(np.asarray(values, dtype=float), extremes)
        return self.build_estimate(math.fsum(values) / len(values), resampled_means)
