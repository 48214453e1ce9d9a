"""An explanation in plain words, which the command, the report and the page all show."""

from collections.abc import Iterator, Sequence

from cmc.engine.intervals import Estimate
from cmc.report.blocks import count, excludes_zero, show
from cmc.results.explanation import Attended, Component, Explanation

DIRECT = 0.25  # with less of a component's score on its edge to `logits`, its tokens mean little
_LISTED = 0.1  # the attention that a role needs to be named


def describe(component: Component, explanation: Explanation) -> dict[str, str]:
    """A sentence or two under each of a few headings."""
    lines = {}
    if component.attends:
        lines["Attends"] = _attends(component, component.attends)
    if component.neurons:
        lines["Neurons"] = _neurons(component, len(component.neurons))
    lines |= {"Reads": _reads(component, explanation), "Writes": " ".join(_writes(component, explanation.metric))}
    return lines | {"Highest": _extreme(component, True), "Lowest": _extreme(component, False)}


def parting(explanation: Explanation, metric: str) -> str:
    """Where the clean and corrupt runs part."""
    gaps = [layer.gap.value or 0.0 for layer in explanation.layers]
    final = explanation.layers[-1].gap
    if not gaps[-1] or (final.interval and not excludes_zero(final)):
        return f"The mean gap in {metric} is {show(final, '+.3g')}, which cannot be told from zero."
    shares = [gap / gaps[-1] for gap in gaps]
    stays = max((layer + 1 for layer, share in enumerate(shares) if share < 0.5), default=0)
    steepest = max(range(len(shares) - 1), key=lambda layer: shares[layer + 1] - shares[layer])
    since = f"from layer {stays - 1}'s output on" if stays else "at every layer"
    return (
        f"Read at each layer, the clean-corrupt gap in {metric} is at least half of its final {show(final, '+.3g')} "
        f"{since}. It grows most in layer {steepest}, from {gaps[steepest]:+.3g} to {gaps[steepest + 1]:+.3g}."
    )


def _attends(component: Component, attends: Sequence[Attended]) -> str:
    named = [each for each in attends if max(each.clean.value or 0, each.corrupt.value or 0) >= _LISTED]
    listed = "; ".join(
        f"{each.to} {show(each.clean, '.0%')} (corrupt {each.corrupt.value:.0%})" for each in named[:3] or attends[:1]
    )
    article = "" if str(component.query).startswith(("position", "earlier")) else "the "
    return f"From {article}{component.query}, where it scores most in {component.query_share:.0%} of pairs: {listed}."


def _neurons(component: Component, total: int) -> str:
    if not (top := component.top_neurons):
        return "Its neurons' scores sum to zero."
    said = (
        f"Half of its score takes {top.count:,} of {total:,} neurons ({top.score:+.3g}), and half of their summed "
        f"magnitudes takes {top.by_magnitude:,}. Patching the {top.count:,} on {count(top.pairs, 'pair')} changes the "
        f"metric by {show(top.effect, '+.3g')}"
    )
    if not top.effect.interval:
        return said + ", on too few pairs for an interval."
    confirmed = excludes_zero(top.effect) and (top.effect.value or 0) * top.score < 0
    return said + (", in the direction that their score predicts." if confirmed else ", which does not confirm them.")


def _reads(component: Component, explanation: Explanation) -> str:
    main = max(component.inputs, key=lambda each: abs(each.score))
    sources = ", ".join(f"{source.name} ({source.score:+.2g})" for source in main.sources[:3]) or "nothing"
    if len(component.inputs) == 1:
        return f"Its strongest edges come from {sources}."
    scores = ", ".join(f"{each.name} {each.score:+.2g}" for each in component.inputs)
    said = f"Mostly through {main.name} ({scores}), whose strongest edges come from {sources}."
    if explanation.unequal and main.name == "k" and "input" in [source.name for source in main.sources[:3]]:
        said += (
            f" In {count(explanation.unequal, 'pair')} the prompts differ in length, and the edge from input to k also "
            "carries the effect of that: the extra tokens and the shifted positions."
        )
    return said


def _writes(component: Component, metric: str) -> Iterator[str]:
    if not component.promotes:
        yield "Its output at the last token is the same in both runs, so it promotes no token."
        return
    yield _describe_direct_score(component)
    if abs(component.direct_share or 0.0) < DIRECT:
        yield "It acts mainly through later components, so its tokens mean little."
    else:
        sides = (
            ("the high numbers", "the low ones") if metric == "tsld" else ("the correct answer", "the incorrect one")
        )
        if moves := [
            _moves(*each) for each in zip((component.correct, component.incorrect), sides, strict=True) if each[0]
        ]:
            yield f"It {' and '.join(moves)}."
    promotes, suppresses = (
        " ".join(repr(token).replace(" ", "␣") for token in each[:5])
        for each in (component.promotes, component.suppresses)
    )
    yield "Its output differs from pair to pair. On the examples, it" if component.by_example else "On average it"
    yield f"promotes {promotes} and suppresses {suppresses}."


def _describe_direct_score(component: Component) -> str:
    """Return a percentage if the edge to `logits` is between 0 and the total score, and otherwise both parts."""
    percentage = round(100 * (component.direct_share or 0.0))
    if 0 <= percentage <= 100:
        return f"{percentage}% of its score goes straight to the logits ({component.direct:+.3g})."
    indirect_score = component.score - component.direct
    return (
        f"Its score of {component.score:+.3g} is the sum of {component.direct:+.3g} straight to the logits and "
        f"{indirect_score:+.3g} through later components."
    )


def _moves(logits: Estimate | None, tokens: str) -> str:
    assert logits
    verb = (
        "has no clear effect on"
        if not excludes_zero(logits)
        else "promotes"
        if (logits.value or 0) > 0
        else "suppresses"
    )
    return f"{verb} {tokens} ({show(logits, '+.2g')} in logits)"


def _extreme(component: Component, highest: bool) -> str:
    first = (component.highest if highest else component.lowest)[0]
    return f"{first.score:+.3g} on pair {first.pair}, {first.text!r}"
