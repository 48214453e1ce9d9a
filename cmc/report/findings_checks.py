"""Whether a circuit is the model's own: how a learned one fares when it is learned again, and what others found."""

from collections.abc import Iterator, Sequence
from pathlib import PurePath

from cmc.engine.circuit import Circuit
from cmc.engine.graph import Graph
from cmc.engine.validation import Point
from cmc.report.blocks import Finding, count, estimate, show
from cmc.report.verdicts import ENOUGH
from cmc.results.attribution import AttributionResult
from cmc.results.run import Run
from cmc.results.validation import Retraining, Validation
from cmc.study.checks import top

# Wang et al. (arXiv 2211.00593), in GPT-2 small, as layer.head.
IOI_HEADS = {
    "name movers": "9.9 9.6 10.0",
    "backup name movers": "9.0 9.7 10.1 10.2 10.6 10.10 11.2 11.9",
    "negative name movers": "10.7 11.10",
    "subject inhibition": "7.3 7.9 8.6 8.10",
    "induction": "5.5 5.8 5.9 6.9",
    "duplicate token": "0.1 0.10 3.0",
    "previous token": "2.2 4.11",
}
_GPT2 = Graph(12, 12)


def checks_of(run: Run, validation: Validation, row: int) -> Iterator[Finding]:
    """Of the run's own circuit, which is in this row of the curve."""
    point, found = validation.quoted[1].curve[row], run.attribution
    if validation.retraining:
        yield _retrained(validation, validation.retraining, row)
    elif run.origin(point) == "learned":
        why = "Those checks are part of `validate`, under its default ablation and without --no-control."
        if found and found.summary.mask and not found.summary.mask.sizes:
            why = f"An earlier release learned this mask. For one that can be checked: {run.again()}"
        yield Finding("The learned circuit has not been checked against another seed or shuffled targets.", why)
    if found and (run.settings.task, PurePath(run.settings.model).name, found.graph) == ("ioi", "gpt2", _GPT2):
        yield _beside_wang(run, found, validation, point)


def _retrained(validation: Validation, again: Retraining, row: int) -> Finding:
    check = validation.quoted[1]
    own, reseeded, shuffled = check.curve[row], again.reseeded[row], again.shuffled[row]

    def figures(point: Point) -> str:
        return f"{show(estimate(point, 'faithfulness'), '.0%')} at r = {show(estimate(point, 'r'), '.2f')}"

    detail = (
        f"The {own.k:,} learned edges restore {figures(own)}. Learned against shuffled targets, as many restore "
        f"{figures(shuffled)}. Learned from another seed, they restore {figures(reseeded)}, and "
        f"{again.overlaps[row]:.0%} of them are the same edges."
    )
    caveats = ["Every training starts from the same scores, which raises their overlap."]
    if again.overlaps[row] < 0.8:
        caveats.append("The circuit is one of several, so do not read much into a single edge.")
    if check.distinct < ENOUGH:
        return Finding("There are too few pairs to compare the training with its shuffled control.", detail, caveats)
    if _beats(own, shuffled):
        return Finding("Training against shuffled targets does not reach the same result.", detail, caveats)
    headline = "The learned circuit is not shown to beat one that was trained against shuffled targets."
    alike = "Where the pairs' gaps are alike, shuffling changes the targets little, so an honest circuit can fail this."
    return Finding(headline, detail, [alike, *caveats])


def _beats(own: Point, other: Point) -> bool:
    """Whether it is nearer to 1 than the other's whole interval in faithfulness or r, and further in neither."""

    def nearer(one: Point, than: Point, share: str) -> bool:
        value, bounds = getattr(one, share), than.intervals.get(share)
        return value is not None and bounds is not None and abs(1 - value) < max(bounds[0] - 1, 1 - bounds[1])

    shares = ("faithfulness", "r")
    return any(nearer(own, other, s) for s in shares) and not any(nearer(other, own, s) for s in shares)


def _beside_wang(run: Run, found: AttributionResult, validation: Validation, point: Point) -> Finding:
    (edge_mask,) = top(found, [point.k], validation.level, run.choice != "top")
    nodes = set(Circuit.of(found.graph, edge_mask).pruned().nodes)
    return compare_with_wang([name for name in found.components if name in nodes and name.startswith("a")])


def compare_with_wang(ranked_heads: Sequence[str]) -> Finding:
    """Compare a circuit's heads, ranked by score magnitude, with the published ones.

    A large circuit contains nearly every head, so the headline counts at most as many heads as were published.
    """
    heads_by_role = {
        role: {"a" + head.replace(".", ".h") for head in heads.split()} for role, heads in IOI_HEADS.items()
    }
    published_heads = set().union(*heads_by_role.values())
    published_fraction = len(published_heads) / (_GPT2.layers * _GPT2.heads)
    top_heads = set(ranked_heads[: len(published_heads)])
    is_truncated = len(top_heads) < len(ranked_heads)
    subject = count(len(top_heads), "highest-scoring head" if is_truncated else "head")
    headline = (
        f"Wang et al. found {len(published_heads)} heads for this task. They include {len(top_heads & published_heads)}"
        f" of the circuit's {subject}, where chance is {len(top_heads) * published_fraction:.1f}."
    )
    role_counts = [f"{role}, {len(heads & top_heads)} of {len(heads)}" for role, heads in heads_by_role.items()]
    detail = (
        f"By their roles in arXiv 2211.00593: {'; '.join(role_counts)}. Only heads on a path from input to logits "
        "count, and chance is the mean for as many random heads."
    )
    if is_truncated:
        detail += (
            f" The whole circuit has {len(ranked_heads)} heads, with {len(published_heads.intersection(ranked_heads))} "
            f"of theirs, where chance is {len(ranked_heads) * published_fraction:.1f}."
        )
    caveats = []
    if heads_by_role["previous token"].difference(ranked_heads):
        caveats.append("Patching misses a head that acts only before the prompts differ, as a previous-token head can.")
    return Finding(headline, detail, caveats)
