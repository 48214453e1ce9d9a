"""When a number earns a verdict: its interval, the neighbouring sizes and the control must all bear it out."""

from collections.abc import Sequence
from typing import NamedTuple

from cmc.engine.validation import Point
from cmc.study.control import Control

ENOUGH = 20  # distinct pairs or answers; fewer get no verdict
NEAR = 0.2  # a share of the gap that is this close to 0 or 1 counts as that

TRACKS = 0.5  # the least r of a circuit that follows the pairs' own gaps

_ALL, _NONE = 1 - NEAR, NEAR
SUFFICIENT, _UNPROVEN = "are sufficient", "are not shown to be sufficient"


class Verdict(NamedTuple):
    words: str
    doubt: str = ""  # why it is not firmer


class Evidence(NamedTuple):
    """About one share of one circuit."""

    interval: Sequence[float] | None
    smaller: float | None  # its value at the next smaller size
    larger: Sequence[float] | None  # and at all larger ones. None for a circuit that is on no curve.
    chance: Sequence[float]  # in random circuits of its size


def sufficiency(evidence: Evidence) -> Verdict:
    """From the faithfulness."""
    unproven, smaller = _UNPROVEN, evidence.smaller
    if not evidence.interval:
        return Verdict(unproven, "The faithfulness has no interval.")
    low, high = evidence.interval
    if high < _ALL or low > 1 + NEAR:
        if smaller is not None and abs(smaller - 1) <= NEAR:
            return Verdict(unproven, f"The curve swings: the next smaller circuit restores {smaller:.0%}.")
        return Verdict("are not sufficient" if high < _ALL else "overshoot alone")
    if low < _ALL or high > 1 + NEAR:
        return Verdict(unproven, f"The faithfulness could lie outside {_ALL:.0%} to {1 + NEAR:.0%}.")
    swings = [value for value in evidence.larger or () if abs(value - 1) > NEAR]
    swings += [smaller] if smaller is not None and not -NEAR <= smaller <= 1 + NEAR else []
    if doubt := _doubt(evidence, low, swings, "restore"):
        return Verdict(unproven, doubt)
    return Verdict(SUFFICIENT, _describe_size_effect(evidence, "restore"))


def tracking(verdict: Verdict, point: Point, suspect: bool) -> Verdict:
    """A circuit may restore the mean gap by adding a constant. One is `suspect` if it was trained to restore it."""
    opposite, own, doubt = point.intervals.get("opposite"), point.intervals["faithfulness"], ""
    if opposite and (opposite[1] < _ALL or opposite[0] > 1 + NEAR):
        apart = own and (own[1] < opposite[0] or opposite[1] < own[0])
        doubt = f"Where the gaps have the other sign, they restore {point.opposite:z.0%}"
        doubt += ", so part of it is a constant." if apart else "."
    elif (suspect or opposite) and point.r is not None and point.r < TRACKS:
        doubt = f"They follow single pairs only at r = {point.r:z.2f}, so they may add little more than a constant."
    if not doubt or verdict.words not in (SUFFICIENT, _UNPROVEN):
        return verdict
    return Verdict(_UNPROVEN, f"{verdict.doubt} {doubt}".strip())


def necessity(evidence: Evidence) -> Verdict:
    """From the completeness, as a share of the gap."""
    unproven, smaller = "are not shown to be necessary", evidence.smaller
    if not evidence.interval:
        return Verdict(unproven, "The completeness has no interval.")
    low, high = evidence.interval
    if high <= _NONE and (smaller is None or smaller <= _NONE):
        return Verdict("are not necessary")
    if low <= _NONE:
        return Verdict(unproven, f"Removing them could take away under {_NONE:.0%} of the gap.")
    words, least = ("are necessary", _ALL) if low >= _ALL else ("are at least partly necessary", _NONE)
    swings = [value for value in evidence.larger or () if value < least]
    if doubt := _doubt(evidence, low, swings, "take away"):
        return Verdict(unproven, doubt)
    return Verdict(words, _describe_size_effect(evidence, "take away"))


def _describe_random_circuits(evidence: Evidence, verb: str) -> str:
    qualifier = "up to " if len(evidence.chance) > 1 else ""
    return f"Random circuits of this size {verb} {qualifier}{max(evidence.chance):.0%}"


def _describe_size_effect(evidence: Evidence, verb: str) -> str:
    """Return a caveat for a circuit that clearly exceeds random circuits, if those also have an effect."""
    if max(evidence.chance) <= NEAR:
        return ""
    return f"{_describe_random_circuits(evidence, verb)}, so only the excess over that is specific to this circuit."


def _doubt(evidence: Evidence, lower_bound: float, swings: Sequence[float], verb: str) -> str:
    """What stands against a claim that the circuit's own interval, which starts at `lower_bound`, supports."""
    if swings:
        return f"The curve swings: circuits of the same ranking {verb} {swings[0]:z.0%} at another size."
    if max(evidence.chance, default=0) > max(NEAR, lower_bound - NEAR):
        return (
            f"{_describe_random_circuits(evidence, verb)}, and this one is not clearly {100 * NEAR:.0f} points above "
            "that, so its size may explain the result."
        )
    if not evidence.chance:
        return "There is no random circuit to compare with. Validate with --random-circuits 1."
    return "No larger size was validated, so the curve may swing. Add one to --k." if evidence.larger == [] else ""


def specificity(control: Control) -> str:
    """The distractor control's headline. It has no interval for the circuit, so both its halves must agree."""
    edges, specific = control.edges, control.dtsld.specific.interval
    if not edges or min(control.pairs, control.dtsld.answers) < ENOUGH:
        return "There are too few pairs to tell whether the circuit is specific to the truth."
    if min(edges.across) >= _ALL * edges.halves > 0:
        return "The circuit is mostly not specific to the truth: a wrong answer of the same length finds it too."
    if specific and specific[0] > 0.5 and max(edges.across) < 0.5 * edges.halves:
        return "The circuit is mostly specific to the truth."
    if specific and specific[0] > 0 and max(edges.across) < _ALL * edges.halves:
        return "The circuit is partly specific to the truth."
    return "The circuit is not shown to be specific to the truth. It may be one for any change of the answer."
