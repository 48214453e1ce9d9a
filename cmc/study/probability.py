"""The probability that `ask` gives each answer, with what says when to trust it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cmc.errors import InputError
from cmc.study.abstention import Promise, promise_for
from cmc.study.familiarity import Familiarity
from cmc.study.signals import SCALARS, Fitted, Predictor


@dataclass(frozen=True)
class Probability:
    method: str  # a key of `Fitted.predictors`
    predictor: Predictor
    familiarity: Familiarity | None = None  # release 0.5 and earlier fitted neither this nor the next
    promises: Sequence[Promise] = ()  # none without the model's own answers to held-out questions
    beats_base_rate: bool | None = None  # on those questions, by the Brier skill's interval; None if not measured

    @staticmethod
    def of(fitted: Fitted, signals: np.ndarray) -> "Probability":
        return Probability(fitted.best, fitted.predictors[fitted.best], Familiarity.fit(_before_the_answer(signals)))

    @property
    def needs_tsld(self) -> bool:
        """Whether the confidence prompt has to run."""
        return bool(self.predictor.weights[SCALARS.index("tsld")])

    def unfamiliar(self, signals: np.ndarray) -> np.ndarray | None:
        return self.familiarity.unfamiliar(_before_the_answer(signals)) if self.familiarity else None

    def promise(self, max_error: float) -> Promise:
        if not self.promises:
            raise InputError(
                "A guarantee needs the model's own answers to held-out questions, from the calibration.json beside "
                "the intervention. If that is missing or from before release 0.6, run `recalibrate` again. Otherwise "
                "make a run without --protocol paper and without --column model_answer."
            )
        return promise_for(self.promises, max_error)


def _before_the_answer(signals: np.ndarray) -> np.ndarray:
    return np.hsplit(signals[:, len(SCALARS) :], 2)[0]
