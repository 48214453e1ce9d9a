"""What `ask`'s probability is worth for abstaining, in plain words."""

from collections.abc import Iterator

from cmc.report.blocks import show
from cmc.results.calibration import Calibration, Selective
from cmc.study.abstention import CONFIDENCE, tightest

_METHODS = {
    "constant": "a constant",
    "answer_logistic": "the predictor's without TSLD",
    "logistic": "the predictor's",
}


def selective(result: Calibration, own: Selective) -> Iterator[str]:
    yield (
        f"The probability is {_METHODS[own.method]}, as chosen on the fit split. The area under its risk-coverage "
        f"curve is {show(own.curve.area, '.3f')}, against {show(own.baseline.area, '.3f')} for the model's expected "
        f"confidence and {1 - result.accuracy['test']:.3f} at random. Lower is better."
    )
    if own.unfamiliar:
        yield f"{show(own.unfamiliar, '.1%')} of the questions are flagged as unlike the fitted ones."
    best = tightest(own.thresholds)
    if own.guarantees and best.max_error < 1:
        yield (
            f"The lowest error that `ask --max-error` can promise with {CONFIDENCE:.0%} confidence is "
            f"{best.max_error:g}, by answering {best.coverage:.1%} of the questions."
        )
