"""The tuning stage: train the adapter, judge it on the test split, and write it in PEFT's format."""

import shutil
from collections.abc import Sequence
from functools import partial

import numpy as np
import safetensors.torch

from cmc.api import Model
from cmc.engine.tails import Tail, tails
from cmc.errors import InputError
from cmc.models.cache import Branch, common_prefix
from cmc.pipeline.adapter_files import ADAPTER_WEIGHTS, build_adapter_metadata, publish_adapter, refuse_overwriting
from cmc.pipeline.calibration import join_adapter
from cmc.pipeline.journal import Journal
from cmc.pipeline.records import load_checked_records
from cmc.results.attribution import AttributionResult
from cmc.results.calibration import MethodCalibration
from cmc.results.folder import PARTIAL, TUNING, RunFolder
from cmc.results.serial import as_dict
from cmc.results.streams import read_streams
from cmc.results.tuning import ADAPTERS, Tuning
from cmc.study.calibration_metrics import calibration_metrics, estimate_skill_difference
from cmc.study.distilling import Spelling, State, Training, activated, modules_of, places, weights_of
from cmc.study.elicit import Interview
from cmc.study.folds import own_fold
from cmc.study.intervention import READOUTS
from cmc.study.questions import sample
from cmc.study.recalibration import Recalibration, get_question_keys, labels
from cmc.study.records import Record
from cmc.study.settings import Settings
from cmc.study.signals import fit_predictors
from cmc.study.steering import Steerer
from cmc.study.steering_jobs import prompts_of
from cmc.study.work import progress

MOST_QUESTIONS = 2048  # to train on, which bounds the disk that their keys and values take
_KEPT_EVERY = 25  # steps


def check(model: Model, folder: RunFolder, settings: Settings) -> None:
    """Refuse a run that cannot be tuned, before any long work."""
    if settings.protocol == "paper":
        raise InputError(
            f"{folder.path} has no test split to judge an adapter on. Make a run without --protocol paper."
        )
    if settings.has_given_answers:
        raise InputError(f"{folder.path} holds a file's answers, not the model's. Make a run without model_answer.")
    if model.checkpoint.adapter or not model.checkpoint.folder.parts:
        raise InputError(
            "PEFT needs a whole base model in a folder or on the hub. Merge and save this one, and run on that."
        )
    if not AttributionResult.load(folder).summary.positions:
        raise InputError(f"{folder.path} has no scores by position. Use `attribute --from {folder.path} --out NEW`.")
    Spelling.of(Interview.of(model.tokenizer, settings))
    refuse_overwriting(folder)


def tune(model: Model, folder: RunFolder, settings: Settings, control: bool) -> Tuning:
    interview, (fit, test) = Interview.of(model.tokenizer, settings), own_fold(load_checked_records(folder), settings)
    spelling, options = Spelling.of(interview), {"control": control}
    adapted = dict(zip(ADAPTERS[: 1 + control], places(AttributionResult.load(folder)), strict=False))

    def make(kept: RunFolder) -> Tuning:
        signals = Recalibration(journal, settings, interview, partial(read_streams, folder)).signals(fit)
        probabilities = fit_predictors(signals, labels(fit), get_question_keys(fit)).out_of_fold["logistic"].tolist()
        records, targets = zip(
            *sample(list(zip(fit, probabilities, strict=True)), MOST_QUESTIONS, settings.seed), strict=True
        )
        prompts = [p + spelling.of_target(t) for p, t in zip(prompts_of(interview, records), targets, strict=True)]
        first = min(int(name[1:]) for names in adapted.values() for name in names)
        _check_room(model, folder, sum(map(len, prompts)), first)
        chunks = journal("Running the prompts", partial(_tails, length=spelling.tail, layer=first), prompts, len)
        training = Training(model.decoder, spelling, [t for chunk in chunks for t in chunk], targets, settings.seed)
        states = [weights_of(_train(journal, training, name, modules_of(names))) for name, names in adapted.items()]

        job = partial(_read, spelling=spelling, states=states)
        read = np.concatenate(list(journal("Evaluating", job, prompts_of(interview, test), len)))
        result = _judged(read, fit, test, adapted, sum(each.numel() for each in states[0].values()), len(records))
        kept.write(ADAPTER_WEIGHTS, safetensors.torch.save(states[0], {"format": "pt"}))
        return result

    with Journal(model, folder, "tuning", folder.provenance(options), mapped=True) as journal:
        result = Tuning.keep(folder, TUNING, options, make)
    metadata = build_adapter_metadata(model, settings, spelling, result)
    publish_adapter(folder, folder.kept(TUNING, options, make), metadata, model.name)
    join_adapter(folder)
    return result


