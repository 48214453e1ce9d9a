"""Tell questions that are unlike the fitted ones, on which neither calibration nor a guarantee can be expected to hold.

It reads the residual stream just before the answer. That of a familiar question lies near the fit questions' principal
subspace.
"""

from dataclasses import dataclass

import numpy as np

FLAGGED = 0.01  # of questions like the fitted ones
_DIRECTIONS, _FOLDS = 32, 5


@dataclass(frozen=True)
class Familiarity:
    mean: np.ndarray
    spread: np.ndarray
    directions: np.ndarray  # [few, width], orthonormal
    limit: float  # of `distance`

    @staticmethod
    def fit(streams: np.ndarray) -> "Familiarity":
        """The limit comes from each question's distance to a subspace that was fitted without it."""
        distinct = np.unique(streams.astype(float), axis=0)
        folds = np.random.default_rng(0).permutation(len(distinct)) % _FOLDS
        held_out = [_subspace(distinct[folds != n]).distance(distinct[folds == n]) for n in set(folds) if folds.any()]
        limit = np.quantile(np.concatenate(held_out), 1 - FLAGGED, method="higher") if held_out else 0
        return _subspace(distinct, float(limit))

    def distance(self, streams: np.ndarray) -> np.ndarray:
        z = (streams - self.mean) / self.spread
        return np.asarray(np.square(z - z @ self.directions.T @ self.directions).mean(1))

    def unfamiliar(self, streams: np.ndarray) -> np.ndarray:
        return self.distance(streams) > self.limit


def _subspace(streams: np.ndarray, limit: float = 0.0) -> Familiarity:
    from sklearn.utils.extmath import randomized_svd

    mean, spread = streams.mean(0), np.maximum(streams.std(0), 1e-6)
    count = max(1, min(_DIRECTIONS, min(streams.shape) // 4))
    return Familiarity(mean, spread, randomized_svd((streams - mean) / spread, count, random_state=0)[2], limit)
