"""How the expected confidence answers to alpha. No labels are involved."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from cmc.study.steering import Readings

ALPHAS = [round(2 ** (n / 2), 1) for n in range(21)]  # 1, 1.4, 2, ... 1024
_A_ROUND = 7  # alphas tried at once while the grid grows
_MORE_UNREADABLE = 0.02
_DIGIT_MASS_KEPT = 0.9


def broken(readings: Readings) -> np.ndarray:
    """For each setting: whether the model has stopped answering with a number. The first must be alpha = 0."""
    unreadable, digit_mass = np.isnan(readings.stated).mean(0), readings.digit_mass.mean(0)
    whole = (unreadable <= unreadable[0] + _MORE_UNREADABLE) & (digit_mass >= _DIGIT_MASS_KEPT * digit_mass[0])
    return np.asarray(~whole)


@dataclass(frozen=True)
class DoseCurve:
    """The mean expected confidence (falling) at each alpha (rising), wherever the output stays whole."""

    alphas: np.ndarray
    expected: np.ndarray

    @staticmethod
    def through(responses: dict[float, float | None]) -> "DoseCurve":
        """Keeps the alphas that move the confidence further from its unsteered value than any smaller one."""
        whole = {alpha: max(expected, 1e-3) for alpha, expected in responses.items() if expected is not None}
        kept = [0.0]
        for alpha in sorted(whole, key=abs):
            if alpha > 0 and whole[alpha] < whole[kept[-1]]:
                kept.append(alpha)
            elif alpha < 0 and whole[alpha] > whole[kept[0]]:
                kept.insert(0, alpha)
        return DoseCurve(np.array(kept), np.array([whole[alpha] for alpha in kept]))

    def reachable(self, target: np.ndarray) -> np.ndarray:
        """The nearest confidence on the curve. Its floor is soft, so that low targets keep their order."""
        return np.asarray(np.minimum((target**4 + self.expected[-1] ** 4) ** 0.25, self.expected[0]))

    def alpha_for(self, target: np.ndarray) -> np.ndarray:
        return np.asarray(np.interp(-np.log(self.reachable(target)), -np.log(self.expected), self.alphas))


def responses(sweep: Callable[[Sequence[float]], Readings], way: int) -> dict[float, float | None]:
    """The mean expected confidence at 0, and at alphas of the sign `way` that grow from there.

    They end where the confidence has reached the end of its scale, or the output breaks (None).
    """
    found: dict[float, float | None] = {}
    for start in range(0, len(ALPHAS), _A_ROUND):
        alphas = [0.0, *(way * alpha for alpha in ALPHAS[start : start + _A_ROUND])]
        readings = sweep(alphas)
        for alpha, mean, breaks in zip(alphas, readings.expected.mean(0).tolist(), broken(readings), strict=True):
            found[alpha] = None if breaks else mean
            if alpha and (breaks or (mean < 0.5 if way > 0 else mean > 98)):
                return found
    return found
