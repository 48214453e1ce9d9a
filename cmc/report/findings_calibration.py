"""What steering does to calibration."""

from collections.abc import Iterator

from cmc.report.blocks import Finding, estimate, show
from cmc.report.calibration import INTERVENTIONS, in_words, questions
from cmc.report.verdicts import ENOUGH
from cmc.results.calibration import Calibration, MethodCalibration
from cmc.results.run import Run
from cmc.results.tuning import ADAPTERS, Tuning

_LOW_ECE, _SKILL = 0.1, 0.02
_UNREADABLE = 0.02  # the share that earns a caveat
_MOSTLY_READABLE = 0.9  # below this, the readable confidences may be a lucky few


def _has_skill(method: MethodCalibration) -> bool:
    """Whether it beats the constant by more than chance would."""
    skill = estimate(method, "brier_skill")
    return skill.value is not None and skill.value > _SKILL and skill.interval is not None and skill.interval[0] > 0


def _brier(method: MethodCalibration) -> float:
    """Its Brier score, or the worst one if no confidence was readable."""
    return 1.0 if method.brier is None else method.brier


def _scored(method: MethodCalibration) -> str:
    return f"ECE {show(estimate(method, 'ece'), '.3f')} with Brier skill {show(estimate(method, 'brier_skill'), '.2f')}"


def _too_few(result: Calibration) -> str:
    """Why there is no verdict, if there is none."""
    counts = result.distinct
    if min(counts.values()) >= ENOUGH:
        return ""
    return f"{counts['right']:,} right and {counts['wrong']:,} wrong answers are too few: a verdict takes {ENOUGH} each"


def steering(run: Run, result: Calibration, readout: str) -> Finding:
    methods = {m.name: m for m in result.methods if m.readout == readout and m.ece is not None}
    edits = [methods[name] for name in INTERVENTIONS if name in methods]
    readable = [method for method in edits if 1 - method.unreadable >= _MOSTLY_READABLE]
    if not readable or "baseline" not in methods:
        return Finding(
            f"The {readout} confidence cannot be judged.", "It is often unreadable, before or after steering."
        )
    best = min(readable, key=_brier)
    who = in_words(best.name).capitalize()
    before, after = (estimate(method, "ece").interval for method in (methods["baseline"], best))
    if few := _too_few(result):
        headline = f"The {readout} confidence cannot be judged. {few}."
    elif not (before and after and after[1] < before[0]):
        headline = f"The best intervention does not clearly lower the ECE of the {readout} confidence."
    elif _has_skill(best):
        headline = f"{who} improves the {readout} confidence, and beats a constant guess."
    else:
        headline = f"{who} lowers the ECE of the {readout} confidence, but does not clearly beat a constant guess."
    detail = f"On {questions(result)}, the model starts at {_scored(methods['baseline'])}."
    detail += "".join(f" {in_words(method.name).capitalize()} gives {_scored(method)}." for method in edits)
    caveats = list(_caveats(result, readout, methods, best))
    if run.random_control:
        control = run.random_control.method(best.name, readout)
        detail += f" On random components, {in_words(best.name)} gives {_scored(control)}."
    elif _has_skill(best):
        command = run.command("recalibrate {} --components random")
        caveats.append(f"This does not show that the circuit steers better than other components. For that: {command}")
    return Finding(headline, detail, caveats)


def _caveats(
    result: Calibration, readout: str, methods: dict[str, MethodCalibration], best: MethodCalibration
) -> Iterator[str]:
    for name in INTERVENTIONS:
        method = result.method(name, readout)
        if method.ece is not None and method.ece < _LOW_ECE and not _has_skill(method):
            skill = estimate(method, "brier_skill").interval
            why = "is empty: it does worse than" if skill and skill[1] < 0 else "may be empty: it does not clearly beat"
            yield f"The low ECE of {in_words(name)} {why} always saying the accuracy."
        if method.unreadable > _UNREADABLE:
            yield f"Under {in_words(name)}, {method.unreadable:.0%} are unreadable, and the metrics leave them out."
    rival = min(
        (m for name, m in methods.items() if name not in (*INTERVENTIONS, "probability", *ADAPTERS)), key=_brier
    )
    if _has_skill(rival) and _brier(rival) <= _brier(best) * (1 + _SKILL):
        yield f"The {rival.name} method does about as well or better with no steering: {_scored(rival)}."
    if best.name == "adaptive_steering" and _has_skill(best):
        yield (
            "The skill comes from a predictor that is fitted on graded answers. Steering only moves the "
            f"{readout} confidence toward what that predicts."
        )
    if result.alpha[readout] == 0:
        yield "No alpha of the sweep helped, so steering leaves the model as it is."
    if result.protocol == "paper":
        yield "The paper's protocol has no split: these figures are on the questions that everything was fitted on."


def adapter(result: Calibration, tuning: Tuning) -> Finding:
    own, predictor = tuning.methods[0], result.method("logistic", "stated")
    if few := _too_few(result):
        headline = f"The adapter cannot be judged. {few}."
    elif _has_skill(own) and 1 - own.unreadable >= _MOSTLY_READABLE:
        headline = "With the adapter, the number that the model states beats a constant guess."
    else:
        headline = "With the adapter, the number that the model states does not clearly beat a constant guess."
    detail = (
        f"On {questions(result)}, it has {_scored(own)}. The predictor that it learns from has {_scored(predictor)}."
    )
    unreadable = [f"{own.unreadable:.1%} of its confidences are unreadable."] * bool(own.unreadable)
    return Finding(headline, detail, [against_the_control(tuning), *unreadable])


def against_the_control(tuning: Tuning) -> str:
    unproven = "this does not show that the circuit is a better place for an adapter than any other."
    if len(tuning.places) == 1:
        return f"Without `tune --control`, {unproven}"
    if not (advantage := tuning.advantage):
        return f"No question has a readable confidence from both adapters, so {unproven}"
    is_better = advantage.interval and advantage.interval[0] > 0
    return (
        f"The stated confidence's Brier skill differs by {show(advantage, '+.3f')} from that of an adapter on the "
        f"nearest other layers. So {'the circuit is the better place, by one seed of each.' if is_better else unproven}"
    )


def transfer(result: Calibration) -> Finding:
    before, after = (result.method(name, "expected") for name in ("baseline", "adaptive_steering"))
    verdict = "beats" if _has_skill(after) else "does not clearly beat"
    detail = f"The expected confidence goes from {_scored(before)} to {_scored(after)}, on {questions(result)}."
    if few := _too_few(result):
        return Finding(f"Adaptive steering from another run cannot be judged here. {few}.", detail)
    return Finding(f"Adaptive steering from another run {verdict} a constant guess here.", detail)
