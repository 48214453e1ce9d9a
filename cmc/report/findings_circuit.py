"""What the scores, the circuits, the distractor control and the ablations show."""

import itertools
from collections.abc import Iterator
from statistics import fmean

from cmc.engine.intervals import Estimate
from cmc.engine.methods import AUTO_STEPS
from cmc.engine.validation import TOP, units
from cmc.report.blocks import Finding, count, estimate, excludes_zero, show
from cmc.report.findings_checks import checks_of
from cmc.report.verdicts import ENOUGH, NEAR, SUFFICIENT, Evidence, necessity, specificity, sufficiency, tracking
from cmc.results.attribution import AttributionResult
from cmc.results.attribution_summary import AttributionSummary, Stability
from cmc.results.run import Run
from cmc.results.validation import Check, Validation
from cmc.study.control import Control, has_control
from cmc.study.settings import scoring_method

_SHARES = ("faithfulness", "completeness_of_gap")
_TO_LEARN = 1024  # generated pairs. A ranking overfits on few.
_STAYS = 0.9  # the share of the resamples in which a component must stay among the top


def components(run: Run, scores: AttributionResult) -> Finding:
    top, result = list(scores.components)[:TOP], scores.summary
    if not scores.estimates.any():
        return Finding("Every edge scores zero.", "Nothing that differs between the prompts reaches the metric.")
    mlps = sum(name.startswith("m") for name in top)
    detail = (
        f"{scores.graph.edges:,} edges were scored by {run.settings.method_label} on {pairs_of(result)}, where "
        f"{run.metric} averages {result.clean:z.3f} clean and {result.corrupt:z.3f} corrupt. The top "
        f"{len(top)} are {count(mlps, 'MLP')} and {count(len(top) - mlps, 'head')}."
    )
    clear = [name for name in top if excludes_zero(scores.component(name))]
    if lowering := [name for name in clear if scores.components[name] < 0]:
        detail += f" Those that push it down on the clean prompt: {', '.join(lowering)}."
    if early := [name for name in clear if (share := scores.at_last_token(name)) is not None and share < 0.5]:
        detail += f" Those that score mostly before the last token: {', '.join(early)}."
    if stable := result.stability:
        detail += f" {stability(stable)}"
    caveats = list(doubts(run, scores))
    if unclear := [name for name in top if scores.component(name).interval and name not in clear]:
        caveats.append(f"The scores of {', '.join(unclear)} cannot be told from zero.")
    if run.settings.task == "retrieval":
        caveats.append("This is the circuit that recalls the answer, not the one that writes the confidence.")
    elif run.is_study and (run.settings.bucket, run.settings.inject) != (1, "truth"):
        caveats.append(f"This is a control circuit (bucket {run.settings.bucket}, --inject {run.settings.inject}).")
    if not run.validation:
        caveats.append("Scores are estimates, and no intervention has tested these yet.")
    if lacks_control(run):
        caveats.append(no_control(run))
    return Finding(f"On these pairs, the largest scores are those of {', '.join(top[:5])}.", detail, caveats)


def pairs_of(result: AttributionSummary | Check, kind: str = "pair") -> str:
    repeats = f" ({result.distinct:,} distinct)" if result.distinct < result.pairs else ""
    return count(result.pairs, kind) + repeats


def stability(stable: Stability) -> str:
    firm = [name for name, share in stable.shares.items() if share >= _STAYS]
    return (
        f"When the pairs are resampled, {stable.kept:.1f} of the top {len(stable.shares)} stay there on average, "
        f"and at least {stable.least} in 95% of the resamples. Those that stay in {_STAYS:.0%}: "
        f"{', '.join(firm) or 'none'}."
    )


def lacks_control(run: Run) -> bool:
    return has_control(run.settings) and not (run.validation and run.validation.control)


def no_control(run: Run) -> str:
    tried = run.validation and run.validation.options.get("control")
    cause = "No wrong answer here has a distractor" if tried else "The distractor control of `validate` has not run"
    return f"{cause}, so this may be a circuit for any change of the answer, and not for the truth."


