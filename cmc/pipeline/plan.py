"""From the settings that a user gives to complete and checked ones, their data, and the run's folder."""

import os
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from cmc.api import Model
from cmc.engine.mask import mask_size
from cmc.engine.methods import check_method
from cmc.errors import InputError
from cmc.files import user_path
from cmc.models.checkpoint import Checkpoint
from cmc.models.in_memory import IN_MEMORY
from cmc.models.weights import pick_device
from cmc.results.folder import RunFolder
from cmc.results.serial import parse
from cmc.study.built_in import DEFAULT_HOLD_OUT, check_task, task_pairs
from cmc.study.datasets import BENCHMARKS, load_questions
from cmc.study.own_pairs import OwnPair, load_pairs, naming_advice, pairs_digest, wants_bos
from cmc.study.prompts import Prompts
from cmc.study.questions import Question
from cmc.study.records import questions_digest
from cmc.study.settings import (
    ANSWER_TOKENS,
    ANSWERED,
    BUILT_IN,
    CUSTOM_METRIC,
    DATASET_SETTINGS,
    PAPER_PROTOCOL,
    SPLIT_VERSION,
    Settings,
    check_options,
    scoring_method,
)

_DERIVED_SETTINGS = ("revision", "data_digest", "split_version")


@dataclass(frozen=True)
class Inputs:
    """What a run's first stages read. A study has questions or pairs, and one that was reopened has neither."""

    questions: list[Question] = field(default_factory=list)
    pairs: list[OwnPair] = field(default_factory=list)
    guessed_metric: bool = False  # the user named none for `pairs`
    earlier: RunFolder | None = None  # a run whose records or scores may be reused


def plan(
    flags: dict[str, Any], out: str | Path | None, earlier: str | Path | None, device: str, memory: int | None
) -> tuple[Settings, Model, RunFolder, Inputs]:
    """`flags` are settings, of which those that are None take their default. No weights are loaded here."""
    source, model = RunFolder(earlier) if earlier else None, flags.get("model")
    if isinstance(model, Model):
        bos = model.add_bos if _brings_pairs(flags) and flags.get("bos") is None else flags.get("bos")
        flags = flags | {"model": model.name, "dtype": flags.get("dtype") or model.dtype, "bos": bos}
    settings = _overlay(source.settings() if source else Settings(), _checked(flags))
    settings, inputs = _read_inputs(settings, flags, source)
    check_method(settings.method, settings.metric == "kl")

    if not isinstance(model, Model):
        pick_device(device)  # refuses a device that is not there, before any folder is made
        # An earlier run's folder is taken as it is now.
        in_memory = (settings.revision or "").startswith(IN_MEMORY)
        found = None if in_memory else Checkpoint.find(settings.model, settings.revision)
        model = Model(settings.model, device, settings.dtype, memory, revision=settings.revision, found=found)
        model.revision = model.checkpoint.revision
    elif settings.dtype not in ("auto", model.dtype):
        raise InputError(f"This model was loaded in {model.dtype}, not {settings.dtype}. Drop `dtype`.")
    if settings.task in BUILT_IN:
        pairs = task_pairs(settings.task, model.tokenizer, inputs.pairs, settings.limit, settings.seed)
        inputs = replace(inputs, pairs=pairs)
    content = ((pair.clean, pair.corrupt, pair.correct, pair.incorrect) for pair in inputs.pairs)
    settings = replace(
        settings,
        dtype=model.dtype,
        edges=mask_size(model.graph, settings.edges) if settings.method == "mask" else None,
        revision=model.checkpoint.revision,
        data_digest=pairs_digest(content) if inputs.pairs else questions_digest(inputs.questions),
        bos=(bool(inputs.pairs) and wants_bos(model.tokenizer, settings.bos)) or None,
        split_seed=settings.split_seed or None,
        hold_out=settings.hold_out or None,
        lengths=None if settings.lengths == "matched" else settings.lengths,
        max_answer_tokens=None if settings.max_answer_tokens == ANSWER_TOKENS else settings.max_answer_tokens,
    )
    settings = _as_an_early_run(settings, model.checkpoint, out) or settings
    run_directory = RunFolder(out or _default_folder(settings))
    settings = replace(settings, split_version=_get_split_version(settings, run_directory, source))
    return settings, model, run_directory, inputs


def _get_split_version(settings: Settings, run_directory: RunFolder, earlier: RunFolder | None) -> int | None:
    """A run that is resumed or reused keeps its split, unless its questions or `split_seed` change."""
    if not settings.has_questions:
        return None
    for directory in (run_directory, earlier):
        if directory and directory.has("run.json"):
            stored = directory.settings()
            if (stored.data_digest, stored.split_seed) == (settings.data_digest, settings.split_seed):
                return stored.split_version
    return SPLIT_VERSION


