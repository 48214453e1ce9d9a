"""Put the report together, as the contents of its files."""

import base64
import itertools
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import PurePath

from cmc import __version__
from cmc.files import get_display_name
from cmc.report.answers import confidence, examples
from cmc.report.blocks import Block, Cell, Chart, Note, Table
from cmc.report.calibration import calibration
from cmc.report.circuit import circuit
from cmc.report.comparison import comparison
from cmc.report.components import components
from cmc.report.explanation import explanation
from cmc.report.findings import findings
from cmc.report.published import published
from cmc.report.style import images, styled
from cmc.report.templates import encoded, filled
from cmc.report.validation import validation
from cmc.results.comparison import Comparison
from cmc.results.folder import INTERVENTION
from cmc.results.run import Run
from cmc.study.settings import DATASET_SETTINGS


def render(runs: Sequence[Run], circuits: Sequence[Comparison]) -> tuple[bytes, dict[str, bytes]]:
    """The page, and its figures and tables by their paths in the run. The first run is shown in full."""
    runs = [_remove_local_paths(run) for run in runs]
    run = runs[0]
    files: dict[str, bytes] = {}
    with styled():
        sections = {
            "Across runs": comparison(runs, circuits),
            "Beside the paper": published(runs),
            "Confidence": confidence(run),
            "Components": components(run),
            "Explanation": explanation(run),
            "Circuit": circuit(run),
            "Validation": validation(run),
            "Calibration": calibration(run),
            "Examples": examples(run),
            "Settings": _settings(run),
        }
        sections = assign_unique_names(sections)
        for block in (block for blocks in sections.values() for block in blocks):
            if isinstance(block, Chart):
                files |= {f"report/figures/{block.name}.{kind}": data for kind, data in images(block.figure).items()}
            elif isinstance(block, Table):
                files[f"report/tables/{block.name}.csv"] = encoded(block.csv())
    page = filled(
        "page.html",
        runs=runs,
        findings=findings(runs, circuits),
        sections={title: blocks for title, blocks in sections.items() if blocks},
        embed=lambda path: base64.b64encode(files[path]).decode(),
        version=__version__,
    )
    return page, files


def _remove_local_paths(run: Run) -> Run:
    """Return `run` without the paths that describe the author's machine, because the report is sent to others.

    The report's commands keep a path below the working directory, and otherwise use the run's name.
    """
    path = PurePath(run.path)
    if path.anchor or ".." in path.parts:
        run = replace(run, path=run.name)
    if run.transfer:
        source = PurePath(run.transfer.options["apply"])
        source_run = source.parent if source.name == INTERVENTION and source.parent.name else source
        options = run.transfer.options | {"apply": get_display_name(str(source_run))}
        run = replace(run, transfer=replace(run.transfer, options=options))
    return run


def assign_unique_names(sections: dict[str, list[Block]]) -> dict[str, list[Block]]:
    """Return `sections` with a numeric suffix on each chart or table name that an earlier one of its type has.

    A name decides the block's files and its anchor. Names are compared without case, as some file systems do.
    """
    used_names: set[tuple[type, str]] = set()

    def rename_block(block: Block) -> Block:
        if isinstance(block, Note):
            return block
        suffixed_names = (f"{block.name}-{index}" for index in itertools.count(2))
        candidates = itertools.chain([block.name], suffixed_names)
        name = next(candidate for candidate in candidates if (type(block), candidate.lower()) not in used_names)
        used_names.add((type(block), name.lower()))
        return replace(block, name=name)

    return {title: list(map(rename_block, blocks)) for title, blocks in sections.items()}


def _settings(run: Run) -> list[Block]:
    settings = run.settings
    values = asdict(settings) | {"model": run.model, "dataset" if settings.has_questions else "pairs": run.data}
    values["metric"] = settings.metric_name
    unused_names = {"prompts", *settings.unused}
    if settings.has_questions:
        if run.attribution:
            values["lengths"] = "any" if run.attribution.summary.equal_length_pair_count is None else "matched"
        values |= {f"prompt: {key}": text for key, text in (settings.prompts or {}).items()}
    else:
        unused_names |= DATASET_SETTINGS
        unused_names |= set() if settings.is_tsld else {"high", "low"}
    values = {key: value for key, value in values.items() if key not in unused_names}
    rows: list[list[Cell]] = [
        [key, ", ".join(map(str, value)) if isinstance(value, tuple) else value] for key, value in values.items()
    ]
    return [Table("settings", f"The settings of {run.name}", "", {"setting": "", "value": ""}, rows, folded=True)]