def doubts(run: Run, scores: AttributionResult) -> Iterator[str]:
    """About the run's scores."""
    result, check = scores.summary, scores.summary.convergence
    if result.distinct < ENOUGH:
        yield f"With only {count(result.distinct, 'distinct pair')}, the ranking may change with more."
    if run.settings.has_questions and run.settings.is_tsld and result.equal_length_pair_count is None:
        flags = " --protocol split" if run.settings.protocol == "paper" else ""
        yield (
            "The pairs were not matched for answer length, so the scores partly measure the response to length. For "
            f"scores without it: {run.again(f'{flags} --lengths matched')}"
        )
    if not scores.has_per_pair_values:
        yield f"An earlier release made these scores, without intervals. For those: {run.again()}"
    if cut := result.cut_answers:
        yield f"Answers of several tokens ({cut:,}) are scored by their first, which tells the two answers apart."
    if not check:
        yield "This method has no convergence check."
    elif check.bias and not scoring_method(result.method).integrates:
        yield f"Rounding makes the scores miss the gap by {check.bias:.0%}. Use: {run.again(' --dtype float32')}"
    elif check.bias:
        most = max(check.steps or [int(result.steps)])  # release 0.1 kept no steps for each pair, and had no auto
        more = "auto" if most < AUTO_STEPS[-1] and result.steps != "auto" else 4 * most
        yield (
            f"The scores have not converged: their mean misses the clean-corrupt gap by {check.bias:.0%}. For more "
            f"exact ones: {run.again(f' --steps {more}')}"
        )


def circuits(run: Run, validation: Validation) -> list[Finding]:
    """The run's own circuit, then each that a file gave, then the checks of the run's own."""
    _, check = validation.quoted
    own = [row] if (row := run.own_row) is not None else []
    found = [_circuit(run, validation, row) for row in own + [n for n, point in enumerate(check.curve) if point.given]]
    return found + [finding for row in own for finding in checks_of(run, validation, row)]


def _circuit(run: Run, validation: Validation, row: int) -> Finding:
    name, check = validation.quoted
    point, notes = check.curve[row], dict.fromkeys(note for each in validation.checks.values() for note in each.notes)
    if point.faithfulness is None:
        detail = f"The {name} pairs have no clean-{validation.baseline} gap to explain."
        return Finding("The circuit cannot be judged.", detail, list(notes))
    edges = f"{run.origin(point)} {point.k:,} {validation.unit}" + (f" of {point.given}" if point.given else "")
    kept, lost = (show(estimate(point, share), ".0%") for share in _SHARES)
    detail = (
        f"On {pairs_of(check, f'{name} pair')}, they alone restore {kept} of the clean-{validation.baseline} gap, and "
        f"removing them takes away {lost}."
    )
    if point.opposite is not None:
        others = count(check.opposite_pairs, "pair")
        detail += f" On {others} of the other bucket they restore {show(estimate(point, 'opposite'), '.0%')}."
    if point.r is not None:
        scope = "both buckets" if check.opposite_pairs else "the pairs"
        correlation = show(estimate(point, "r"), ".2f")
        detail += f" Over {scope}, what they restore correlates with the gap at r = {correlation}."
    if check.random_curves:
        kept, lost = (show(fmean(check.random_shares(row, share)), ".0%") for share in _SHARES)
        detail += f" As many random {validation.unit} restore {kept} and take away {lost}."
    if point.connected is not None and validation.level == "edge":
        detail += f" Of the {point.k:,}, {point.connected:,} lie on a path from input to logits."
    detail = " ".join([detail, *_explain_out_of_range(check, row)])
    caveats = [*_curve_caveats(run, validation, row), *notes]
    if check.distinct < ENOUGH:
        headline = f"There are too few pairs to judge the {edges}: a verdict takes {ENOUGH} distinct pairs."
        return Finding(headline, detail, caveats)
    alone, needed = (
        judge(_evidence(run, check, row, s)) for judge, s in zip((sufficiency, necessity), _SHARES, strict=True)
    )
    alone = tracking(alone, point, run.origin(point) == "learned")
    reasons = dict.fromkeys(filter(None, (alone.doubt, needed.doubt)))
    as_trained = (run.origin(point), validation.ablation, validation.level) == ("top", "corrupt", "edge")
    if alone.words != SUFFICIENT and as_trained and not run.settings.edges:
        generated = not (run.settings.has_questions or run.settings.pairs)
        more = f" --limit {_TO_LEARN}" * (generated and (run.settings.limit or 0) < _TO_LEARN)
        caveats.append(
            "To learn a more faithful circuit: " + run.command(f"run --from {{}} --method mask{more} --out NEW")
        )
    return Finding(f"The {edges} {alone.words}, and {needed.words}.", detail, [*reasons, *caveats])