def model_of(settings: Settings, model: str | Path | Model | None, device: str, memory: int | None) -> Model:
    """A stored run's model, which is not looked for until it is needed. `model` says where it is, if it has moved."""
    if isinstance(model, Model):
        if model.dtype != settings.dtype or not model.checkpoint.matches(settings.revision):
            raise InputError(f"This run needs {settings.model} ({settings.revision}) in {settings.dtype}. Load that.")
        return model
    # A model that was in memory has no files to compare, so `validate` compares its metric on the run's pairs.
    by_metric = model and not settings.has_questions and (settings.revision or "").startswith(IN_MEMORY)
    revision = None if by_metric else settings.revision
    return Model(os.fspath(model or settings.model), device, settings.dtype, memory, revision=revision)


def _checked(flags: dict[str, Any]) -> dict[str, Any]:
    """The settings that were given, each as the type that the command line gives it, on which a run's name depends."""
    known = [each.name for each in fields(Settings) if each.name not in _DERIVED_SETTINGS]
    if unknown := sorted(flags.keys() - known):
        raise InputError(f"Unknown setting {unknown[0]!r}. The settings are {', '.join(known)}.")
    given = {name: os.fspath(v) if isinstance(v, os.PathLike) else v for name, v in flags.items() if v is not None}
    check_options(**given)
    try:
        typed = parse(Settings, given | {"prompts": None})  # `prompts` is given as the name of a file
    except ValueError as error:
        raise InputError(f"Cannot use the setting {error}.") from None
    if not all(0 <= number <= 100 for number in (*typed.high, *typed.low)):
        raise InputError("The numbers in `high` and `low` must lie between 0 and 100.")
    return {name: value if name == "prompts" else getattr(typed, name) for name, value in given.items()}


def _read_inputs(settings: Settings, flags: dict[str, Any], earlier: RunFolder | None) -> tuple[Settings, Inputs]:
    """Also returns the settings, with the metric that the pairs imply."""
    questions, pairs, columns, guessed = [], [], settings.columns or (), settings.metric is None
    kind, path = ("pairs", settings.pairs) if settings.pairs else ("dataset", settings.dataset)
    if earlier and settings.metric == CUSTOM_METRIC:
        raise InputError(f"{earlier.path} was scored with a Python function, which it cannot hold. Give a --metric.")
    if earlier and not flags.get(kind) and path and path not in BENCHMARKS and not Path(path).exists():
        raise InputError(f"{earlier.path} was made from {path}, which is gone. Give --{kind} its new place.")
    if not settings.has_questions:
        metric, labelled = settings.metric or BUILT_IN.get(settings.task), settings.task == "greater-than"
        if settings.task in BUILT_IN:
            check_task(settings.task, metric)
        if settings.pairs:
            needs_answers = metric in (None, *ANSWERED)
            pairs = load_pairs(settings.pairs, columns, needs_answers, None, settings.limit, settings.seed, labelled)
        answered = any(pair.correct or pair.incorrect for pair in pairs)
        metric = None if metric == "tsld" else metric or ("logit-diff" if answered else None)
        unknown = list(dict.fromkeys(name for pair in pairs for name in pair.unknown))
        if guessed and not metric and unknown:
            raise InputError(
                f"{settings.pairs} has no columns correct and incorrect.{naming_advice(unknown)} Otherwise name the "
                "metric: --metric kl, or --metric tsld for confidence prompts."
            )
        if metric and (flags.get("high") or flags.get("low")):
            raise InputError(
                f"--high and --low are TSLD's, and the metric is {metric}. Drop them, or use --metric tsld."
            )
        settings = replace(settings, metric=metric)
    else:
        questions = load_questions(settings.dataset, columns, settings.limit, settings.seed)
    return settings, Inputs(questions, pairs, guessed, earlier)


def _as_an_early_run(settings: Settings, checkpoint: Checkpoint, out: str | Path | None) -> Settings | None:
    """The settings of the run to resume, if release 0.2 or earlier made it, which knew a folder by samples of it."""
    default = _default_folder(settings)
    folders = [user_path(out)] if out else default.parent.glob(f"{default.name.rpartition('-')[0]}-*")
    files = (folder / "run.json" for folder in folders)
    if not checkpoint.revision.startswith("sha256-") or not any(
        file.is_file() and b'"files-' in file.read_bytes() for file in files
    ):
        return None
    early = replace(settings, revision=checkpoint.sampled_revision)
    made = RunFolder(out or _default_folder(early))
    if not made.has("run.json") or made.settings().revision != early.revision:
        return None
    return None if checkpoint.edited_since((made.path / "run.json").stat().st_mtime) else early


