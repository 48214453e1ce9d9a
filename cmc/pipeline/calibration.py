"""The recalibration stage: fit a run's interventions or borrow another's, and keep how they are calibrated."""

import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from cmc.api import Model
from cmc.engine.validation import TOP
from cmc.errors import InputError
from cmc.pipeline.journal import Journal
from cmc.pipeline.records import load_checked_records
from cmc.results.attribution import AttributionResult
from cmc.results.calibration import Calibration
from cmc.results.folder import CALIBRATION, CONTROL, INTERVENTION, RECORDS, TRANSFER, TUNING, VALIDATION, RunFolder
from cmc.results.pairs import Selection
from cmc.results.records import Records
from cmc.results.serial import Json
from cmc.results.streams import read_streams
from cmc.results.tuning import ADAPTERS, Tuning
from cmc.results.validation import Validation
from cmc.study.elicit import Interview
from cmc.study.elicit_jobs import check_readout
from cmc.study.folds import MIN_QUESTIONS, Fold, own_fold, unseen_folds
from cmc.study.intervention import Intervention, fingerprint
from cmc.study.recalibration import Recalibration, raising
from cmc.study.settings import Settings

_SWEEP_SIZE = 64


def why_not(folder: RunFolder, fitting: bool) -> str | None:
    """Why this run cannot be recalibrated, if it cannot."""
    settings = folder.settings()
    if not settings.has_questions or (settings.task != "confidence" and fitting):
        return f"{folder.path} is not a confidence study of a dataset. Recalibrate a run of `attribute --dataset`."
    folder.need(RECORDS, "attribute")
    fit, test = map(len, _own_fold(folder))
    if min(fit, test) < MIN_QUESTIONS:
        return f"{folder.path} has {fit} fit and {test} test questions, which is too few. Raise --limit."
    return None


def fit(model: Model, folder: RunFolder, settings: Settings, components: str, sweep_size: int | None) -> Calibration:
    """Random components are a control, which never replaces the run's own calibration or intervention."""
    fold, (chosen, heads) = _own_fold(folder), _choose(folder, components, settings)
    swept = min(len(fold[0]), sweep_size or (len(fold[0]) if settings.protocol == "paper" else _SWEEP_SIZE))

    def make(recalibration: Recalibration, kept: RunFolder) -> Calibration:
        pairs = [example.pair for example in Selection.load(folder).discovery]
        intervention, calibration = recalibration.fit_and_judge(fold, pairs, chosen, heads, swept)
        if components != "random":
            kept.write(INTERVENTION, intervention.to_bytes())
        return calibration

    options = {"components": components, "chosen": [chosen, heads], "sweep_size": swept}
    if components == "random":
        return _keep(model, folder, settings, CONTROL, options, [fold], make)
    _keep(model, folder, settings, CALIBRATION, options, [fold], make)
    return join_adapter(folder)


def join_adapter(folder: RunFolder) -> Calibration:
    """Add any adapter's figures to the run's calibration. The two are kept apart, as neither depends on the other."""
    calibration, tuning = Calibration.load(folder, CALIBRATION), Tuning.load(folder, TUNING)
    assert calibration
    if tuning:
        own = [each for each in calibration.methods if each.name not in ADAPTERS]
        folder.write_json(CALIBRATION, calibration := replace(calibration, methods=own + tuning.methods))
    return calibration


def transfer(model: Model, folder: RunFolder, settings: Settings, source: str | Path) -> Calibration:
    """Judge the intervention of the run or file `source` on the questions here that its fit never saw."""
    intervention, origin = Intervention.load(source), RunFolder(source)
    theirs = intervention.settings
    if theirs.revision != settings.revision and not model.checkpoint.matches(theirs.revision):
        raise InputError(
            f"The intervention in {source} was fitted to {theirs.model} ({theirs.revision}), and means nothing to "
            f"{settings.model} ({settings.revision}). Recalibrate this run without --apply."
        )
    if (theirs.prompts, theirs.high, theirs.low) != (settings.prompts, settings.high, settings.low):
        raise InputError(f"{source} was made with other --prompts, --high or --low. Use the same in both runs.")
    options = {"apply": str(source), "intervention": intervention.digest}
    if intervention.seen is None and origin.has(RECORDS):
        fit_records, _ = own_fold(Records.load(origin), origin.settings())
        intervention = replace(intervention, seen=frozenset(map(fingerprint, fit_records)))
    folds = unseen_folds(load_checked_records(folder), intervention, str(source))

    def make(recalibration: Recalibration, kept: RunFolder) -> Calibration:
        return recalibration.judge(intervention, folds, _own_fold(folder)[0], "unseen")

    return _keep(model, folder, settings, TRANSFER, options, folds, make)


def _keep(
    model: Model,
    folder: RunFolder,
    settings: Settings,
    name: str,
    options: Json,
    folds: Sequence[Fold],
    make: Callable[[Recalibration, RunFolder], Calibration],
) -> Calibration:
    def checked(kept: RunFolder) -> Calibration:
        if folder.has_early_records:
            check_readout(journal, settings, [record for _, test in folds for record in test], str(folder.path))
        interview = Interview.of(model.tokenizer, settings)
        return make(Recalibration(journal, settings, interview, partial(read_streams, folder)), kept)

    with Journal(model, folder, Path(name).stem, folder.provenance(options)) as journal:
        return Calibration.keep(folder, name, options, checked)


def _own_fold(folder: RunFolder) -> Fold:
    return own_fold(load_checked_records(folder), folder.settings())


def _choose(folder: RunFolder, by: str, settings: Settings) -> tuple[list[str], list[str]]:
    """The components to edit, and those that adaptive steering may also use."""
    scores = AttributionResult.load(folder).components
    if by == "random":
        return random.Random(settings.seed).sample(sorted(scores), min(TOP, len(scores))), []
    if by == "effect":
        if not (validation := Validation.load(folder, VALIDATION)):
            raise InputError(f"--components effect needs the effects. Run `validate {folder.path}` first.")
        if validation.ablation != "corrupt":
            raise InputError(f"The run's effects are of {validation.ablation} ablation. Validate without --ablation.")
        scores = {each.name: -each.effect for each in validation.components}
    elif settings.protocol == "paper":
        return list(scores)[:TOP], []
    if not (chosen := raising(scores))[0]:
        raise InputError(f"No component in {folder.path} raises the confidence. Attribute on bucket 1.")
    return chosen
