"""The command line. Each command parses its flags, calls the Python API and prints.

The summaries are imported only when there is one to print, so that `--help` needs no PyTorch.
"""

import io
import os
import sys
from functools import partial
from typing import TYPE_CHECKING, Any

import click

import cmc
from cmc.commands import options
from cmc.errors import InputError
from cmc.models.errors import ModelError
from cmc.study.settings import CHOICES, EXPLAINED

if TYPE_CHECKING:
    from cmc.pipeline.study import Event, Study


class _Command(click.Command):
    def invoke(self, ctx: click.Context) -> None:
        command = partial(super().invoke, ctx)
        if "LOCAL_RANK" not in os.environ or os.environ.get("WORLD_SIZE", "1") == "1":
            command()
            return
        from cmc.pipeline.ranks import together

        together(command, ctx.params.get("device", "cpu"))


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(cmc.__version__, prog_name="cmc")
def commands() -> None:
    """Find, prove and steer the circuits that write a language model's stated confidence."""


commands.command_class = _Command


def _show(study: "Study", event: "Event", in_a_run: bool = False) -> None:
    from cmc.commands.summary import describe

    if text := describe(study, event, in_a_run):
        click.echo(text)


@commands.command()
@options.elicitation
@options.attribution
@options.validation
@options.recalibration
def run(**flags: Any) -> None:
    """The whole study: attribute, validate, explain, recalibrate and report."""
    names = ("k", "mib", "random_circuits", "positions", "control", "components", "sweep_size")
    later = {name: flags.pop(name) for name in names}
    study = cmc.new_study(**flags, listener=partial(_show, in_a_run=True))
    study.run(**later)
    path = study.folder.path
    click.echo(f"\nReport: {path / 'report.html'}\nExplore: {path / 'explore.html'}\nRun folder: {path}")


@commands.command()
@options.elicitation
def elicit(**flags: Any) -> None:
    """Ask the questions, and record answers, grades and confidences."""
    study = cmc.new_study(**flags, listener=_show)
    study.elicit()
    click.echo(f"Run folder: {study.folder.path}")


@commands.command()
@options.elicitation
@options.attribution
def attribute(**flags: Any) -> None:
    """Elicit, score every edge, and print the top components."""
    study = cmc.new_study(**flags, listener=_show)
    study.attribute()
    click.echo(f"Run folder: {study.folder.path}")


@commands.command()
@click.argument("run")
@options.validation
@click.option("--greedy", is_flag=True, help="Choose each circuit's edges greedily, back from the logits.")
@options.choice("--ablation", "What the edges outside a circuit carry, and what replaces a component.")
@options.choice("--level", "node: circuits of the top k heads and MLPs.")
@click.option("--circuit", metavar="FILE", help="Add this edge list to the validated circuits.")
@click.option("--max-pairs", type=click.IntRange(1), help="Of discovery and of held-out pairs.  [default: all]")
@options.reopening
def validate(run: str, model: str | None, device: str, memory: int | None, **flags: Any) -> None:
    """Prove a run's circuit: faithfulness, completeness, exact ablations and the controls."""
    cmc.open_study(run, model=model, device=device, memory=memory, listener=_show).validate(**flags)


@commands.command()
@click.argument("run")
@click.option("--top", type=click.IntRange(0), default=EXPLAINED, show_default=True, help="Components to explain.")
@click.option("--component", "components", multiple=True, metavar="NAME", help="Explain this one too; repeat it.")
@options.reopening
def explain(run: str, top: int, components: tuple[str, ...], **where: Any) -> None:
    """Say what the top components read and write, and write explore.html."""
    study = cmc.open_study(run, **where, listener=_show)
    study.explain(top, components)
    click.echo(f"Explore: {study.folder.path / 'explore.html'}")


@commands.command()
@click.argument("runs", nargs=-1, required=True)
@click.option("--k", type=click.IntRange(1), help="Edges in each circuit.  [default: the run's circuit size]")
def compare(runs: tuple[str, ...], k: int | None) -> None:
    """Show how the circuits of several runs overlap, and where each lies by layer."""
    from cmc.commands.summary import comparison

    if len(runs) < 2:
        raise click.UsageError("Give two or more runs to compare.")
    click.echo(comparison(cmc.open_study(runs[0]).compare(*runs[1:], k=k)))


