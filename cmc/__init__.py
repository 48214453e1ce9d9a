"""Confidence Mover Circuits: find, prove and steer what writes a model's stated confidence."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cmc.arguments import validate_arguments
from cmc.errors import InputError

if TYPE_CHECKING:
    import torch

    from cmc.api import Model
    from cmc.pipeline.asking import Answered
    from cmc.pipeline.study import Listener, Study
    from cmc.report.explore import Page
    from cmc.results.attribution import AttributionResult
    from cmc.results.explanation import Explanation
    from cmc.results.run import Run
    from cmc.study.asking import Recalibrator

__version__ = "0.7.0"

# A wheel holds kernels/ and models/ inside this package. In a checkout they lie beside it.
if not (Path(__file__).parent / "kernels").is_dir():
    __path__.append(str(Path(__file__).parent.parent))


@validate_arguments
def load(
    name: str | Path | Any,
    *,
    tokenizer: Any = None,
    device: "str | torch.device" = "auto",
    dtype: "str | torch.dtype" = "auto",
    memory: float | None = None,
    bos: bool | None = None,
) -> "Model":
    """Load a model by its hub id or folder, or copy a transformers or PEFT model that comes with its `tokenizer`.

    `memory` is the budget for activations in bytes. `bos` says whether a text starts with a BOS token. By default it
    does if the model's tokenizer adds one.
    """
    from cmc.api import Model

    options = str(device), str(dtype).removeprefix("torch."), _to_byte_count(memory), bos
    if not isinstance(name, str | os.PathLike):
        return Model.copy_of(name, tokenizer, *options)
    if tokenizer is not None:
        raise InputError("`tokenizer` is for a model in memory. A hub id or a folder brings its own.")
    model = Model(os.fspath(name), *options)
    _ = model.budget  # which loads the weights, so that a model that cannot be loaded fails here
    return model


@validate_arguments
def new_study(
    *,
    out: str | Path | None = None,
    earlier: str | Path | None = None,
    prompts: str | Path | None = None,
    device: str = "auto",
    memory: float | None = None,
    listener: "Listener | None" = None,
    **settings: Any,
) -> "Study":
    """Begin or resume a run in the folder `out`. Nothing is written, and no weights load, until a stage is called.

    `settings` are the flags of `cmc attribute`, such as `model` and `max_pairs`, and `earlier` is its `--from`.
    """
    from cmc.pipeline.plan import plan
    from cmc.pipeline.study import Study, notes_to_stderr

    return Study(
        *plan(settings | {"prompts": prompts}, out, earlier, device, _to_byte_count(memory)),
        listener or notes_to_stderr,
    )


@validate_arguments
def open_study(
    run: str | Path,
    *,
    model: "str | Path | Model | None" = None,
    device: str = "auto",
    memory: float | None = None,
    listener: "Listener | None" = None,
) -> "Study":
    """Continue a stored run. `model` is its model if that is loaded, or its folder if it has moved."""
    from cmc.pipeline.plan import model_of
    from cmc.pipeline.study import Study, notes_to_stderr
    from cmc.results.folder import RunFolder

    folder = RunFolder(run)
    settings = folder.settings()
    return Study(
        settings,
        model_of(settings, model, device, _to_byte_count(memory)),
        folder,
        listener=listener or notes_to_stderr,
    )


@validate_arguments
def load_run(run: str | Path) -> "Run":
    """A run's results, without its model."""
    from cmc.results.folder import RunFolder
    from cmc.results.run import Run

    return Run.load(RunFolder(run))


@validate_arguments
def explore(source: "str | Path | AttributionResult", explanation: "Explanation | None" = None) -> "Page":
    """The page of a run folder, or of some scores and their explanation. A notebook shows it, and it can be saved."""
    from dataclasses import replace

    from cmc.report.explore import Page
    from cmc.results.records import Records
    from cmc.results.run import Run

    if isinstance(source, str | os.PathLike):
        run = load_run(source)
    else:
        run = Run("scores", "RUN", source.settings, Records(), source)
    return Page.of(replace(run, explanation=explanation or run.explanation))


@validate_arguments
def load_recalibrator(
    run: str | Path, *, model: "str | Path | Model | None" = None, device: str = "auto", memory: float | None = None
) -> "Recalibrator":
    """Load a recalibrated run's model and intervention. `run` is its folder, or the intervention's file.

    `model` is as in `open_study`, and `memory` is the budget for activations in bytes.
    """
    from cmc.pipeline.plan import model_of
    from cmc.study.asking import Recalibrator
    from cmc.study.elicit import Interview
    from cmc.study.intervention import Intervention
    from cmc.study.steering_jobs import steerer_of

    intervention = Intervention.load(run)
    loaded = model_of(intervention.settings, model, device, _to_byte_count(memory))
    return Recalibrator(steerer_of(loaded), Interview.of(loaded.tokenizer, intervention.settings), intervention)


@validate_arguments
def ask_file(
    run: str | Path,
    file: str | Path,
    to: str | Path,
    *,
    columns: Sequence[str] = (),
    steer: bool = False,
    max_error: float | None = None,
    model: "str | Path | Model | None" = None,
    device: str = "auto",
    memory: float | None = None,
) -> "Answered":
    """Write a reply to each of a file's questions, as JSON Lines. See also `load_recalibrator`."""
    from cmc.pipeline import asking
    from cmc.pipeline.plan import model_of
    from cmc.study.intervention import Intervention

    intervention = Intervention.load(run)
    loaded = model_of(intervention.settings, model, device, _to_byte_count(memory))
    return asking.ask_file(loaded, intervention, os.fspath(file), to, columns, steer, max_error)


def _to_byte_count(memory: float | None) -> int | None:
    if memory is None:
        return None
    if not 0 <= memory < math.inf:
        raise InputError(f"`memory` must be a finite, non-negative number of bytes, but got {memory!r}.")
    return int(memory)