def _overlay(settings: Settings, flags: dict[str, Any]) -> Settings:
    given = {name: value for name, value in flags.items() if value not in (None, ())}
    given["columns"] = _columns(settings, given)
    dropped = _dropped(settings, given)
    _refuse_unused(given, replace(settings, **(dropped | given)))
    if given.get("protocol", settings.protocol) != settings.protocol:
        ours = {name: getattr(Settings, name) for name in PAPER_PROTOCOL}
        given = (PAPER_PROTOCOL if given["protocol"] == "paper" else ours) | given
    given["prompts"] = asdict(Prompts.load(given.get("prompts"), settings.prompts))
    given = dropped | given
    if not settings.has_questions:  # TSLD was right for those pairs, and a BOS or none for that model
        given = {"metric": settings.metric or (None if "pairs" in given else "tsld")} | given
        given = {"bos": None if "model" in given else bool(settings.bos)} | given
    if _brings_grades(given["columns"]) and not given.get("pairs", settings.pairs):
        given["grader"] = "file"
    elif settings.grader == "file":
        given = {"grader": Settings.grader} | given
    if "model" in given:
        given["revision"] = None
    for name in ("model", "dataset", "pairs"):  # so that later commands work from any directory
        if given.get(name) and given[name] not in BENCHMARKS and (path := user_path(given[name])).exists():
            given[name] = str(path.absolute())
    return replace(settings, **given)


def _brings_pairs(given: dict[str, Any]) -> bool:
    return bool(given.get("pairs")) or given.get("task") in BUILT_IN


def _dropped(settings: Settings, given: dict[str, Any]) -> dict[str, Any]:
    """What becomes of the earlier settings that belong to its data, when other data is given."""
    generated = not settings.pairs and not settings.has_questions
    task = {"task": Settings.task} if settings.task in BUILT_IN else {}
    other_task = {"metric": None} if given.get("task", settings.task) != settings.task else {}
    if "pairs" in given:
        return {"limit": None} | other_task | (task | {"metric": None, "hold_out": None} if generated else {})
    if given.get("task") in BUILT_IN and other_task:
        return {"pairs": None, "dataset": None, "limit": None, "metric": None, "hold_out": DEFAULT_HOLD_OUT}
    if "dataset" in given or (generated and other_task):
        return {"pairs": None, "metric": None, "hold_out": None} | task
    return {}


def _columns(settings: Settings, given: dict[str, Any]) -> tuple[str, ...] | None:
    """The earlier run's carry over to a file of the same kind, unless their role is named anew. `role=` drops one."""
    named = given.get("columns", ())
    other_kind = ("dataset" if settings.pairs else "pairs") in given or given.get("dataset") in BENCHMARKS
    other_kind |= given.get("task") in BUILT_IN.keys() - {settings.task}
    roles = {column.partition("=")[0] for column in named}
    inherited = () if other_kind else settings.columns or ()
    dropped = {f"{column.partition('=')[0]}=" for column in inherited}
    kept = [column for column in inherited if column.partition("=")[0] not in roles]
    return (*kept, *(column for column in named if column not in dropped)) or None


def _refuse_unused(given: dict[str, Any], settings: Settings) -> None:
    """A flag that would change nothing is a mistake."""
    own_pairs = not settings.has_questions
    source = "--pairs, which scores the file's own pairs" if settings.pairs else f"--task {settings.task}"
    unused = [
        (DATASET_SETTINGS | ({"task"} if settings.task == "retrieval" else set()), own_pairs, source),
        ({"lengths"}, settings.task == "retrieval", "--task retrieval, whose pairs replace no answer"),
        ({"split_seed"}, own_pairs and not settings.hold_out, "pairs without --hold-out"),
        ({"column"}, own_pairs and not settings.pairs, source),
        ({"metric", "bos", "hold_out"}, not own_pairs, "a dataset, only to --pairs and the built-in tasks"),
        ({"edges"}, settings.method != "mask", f"{settings.method}, only to --method mask"),
        (
            {"steps", "rule"},
            not scoring_method(settings.method).integrates,
            f"{settings.method}, which has no integration steps",
        ),
        ({"grader"}, _brings_grades(settings.columns), "a file that brings its grades"),
        ({"max_answer_tokens"}, settings.has_given_answers, "a file that brings its answers"),
    ]
    for names, applies, what in unused:
        if applies and (found := sorted(names & {*given, *["column"] * bool(given["columns"])})):
            raise InputError(f"--{found[0].replace('_', '-')} does not apply to {what}. Drop it.")


def _brings_grades(columns: Sequence[str] | None) -> bool:
    return any(column.startswith("correct=") for column in columns or ())


def _default_folder(settings: Settings) -> Path:
    """Named after the settings, so that the same command resumes and another one never collides."""
    data = Path(settings.pairs or settings.dataset or ("bundled" if settings.has_questions else settings.task)).stem
    name = re.sub(r"[^\w.-]+", "-", f"{Path(settings.model).name}-{data}")
    return Path("runs") / f"{name}-{settings.identity[:8]}"