def _check_room(model: Model, folder: RunFolder, tokens: int, layer: int) -> None:
    config, kept = (
        model.checkpoint.config,
        sum(path.stat().st_size for path in folder.path.glob(f"{PARTIAL}/tuning*/*")),
    )
    size, free = tokens * config.kv_bytes / 2 * (1 - layer / config.layers), shutil.disk_usage(folder.path).free + kept
    if size > 0.9 * free:
        raise InputError(
            f"While it trains, `tune` keeps {size / 1e9:.3g} GB of keys and values in {folder.path}, and that disk has "
            f"{free / 1e9:.3g} GB free. Free some, or move the run to a larger disk."
        )


def _train(journal: Journal, training: Training, name: str, modules: list[str]) -> State:
    state, steps = training.start(modules), len(training.batches)
    with progress(f"Training the {name.replace('_', ', ')}", steps) as advance:
        for start in range(0, steps, _KEPT_EVERY):
            few = range(start, min(start + _KEPT_EVERY, steps))
            state = journal.step(f"{name}-{start}", State, partial(training.run, state, few))
            advance(len(few))
    return state


def _judged(
    read: np.ndarray,
    fit: Sequence[Record],
    test: Sequence[Record],
    adapted: dict[str, list[str]],
    size: int,
    trained: int,
) -> Tuning:
    """`read` is [test questions, adapters, readouts]."""
    correct, rate, keys = labels(test), labels(fit).mean(), get_question_keys(test)
    methods = [
        MethodCalibration(name, readout, **as_dict(calibration_metrics(read[:, n, r], correct, rate, keys)))
        for n, name in enumerate(adapted)
        for r, readout in enumerate(READOUTS)
    ]
    advantage = None
    if len(adapted) > 1:
        advantage = estimate_skill_difference(read[:, 0, 0], read[:, 1, 0], correct, rate, keys)
    questions = {"fit": trained, "test": len(test)}
    return Tuning(places=adapted, parameters=size, questions=questions, methods=methods, advantage=advantage)


def _tails(model: Model, prompts: Sequence[list[int]], length: int, layer: int) -> list[Tail]:
    return tails(model.decoder, prompts, length, layer, model.budget.size)


def _read(model: Model, prompts: Sequence[list[int]], spelling: Spelling, states: list[State]) -> np.ndarray:
    """The stated and the expected confidence under each adapter. What comes before the prefill runs once for all."""
    adapted = [activated(model.decoder, spelling, state) for state in states]
    steerer, parts = Steerer(adapted[0], model.tokenizer, model.budget.size), []
    before = [prompt[: -len(spelling.invocation)] for prompt in prompts]
    for batch in steerer.batches(prompts, 1):
        by_adapter = []
        steerer.cache.start_from(common_prefix(before))
        steerer.cache.paths([before[n] for n in batch])
        for decoder in adapted:
            steerer.cache.start_from((), [before[n] for n in batch])
            steerer.cache.model = decoder
            readings = steerer.readings(*steerer.cache.extend([[Branch(prompts[n])] for n in batch]), len(batch))
            by_adapter.append(np.hstack([readings.stated, readings.expected]))
        parts.append(np.stack(by_adapter, axis=1))
    return np.concatenate(parts)