@commands.command()
@click.argument("run")
@options.recalibration
@click.option("--apply", metavar="RUN", help="Evaluate that run's intervention here, and fit none.")
@click.option("--protocol", type=click.Choice(CHOICES["protocol"]), help="Must be the run's own.")
@click.option("--split-seed", type=options.SEED, help="Find and steer the circuit again on this split, in RUN/splits/.")
@options.reopening
def recalibrate(run: str, model: str | None, device: str, memory: int | None, **flags: Any) -> None:
    """Steer the circuit toward calibrated confidence, and compare with the baselines."""
    cmc.open_study(run, model=model, device=device, memory=memory, listener=_show).recalibrate(**flags)


@commands.command()
@click.argument("run")
@click.option("--control", is_flag=True, help="Also train and judge an adapter outside the circuit.")
@options.reopening
def tune(run: str, control: bool, **where: Any) -> None:
    """Train a small LoRA adapter with which the model itself states a calibrated confidence."""
    study = cmc.open_study(run, **where, listener=_show)
    study.tune(control)
    click.echo(f"Adapter: {study.folder.path / 'adapter'}")


@commands.command()
@click.argument("runs", nargs=-1, required=True)
def report(runs: tuple[str, ...]) -> None:
    """Write report.html, with its figures and tables, in the first run. Several runs are compared."""
    click.echo(f"Report: {cmc.open_study(runs[0], listener=_show).report(*runs[1:])}")


@commands.command()
@click.argument("run")
@click.argument("question", required=False)
@click.option("--choice", "choices", multiple=True, help="An option of a multiple-choice question; repeat it.")
@click.option("--context", default="", metavar="TEXT", help="A passage to show before the question.")
@click.option("--file", metavar="FILE", help="Answer all of its questions. It is read as --dataset is.")
@click.option("--to", metavar="OUT.jsonl", help="Where --file's replies go; the same command resumes them.")
@click.option("--column", "columns", multiple=True, metavar="ROLE=NAME", help="Name an unusual column of --file.")
@click.option("--steer", is_flag=True, help="For --file: add the raw and recalibrated confidence, which is slower.")
@click.option("--max-error", type=float, metavar="E", help="Abstain so that at most this share of answers is wrong.")
@options.reopening
def ask(run: str, question: str | None, choices: tuple[str, ...], context: str, file: str | None, **flags: Any) -> None:
    """Answer a question or a file of them, with the probability that each answer is right."""
    from cmc.commands.summary_replies import answered, reply

    alone = question is not None and file is None and not any(flags[name] for name in ("to", "columns", "steer"))
    if not alone and not (file and flags["to"] and question is None and not choices and not context):
        raise click.UsageError(
            "Give a question with any --choice and --context, or --file with --to and any --column and --steer."
        )
    if file is not None:
        click.echo(answered(cmc.ask_file(run, file, **flags)))
        return
    where = {name: flags[name] for name in ("model", "device", "memory")}
    recalibrator, max_error = cmc.load_recalibrator(run, **where), flags["max_error"]
    promise = None if max_error is None else recalibrator.intervention.probability.promise(max_error)
    click.echo(reply(recalibrator.ask(question or "", choices, context=context, max_error=max_error), promise))


@commands.command()
@click.argument("run")
@click.option("--to", required=True, metavar="FILE", help="Its extension, .json or .pt, picks the format.")
@click.option("--k", type=click.IntRange(1), help="Edges in the circuit.  [default: the run's circuit size]")
@click.option("--model", help="Where the run's model is now, if it has moved.")
@click.option("--force", is_flag=True, help="Replace the file even if it is not an export as CMC left it.")
def export(run: str, to: str, k: int | None, model: str | None, force: bool) -> None:
    """Write a run's scores and circuit for hannamw/EAP-IG and MIB."""
    from cmc.commands.summary import exported
    from cmc.results.attribution import AttributionResult

    study = cmc.open_study(run, model=model)
    click.echo(exported(study.export(to, k, force=force), AttributionResult.load(study.folder), to))


def main() -> None:
    # Huge pages spare the CPU path most of its page faults. PyTorch reads this when it first allocates.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        commands()
    except (InputError, ModelError) as error:
        sys.exit(f"Error: {error}")
    except (MemoryError, RuntimeError) as error:
        from cmc.models.memory import is_out_of_memory

        if not is_out_of_memory(error):
            raise
        sys.exit(
            "Error: out of memory, even for the smallest batch. Free some, or use half precision or a smaller model."
        )
    except OSError as error:
        sys.exit(f"Error: {error}. Check the path, its permissions and the free space, then run the command again.")