def _explain_out_of_range(check: Check, row: int) -> Iterator[str]:
    """Explain the fractions of the gap that a circuit's finding prints, if any is outside 0% to 100%."""
    point = check.curve[row]
    fractions = [point.faithfulness, point.completeness_of_gap, point.opposite]
    fractions += [check.random_share(row, share) for share in _SHARES]
    percentages = [round(100 * fraction) for fraction in fractions if fraction is not None]
    if max(percentages) > 100:
        yield "Over 100% means that the metric moves by more than the whole gap."
    if min(percentages) < 0:
        yield "A negative percentage means that the metric moves in the opposite direction."


def _evidence(run: Run, check: Check, row: int, share: str) -> Evidence:
    point, ranked = check.curve[row], [each for each in check.curve if not each.given]
    smaller, larger = ([getattr(each, share) for each in part] for part in (ranked[:row], ranked[row + 1 :]))
    interval, chance = point.intervals[share], check.random_shares(row, share)
    mask = run.attribution.summary.mask if run.attribution else None
    if point.given or (run.origin(point) == "learned" and mask and not mask.sizes):  # it is on no curve
        return Evidence(interval, None, None, chance)
    if mask and mask.sizes and smaller and ranked[row - 1].k < mask.sizes[0]:  # it was not trained at that size
        smaller = []
    return Evidence(interval, smaller[-1] if smaller else None, larger, chance)


def _curve_caveats(run: Run, validation: Validation, row: int) -> Iterator[str]:
    _, check = validation.quoted
    point, ranked = check.curve[row], [each for each in check.curve if not each.given]
    if run.attribution and validation.level == "edge" and not point.given and point.k != run.attribution.size:
        yield f"The run's circuit has {run.attribution.size:,} edges. This is the nearest size that was validated."
    if run.attribution and point.k > units(run.attribution.graph, validation.level) / 2:
        yield f"That is most of the model's {validation.unit}, so it says little. Validate with a smaller --k."
    falls = [((a.faithfulness or 0) - (b.faithfulness or 0), a, b) for a, b in itertools.combinations(ranked, 2)]
    fall, *ends = max(falls, key=lambda each: each[0], default=(0, point, point))
    if fall > NEAR / 2 and not point.given:
        high, low = (f"{end.faithfulness:.0%} at {end.k:,} {validation.unit}" for end in ends)
        yield f"Faithfulness is not monotone: it falls from {high} to {low}. Do not quote one size alone."
    discovered = validation.curve[row].faithfulness
    if check is validation and not point.given:
        yield "The circuit is tested on the pairs that it was found on, which flatters it."
    elif discovered is not None and point.faithfulness is not None and abs(discovered - point.faithfulness) > NEAR:
        yield f"On the discovery pairs the faithfulness is {discovered:.0%}, so it depends on the pairs."


