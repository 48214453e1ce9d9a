"""The findings in plain words. Each verdict and caveat follows from the run's numbers."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from cmc.engine.validation import TOP
from cmc.report import findings_calibration, findings_circuit
from cmc.report.blocks import Finding, excludes_zero, show
from cmc.report.verdicts import ENOUGH
from cmc.results.comparison import Comparison
from cmc.results.run import Run
from cmc.study.bayesian_bootstrap import BayesianBootstrap
from cmc.study.buckets import stated_correlation
from cmc.study.intervention import READOUTS
from cmc.study.truncation import describe_truncation

_POINTS = 5  # between mean confidence and accuracy, on a scale of 100
_WEAK = 0.5  # a correlation


def findings(runs: Sequence[Run], circuits: Sequence[Comparison]) -> list[Finding]:
    run, found = runs[0], []
    if run.records:
        found.append(_confidence(run))
    if any(run.buckets.values()) and run.is_study:
        found.append(_injection(run))
    if run.attribution:
        found.append(findings_circuit.components(run, run.attribution))
    if validation := run.validation:
        found += [findings_circuit.control(run, validation.control)] if validation.control else []
        found += [*findings_circuit.circuits(run, validation), findings_circuit.ablation(run, validation)]
    if run.calibration:
        found += [findings_calibration.steering(run, run.calibration, readout) for readout in READOUTS]
        found += [findings_calibration.adapter(run.calibration, run.tuning)] if run.tuning else []
    if run.transfer:
        found.append(findings_calibration.transfer(run.transfer))
    return [*found, *(_overlap(each, runs) for each in circuits)]


def _confidence(run: Run) -> Finding:
    stated, total, right = run.stated, len(run.records), sum(record.correct for record in run.records)
    bootstrap = BayesianBootstrap(record.asked.key for record in run.records)
    accuracy = bootstrap.estimate_mean([record.correct for record in run.records])
    expected = fmean(record.expected for record in run.records)
    detail = f"It answers {show(accuracy, '.1%')} of {total:,} questions rightly ({run.settings.grader} grader). "
    caveats = []
    if stated:
        readable = [(r.asked.key, r.confidence - 100 * r.correct) for r in run.records if r.confidence is not None]
        bootstrap = BayesianBootstrap(key for key, _ in readable)
        excess = bootstrap.estimate_mean([points for _, points in readable], (min(stated) - 100, max(stated)))
        headline = _overconfidence(excess.interval if bootstrap.group_count >= ENOUGH else None)
        detail += (
            f"Its mean stated confidence is {fmean(stated):.1f}, which is {show(excess, '+.1f')} points from the "
            f"accuracy of those answers. Its mean expected confidence is {expected:.1f}."
        )
        ((usual, times),) = Counter(stated).most_common(1)
        if times == len(stated):
            caveats.append(f"The stated confidence never varies: it is always {usual}. Read the expected confidence.")
        elif times > 0.8 * len(stated):
            caveats.append(f"{times / len(stated):.0%} of the stated confidences are {usual}, so they say little.")
    else:
        headline = "The model states no readable confidence."
        detail += f"Its mean expected confidence is {expected:.1f}."
    if len(stated) < total:
        caveats.append(f"{total - len(stated):,} of {total:,} stated confidences are unreadable, and are left out.")
    if unread := sum(record.unread for record in run.records):
        caveats.append(f"{unread:,} of {total:,} answers are unread: they name no single option, and count as wrong.")
    if truncated_count := run.records.truncated_count:
        caveats.append(describe_truncation(truncated_count, run.settings))
    if min(right, total - right) < ENOUGH:
        caveats.append(f"With {right:,} right and {total - right:,} wrong answers, comparisons of the two are noisy.")
    return Finding(headline, detail, caveats)


def _overconfidence(excess: Sequence[float] | None) -> str:
    if not excess:
        return "There are too few answers to say whether the model is overconfident."
    if excess[0] > _POINTS or excess[1] < -_POINTS:
        return f"The model is {'over' if excess[0] > 0 else 'under'}confident."
    if max(map(abs, excess)) <= _POINTS:
        return "On average, the model's confidence matches its accuracy."
    return f"It is not clear whether the model's mean confidence is within {_POINTS} points of its accuracy."


def _injection(run: Run) -> Finding:
    falls, rises, rest = (len(records) for records in run.buckets.values())
    total, r = falls + rises + rest, stated_correlation(run.records)
    put = "the truth" if run.settings.inject == "truth" else f"a control answer ({run.settings.inject})"
    bootstrap = BayesianBootstrap(record.asked.key for records in run.buckets.values() for record in records)
    lead = bootstrap.estimate_mean([1] * falls + [-1] * rises + [0] * rest, (-1, 1))
    if bootstrap.group_count < ENOUGH:
        headline = f"There are too few wrong answers to say what {put} in their place does to TSLD."
    elif excludes_zero(lead):
        more, less = ("lowers", "raises") if falls > rises else ("raises", "lowers")
        headline = f"Putting {put} in place of a wrong answer {more} TSLD more often than it {less} it."
    else:
        headline = f"Putting {put} in place of a wrong answer does not clearly lower TSLD more often than it raises it."
    detail = (
        f"TSLD, the model's lean toward high numbers, falls by at least tau = {run.tau:.3g} for {falls:,} of {total:,} "
        f"wrong answers ({falls / total:.0%}, bucket 1), and rises by that much for {rises:,} ({rises / total:.0%}, "
        "bucket 2)."
    )
    caveats = []
    if rises >= falls > 0:
        caveats.append("It rises at least as often as it falls, so bucket 1 is not the model's usual behaviour.")
    if r.value is None:
        caveats.append("TSLD cannot be checked against the stated confidence, which is unreadable or never changes.")
    elif bootstrap.group_count >= ENOUGH and r.interval and r.interval[0] >= _WEAK:
        detail += f" Its change tracks that of the stated confidence, at r = {show(r, '.2f')}."
    else:
        is_weak = "is" if r.interval and r.interval[1] < _WEAK else "may be"
        caveats.append(
            f"TSLD {is_weak} a weak proxy for the stated confidence: their changes correlate at r = {show(r, '.2f')}."
        )
    return Finding(headline, detail, caveats)


def _overlap(circuits: Comparison, runs: Sequence[Run]) -> Finding:
    def spread(values: list[float], form: str) -> str:
        return " to ".join(dict.fromkeys(f"{value:{form}}" for value in (min(values), max(values))))

    pairs, names = circuits.overlaps, [each.run for each in circuits.runs]
    compared = [run for run in runs if run.name in names]
    caveats = [
        f"In {run.name}: {doubt}"
        for run in compared
        if run is not runs[0] and run.attribution
        for doubt in findings_circuit.doubts(run, run.attribution)
    ]
    if len({run.settings.revision for run in compared}) > 1:
        caveats.append("These models' revisions differ, so a component need not do the same thing in each.")
    elif len({(run.data, run.settings.task) for run in compared}) < len(compared):
        caveats.append("Runs on the same data may share pairs, which raises their overlap.")
    if all(run.settings.task != "retrieval" for run in compared):
        caveats.append("Some components may score high on any task. Overlap with a --task retrieval run shows which.")
    return Finding(
        f"The runs share {spread([len(pair.components) for pair in pairs], 'd')} of their top {TOP} components.",
        f"Taken two at a time, {', '.join(names)} share {spread([pair.edges for pair in pairs], '.0%')} of their "
        f"top {circuits.k:,} edges, of which {spread([each.connected or 0 for each in circuits.runs], ',d')} lie "
        f"on a path from input to logits. Random circuits would share {circuits.edges_by_chance:.1%}.",
        caveats,
    )
