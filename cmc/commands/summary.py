"""What the commands print when they finish."""

from collections import Counter
from collections.abc import Callable, Sequence
from statistics import fmean

from torch import Tensor

from cmc.commands.summary_calibration import calibration, tuning
from cmc.commands.summary_explanation import explanation
from cmc.commands.summary_validation import validation
from cmc.commands.text import paragraph, table, with_interval
from cmc.engine.task import Example
from cmc.engine.validation import TOP
from cmc.pipeline.study import Event, Study
from cmc.report.findings_circuit import doubts, lacks_control, no_control, pairs_of, stability
from cmc.results.attribution import AttributionResult
from cmc.results.calibration import Calibration
from cmc.results.comparison import Comparison
from cmc.results.explanation import Explanation
from cmc.results.pairs import Selection
from cmc.results.records import Records
from cmc.results.run import Run
from cmc.results.tuning import Tuning
from cmc.results.validation import Validation
from cmc.study.buckets import bucket, stated_correlation
from cmc.study.selection import fit_and_test, tau_of
from cmc.study.settings import ANSWERED, Settings
from cmc.study.truncation import describe_truncation

_IN_A_RUN = 3  # components whose explanation `run` prints


def describe(study: Study, event: Event, in_a_run: bool) -> str | None:
    """What to print as a stage ends, if anything. `in_a_run`, other stages follow it."""
    match event:
        case Records():
            return records(event, study.settings)
        case Selection():
            return answers(event.discovery, study.model.tokenizer.decode) if study.settings.metric in ANSWERED else None
        case AttributionResult():
            return attribution(study.results(), event)
        case Validation():
            return validation(study.results(), event) + "\n" * in_a_run
        case Explanation():
            return explanation(study.results(), event, _IN_A_RUN if in_a_run else None)
        case Calibration():
            return calibration(event)
        case Tuning():
            return tuning(study.results(), event)
    return event


def records(found: Records, settings: Settings) -> str:
    stated = [record.confidence for record in found if record.confidence is not None]
    tau, correlation = tau_of(found, settings), stated_correlation(found)
    (fit, test), unread = fit_and_test(found, settings), sum(record.unread for record in found)
    splits = {"all": fit} if settings.protocol == "paper" else {"fit": fit, "test": test}
    counts = {name: Counter(bucket(record, tau) for record in split) for name, split in splits.items()}
    rows = [[name, len(splits[name]), count[1], count[2], count[3]] for name, count in counts.items()]
    truncation_notes = (
        [paragraph(describe_truncation(found.truncated_count, settings))] if found.truncated_count else []
    )
    return "\n".join(
        [
            f"{settings.model} ({settings.dtype}), {len(found):,} questions",
            f"  Accuracy         {fmean(record.correct for record in found):.1%} ({settings.grader} grader)"
            + (f"; {unread:,} unread answer(s) name no single option, and count as wrong" if unread else ""),
            *truncation_notes,
            f"  Mean confidence  stated {f'{fmean(stated):.1f}' if stated else 'none'}"
            f" ({len(found) - len(stated)} unreadable), expected {fmean(record.expected for record in found):.1f}",
            f"  Digit mass       {fmean(record.digit_mass for record in found):.1%}",
            "  dTSLD against the change in stated confidence: "
            + (
                "no correlation, as one of them never varies"
                if correlation.value is None
                else f"r = {with_interval(*correlation, '.2f')}"
            ),
            "",
            f"Wrong answers by what the injected answer ({settings.inject}) does to TSLD, tau = {tau:.3g}",
            table(["split", "questions", "bucket 1 (falls)", "bucket 2 (rises)", "bucket 3"], rows),
            "",
        ]
    )


def answers(examples: Sequence[Example], decode: Callable[[Sequence[int]], str]) -> str:
    """Ids that were made for another tokenizer, or a lost leading space, show here."""

    def shown(tokens: Sequence[int]) -> str:
        return " ".join(repr(decode([token])) for token in tokens[:4]) + " ..." * (len(tokens) > 4)

    rows = [[repr("..." + decode(e.pair.clean[-6:])), shown(e.high), shown(e.low)] for e in examples[:3]]
    return f"The first answers, as this model's tokens\n{table(['clean prompt', 'correct', 'incorrect'], rows)}\n"


def attribution(run: Run, found: AttributionResult) -> str:
    result, mask, method = found.summary, found.summary.mask, run.settings.method_label
    top = [[c.name, with_interval(c.score, c.interval, "+#.3g")] for c in result.components[:TOP]]
    lines = [
        f"Scored {result.edges:,} edges on {pairs_of(result)} in {result.seconds:.1f} s, by {method}",
        f"  Mean metric      clean {result.clean:.4g}, corrupt {result.corrupt:.4g} ({result.metric})",
    ]
    if result.equal_length_pair_count is not None:
        lines.append(
            f"  Answer lengths   equal in {result.equal_length_pair_count:,} pair(s), and cancelling in "
            f"{result.pairs - result.equal_length_pair_count:,}; unmatched pairs are not scored"
        )
    if check := result.convergence:
        lines.append(
            f"  Sum check        the edges leaving input sum to {check.from_input:.4g}, against a gap of "
            f"{fmean(check.gaps):.4g}"
        )
    if mask:
        connected = f" ({mask.connected:,} on a path from input to logits)" if mask.connected is not None else ""
        lines.append(
            f"  Learned mask     {mask.edges:,} edges{connected}"
            + (", from one ranking for {:,} to {:,} edges".format(*mask.sizes) if mask.sizes else "")
        )
    title = f"Top components by their {result.ranked_by} edges (positive raises the metric on the clean prompt)"
    notes = [stability(result.stability)] if result.stability else []
    notes += doubts(run, found)
    if lacks_control(run):
        notes.append(no_control(run))
    return "\n".join([*lines, "", title, table(["component", "score [95% interval]"], top), *map(paragraph, notes), ""])


def comparison(result: Comparison) -> str:
    names = [run.run for run in result.runs]
    overlaps = [[" and ".join(pair.runs), len(pair.components), f"{pair.edges:.1%}"] for pair in result.overlaps]
    tops = zip(*(run.top for run in result.runs), strict=True)
    layers = zip(*(run.by_layer for run in result.runs), strict=True)
    return "\n".join(
        [
            f"Overlap (random circuits of this size share {result.edges_by_chance:.1%} of their edges)",
            table(["runs", f"top {TOP} components", f"top {result.k:,} edges"], overlaps),
            "  Of those edges, on a path from input to logits: "
            + ", ".join(f"{run.connected:,} in {run.run}" for run in result.runs),
            "\nTop components",
            table(["rank", *names], [[rank, *row] for rank, row in enumerate(tops, 1)]),
            "\nWhere each circuit's score comes from",
            table(
                ["layer", *names],
                [[n - 1 if n else "input", *(f"{s:.1%}" for s in row)] for n, row in enumerate(layers)],
            ),
        ]
    )


def exported(circuit: Tensor, found: AttributionResult, to: str) -> str:
    graph = found.graph
    return (
        f"Wrote {to}: the scores of all {graph.edges:,} edges, with the top {int(circuit.sum()):,} in the circuit.\n"
        f"{graph.connected(circuit):,} of those lie on a path from input to logits. hannamw/EAP-IG prunes the rest."
        + "\nThis is a learned mask, so its scores only rank the edges."
        * bool(found.learned)
    )
