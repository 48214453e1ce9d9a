"""Stratify wrong answers by what the truth does to TSLD.

Bucket 1: dTSLD <= -tau, confidence falls.   Bucket 2: dTSLD >= tau, it rises.   Bucket 3: the rest.
"""

import math
import statistics
from collections.abc import Sequence

from cmc.engine.intervals import Bootstrap, Estimate
from cmc.study.records import Record


def default_tau(records: Sequence[Record]) -> float:
    """Half the root mean square of dTSLD, whose scale differs fortyfold between models."""
    squares = [record.dtsld**2 for record in records if record.dtsld is not None]
    return 0.5 * math.sqrt(statistics.fmean(squares)) if squares else 0.0


def bucket(record: Record, tau: float) -> int | None:
    """None for a record without a corrupt prompt, such as a right answer."""
    return None if record.dtsld is None else bucket_of(record.dtsld, tau)


def bucket_of(dtsld: float, tau: float) -> int:
    return 3 if dtsld == 0 or abs(dtsld) < tau else 1 if dtsld < 0 else 2


def stated_correlation(records: Sequence[Record]) -> Estimate:
    """Pearson's r between dTSLD and the change in stated confidence. It has no value if either never varies."""
    points = [
        (record.asked.key, record.dtsld, record.corrupt_confidence - record.confidence)
        for record in records
        if record.dtsld is not None and record.confidence is not None and record.corrupt_confidence is not None
    ]
    if not points:
        return Estimate(None, None)
    keys, changes, stated = zip(*points, strict=True)
    return Bootstrap(keys).correlation(changes, stated)
