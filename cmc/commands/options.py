"""The flags that commands share. A setting that is left out is None here, and takes its default later."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import click

from cmc.study.settings import ANSWER_TOKENS, CHOICES, DEFAULT_MODEL, LEAST

F = TypeVar("F", bound=Callable[..., Any])

SEED = click.IntRange(-(2**63), 2**64 - 1)  # what PyTorch takes


def integers(flag: str, least: int, most: int | None, help: str) -> Callable[[Any], Any]:
    """An option that takes whole numbers with commas between them."""

    def parse(ctx: click.Context, param: click.Parameter, value: str | None) -> tuple[int, ...] | None:
        return None if value is None else tuple(click.IntRange(least, most)(n, param, ctx) for n in value.split(","))

    return click.option(flag, callback=parse, metavar="N,N,...", help=help)


def _finite(ctx: click.Context, param: click.Parameter, value: float | None) -> float | None:
    if value is not None and not math.isfinite(value):
        raise click.BadParameter("it must be a finite number.")
    return value


def _bytes(ctx: click.Context, param: click.Parameter, gigabytes: float | None) -> int | None:
    return int(gigabytes * 2**30) if _finite(ctx, param, gigabytes) and gigabytes else None


def _steps(ctx: click.Context, param: click.Parameter, value: str | None) -> int | str | None:
    return value if value in (None, "auto") else int(click.IntRange(1, 10_000)(value, param, ctx) or 0)


def _group(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    def apply(command: F) -> F:
        for option in reversed(options):
            command = option(command)
        return command

    return apply


def choice(flag: str, help: str) -> Callable[[Any], Any]:
    choices = CHOICES[flag.removeprefix("--")]
    return click.option(flag, type=click.Choice(choices), help=f"{help}  [default: {choices[0]}]")


hardware = _group(
    click.option("--device", default="auto", help="auto, cpu, cuda or cuda:N."),
    click.option(
        "--memory",
        type=click.FloatRange(0, min_open=True),
        callback=_bytes,
        metavar="GB",
        help="Budget for activations.  [default: 1.5 on a CPU, 60% of what is free on a GPU]",
    ),
)

reopening = _group(click.option("--model", help="Where the run's model is now, if it has moved."), hardware)

elicitation = _group(
    click.option("--model", help=f"The hub id or folder of a model or a LoRA adapter.  [default: {DEFAULT_MODEL}]"),
    click.option("--dataset", help="popqa, mmlu, nq_open, a file or a folder.  [default: bundled questions]"),
    click.option(
        "--column",
        "columns",
        multiple=True,
        metavar="ROLE=NAME",
        help="Name an unusual column, as in question=prompt; repeat it. With model_answer=NAME and correct=NAME, "
        "the file brings its own answers and grades.",
    ),
    click.option("--limit", type=click.IntRange(1), help="Use a random sample of this many."),
    click.option("--seed", type=SEED, help="For every random choice but the split.  [default: 0]"),
    click.option("--split-seed", type=SEED, help="Deals the questions, or pairs, into two parts.  [default: 0]"),
    click.option("--out", metavar="RUN", help="The run folder; the same command resumes it.  [default: in runs/]"),
    click.option("--from", "earlier", metavar="RUN", help="Start from this run's settings and reuse its records."),
    choice("--dtype", "Of the matrix products."),
    choice("--protocol", "paper: no split, the left rule, all of bucket 1."),
    choice("--grader", "How open answers are graded."),
    click.option("--prompts", metavar="FILE", help="A TOML file that overrides the prompts."),
    click.option(
        "--max-answer-tokens",
        type=click.IntRange(LEAST["max_answer_tokens"]),
        metavar="N",
        help=f"The most tokens generated for an answer.  [default: {ANSWER_TOKENS}]",
    ),
    integers("--high", 0, 100, "TSLD's high set.  [default: 70,75,80,85,90,99]"),
    integers("--low", 0, 100, "TSLD's low set.  [default: 0,10,15,20,25,30]"),
    choice("--inject", "What replaces a wrong answer."),
    click.option(
        "--tau",
        type=click.FloatRange(0),
        callback=_finite,
        help="The buckets' threshold.  [default: RMS(dTSLD) / 2]",
    ),
    hardware,
)

attribution = _group(
    click.option("--pairs", metavar="FILE", help="Score your own clean and corrupt texts in place of a dataset."),
    click.option("--max-pairs", type=click.IntRange(1), help="The most pairs to score.  [default: 128]"),
    choice("--bucket", "The bucket to discover the circuit on."),
    choice("--lengths", "matched: only pairs whose differences in answer length cancel."),
    choice("--task", "retrieval: the circuit that recalls the answer. ioi and greater-than bring their own pairs."),
    click.option(
        "--metric",
        type=click.Choice(CHOICES["metric"]),
        help="For pairs.  [default: the task's, or logit-diff if the file has answers, else tsld if it is safe]",
    ),
    click.option(
        "--hold-out",
        type=click.FloatRange(0, 1, max_open=True),
        metavar="SHARE",
        help="Of the pairs, kept back for validation.  [default: 0 for --pairs, 0.5 for a built-in task]",
    ),
    click.option("--bos/--no-bos", default=None, help="For pairs: start with a BOS.  [default: as the tokenizer]"),
    choice("--method", "mask learns a ranking whose top edges work alone, at many sizes."),
    click.option(
        "--edges",
        type=click.IntRange(1),
        help="In the mask's reported circuit.  [default: 0.1% of all]",
    ),
    click.option("--steps", callback=_steps, metavar="N|auto", help="Integration steps.  [default: 5]"),
    choice("--rule", "Where on the path the steps lie."),
)

validation = _group(
    integers("--k", 0, None, "Circuit sizes.  [default: 100,500,1000,2000,3000,6000,10000,30000 and the run's size]"),
    click.option(
        "--mib", is_flag=True, default=None, help="Also give MIB's CPR and CMD, which take 20 large circuits."
    ),
    click.option("--random-circuits", type=click.IntRange(0, 100), help="For each size.  [default: 1]"),
    click.option(
        "--positions",
        type=click.Choice(CHOICES["positions"]),
        help="Where a component is ablated.  [default: last for TSLD, else all]",
    ),
    click.option("--control/--no-control", default=None, help="Distractors, and a mask's retraining.  [default: on]"),
)

recalibration = _group(
    click.option(
        "--components",
        type=click.Choice(CHOICES["components"]),
        default="score",
        show_default=True,
        help="How the 10 steered components are chosen. effect needs `validate`; random is a control.",
    ),
    click.option(
        "--sweep-size",
        type=click.IntRange(LEAST["sweep_size"]),
        help="Fit questions to sweep alpha on.  [default: 64; paper: all]",
    ),
)