def control(run: Run, result: Control) -> Finding:
    changes, bucket, edges = result.dtsld, run.settings.bucket, result.edges

    def said(key: str, form: str) -> str:
        return show(getattr(changes, key), form)

    share = said("specific", ".0%")
    if (changes.specific.value or 0) < 0:
        share = f"none: it comes to {share}, because distractors move TSLD that way more than the truth does"
    detail = (
        f"On {count(changes.answers, 'wrong answer')} of all buckets, the truth changes TSLD by "
        f"{said('truth', '+.3f')} on average, and a distractor (a wrong answer as long as the truth) by "
        f"{said('distractor', '+.3f')}. The share of bucket {bucket}'s dTSLD that is specific to the truth is "
        f"{share}. dTSLD correlates with the distractor's at r = {said('r', '.2f')}, and with the "
        f"answers' difference in length at r = {said('r_length', '.2f')}."
    )
    if not edges or not edges.halves:
        return Finding(specificity(result), detail)
    across = " and ".join(f"{share:.0%}" for share in edges.across)
    detail += (
        f" On {count(result.pairs, 'discovery record')}, the distractor finds {edges.same_records:.0%} of the "
        f"top {result.k:,} edges. Two halves of the real pairs share {edges.halves:.0%}, and each shares "
        f"{across} with the other half's distractors. By that yardstick, "
        f"{edges.specific:.0%} of the circuit is specific to the truth."
    )
    caveat = (
        "The share of the circuit comes from one split into halves, and has no interval. The records were chosen for "
        "the truth's dTSLD, which favours the truth."
    )
    return Finding(specificity(result), detail, [caveat])


def ablation(run: Run, validation: Validation) -> Finding:
    name, check = validation.quoted
    joint, by_size = check.joint[-1], sorted(check.components, key=lambda each: -abs(each.effect))
    largest, effect = by_size[0], Estimate(by_size[0].effect, by_size[0].interval)
    if not largest.effect:
        return Finding(f"No component has an effect at {validation.ablated_at}.", "")
    detail = (
        f"On the {name} pairs, ablating {largest.name} at {validation.ablated_at} changes {run.metric} by "
        f"{show(effect, '+.3g')}. The top {joint.top} by score together change it by "
        f"{show(Estimate(joint.effect, joint.interval), '+.3g')}, and the whole {validation.baseline} run by "
        f"{check.corrupt - check.clean:+.3g}."
    )
    caveats = _describe_earlier_effects(run, check)
    if check.distinct < ENOUGH or not effect.interval or not excludes_zero(effect):
        return Finding("The pairs are too few, or disagree too much, to name the largest effect.", detail, caveats)
    least = min(map(abs, effect.interval))
    rivals = [each.name for each in by_size[1:] if max(map(abs, each.interval or [each.effect])) >= least]
    if rivals:
        others = ", ".join(rivals[:5]) + f" and {len(rivals) - 5} more" * (len(rivals) > 5)
        caveats.append(f"In size, its interval overlaps those of {others}.")
    rank = "one of the largest exact effects" if rivals else "the largest exact effect"
    return Finding(f"{largest.name} has {rank} when ablated at {validation.ablated_at}.", detail, caveats)


def _describe_earlier_effects(run: Run, check: Check) -> list[str]:
    """Name the top components whose effect lies mostly before the last position, and those that have none."""
    earlier_effects = []
    relays = []
    for component in check.components:
        if component.all_positions_effect is None:
            continue
        total_effect = Estimate(component.all_positions_effect, component.all_positions_interval)
        if component.relay:
            relays.append(component.name)
        elif excludes_zero(total_effect) and abs(component.all_positions_effect) > 2 * abs(component.effect):
            earlier_effects.append(f"{component.name} by {show(total_effect, '+.3g')}")
    sentences = []
    if earlier_effects:
        sentences.append(
            "Some top components act mostly before the last position. Ablated at every position, they change "
            f"{run.metric} as follows: {', '.join(earlier_effects)}."
        )
    if relays:
        sentences.append(f"These have high scores, but almost no effect even at every position: {', '.join(relays)}.")
    return sentences
