"""The validation stage. Each part of its result is kept by its own options, so a later call runs only what is new."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from cmc.api import Model
from cmc.engine.ablation import Ablation
from cmc.engine.effects import Positions
from cmc.engine.intervals import MIN_SAMPLES
from cmc.engine.pairs import Constants
from cmc.engine.task import Example
from cmc.engine.validation import Level, check_sizes, sizes
from cmc.errors import InputError
from cmc.pipeline.attribution import opposite_of
from cmc.pipeline.journal import Journal
from cmc.results.attribution import AttributionResult
from cmc.results.circuit_file import read_circuit
from cmc.results.folder import VALIDATION, RunFolder
from cmc.results.pairs import Selection
from cmc.results.records import Records
from cmc.results.serial import OMIT_NONE, Json, as_dict, parse
from cmc.results.validation import Ablations, Check, Circuits, Retraining, Validation
from cmc.study import checks
from cmc.study.control import Control, control, has_control
from cmc.study.elicit import Interview
from cmc.study.learning import learn
from cmc.study.selection import has_opposite
from cmc.study.settings import CUSTOM_METRIC, digest
from cmc.study.work import Work

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class ValidationOptions:
    k: list[int]
    greedy: bool | None = field(default=None, metadata=OMIT_NONE)
    ablation: Ablation = "corrupt"
    level: Level = "edge"
    mib: bool = False
    random_circuits: int = 1
    max_pairs: int | None = None
    positions: Positions
    control: bool = True
    given: dict[str, str] = field(default_factory=dict)  # the file name of each given circuit, by its digest


def validate(
    model: Model, folder: RunFolder, k: Sequence[int] | None, circuit: str | Path | None, **chosen: Any
) -> Validation:
    """`chosen` are the other `ValidationOptions`, of which those that are None take their default."""
    found = AttributionResult.load(folder)
    check_can_run(model, folder, found, "validated here. In Python, give its task to `model.curve` and `model.effects`")
    if chosen.get("greedy") and found.learned:
        raise InputError(f"{folder.path} holds a learned mask, which has its own choice of edges. Drop --greedy.")
    if chosen.get("greedy") and chosen.get("level") == "node":
        raise InputError("--greedy chooses edges, so it does not apply to --level node. Drop one of them.")
    options = _options(folder, found, circuit, chosen | {"k": sizes(found.graph, k) if k else None})
    return Validation.keep(folder, VALIDATION, as_dict(options), lambda _: _validate(model, folder, found, options))


def check_can_run(model: Model, folder: RunFolder, found: AttributionResult, otherwise: str) -> None:
    """Refuse a run whose metric this model cannot compute again."""
    if found.settings.metric == CUSTOM_METRIC:
        raise InputError(
            f"{folder.path} was scored with a Python function, which a run folder cannot hold, so it cannot be "
            f"{otherwise}."
        )
    if not model.revision and not model.checkpoint.matches(found.settings.revision):
        checks.check_same_model(model, found, Selection.load(folder).discovery)


def _options(
    folder: RunFolder, found: AttributionResult, circuit: str | Path | None, chosen: Json
) -> ValidationOptions:
    """A circuit's edges are stored in the run, so that it stays in the curve after its file has gone."""
    graph, latest = found.graph, Validation.load(folder, VALIDATION)
    earlier = latest.options if latest else {}
    values: Json = {"positions": "last" if found.settings.is_tsld else "all"}
    if circuit:  # it adds to the result as it stands
        values |= {each.name: earlier[each.name] for each in fields(ValidationOptions) if each.name in earlier}
    values |= {name: value for name, value in chosen.items() if value is not None}
    level = values.get("level", "edge")
    if circuit and level == "node":
        raise InputError("--circuit lists edges, and this curve is of nodes. Add --level edge, and --k for the sizes.")
    default_sizes = sizes(graph, None, level)
    reported_size = found.learned or found.summary.circuit_size
    if reported_size and level == "edge":
        default_sizes.append(reported_size)
    values.setdefault("k", [] if circuit else sizes(graph, default_sizes))
    check_sizes(graph, values["k"], level)
    given = {key: file for key, file in earlier.get("given", {}).items() if folder.has(_given_file(key))}
    if circuit:
        edges = read_circuit(str(circuit), graph).flatten().nonzero()[:, 0]
        name, named = digest(edges.tolist()), Path(circuit).name
        folder.write_tensors(_given_file(name), {"edges": edges})
        given = {key: file for key, file in given.items() if key != name and file != named} | {name: named}
    return parse(ValidationOptions, values | {"given": given})


def _given_file(name: str) -> str:
    return f"results/circuits/{name}.safetensors"


def _validate(model: Model, folder: RunFolder, found: AttributionResult, options: ValidationOptions) -> Validation:
    settings, selection, most, level = found.settings, Selection.load(folder), options.max_pairs, options.level
    is_length_matched = found.summary.equal_length_pair_count is not None
    opposite = opposite_of(model, folder, settings if is_length_matched else replace(settings, lengths="any"))
    held_out = len(selection.held_out[:most])
    parts_of = {
        "discovery": (selection.discovery, opposite.discovery),
        "held-out": (selection.held_out, opposite.held_out),
    }
    sets = {
        name: checks.PairSet(name, own[:most], others[: len(own[:most])])
        for name, (own, others) in parts_of.items()
        if name == "discovery" or held_out >= MIN_SAMPLES
    }

    @cache
    def constants() -> Constants | None:
        with Journal(model, folder, "means", folder.provenance({})) as journal:
            return checks.stand_ins(journal, options.ablation, model, settings.metric_name, selection.discovery)

    def on_each_set(name: str, kind: type[T], key: Json, check: Callable[..., T]) -> dict[str, T]:
        def make(work: Work) -> dict[str, T]:
            return {label: check(work, each, constants=constants()) for label, each in sets.items()}

        key = key | {"pairs": [len(each.examples) for each in sets.values()], "ablation": options.ablation}
        return _kept(model, folder, name, key, kind, make)

    def curves(circuits: list[Tensor], key: Json, mib: bool = False) -> dict[str, Circuits]:
        count = options.random_circuits
        check = partial(checks.curves, found=found, circuits=circuits, random_circuits=count, with_mib=mib, level=level)
        return on_each_set("curve", Circuits, key | {"random_circuits": count, "level": level}, check)

    parts: list[tuple[str | None, dict[str, Circuits]]] = []
    if options.k or options.mib:
        key = {name: value for name, value in as_dict(options).items() if name in ("k", "mib", "greedy")}
        parts.append((None, curves(checks.top(found, options.k, level, bool(options.greedy)), key, options.mib)))
    for name, file in options.given.items() if level == "edge" else ():
        kept = found.graph.circuit(folder.read_tensor(_given_file(name), "edges").to(torch.int64))
        parts.append((file, curves([kept], {"given": name})))
    ablate = partial(checks.ablations, found=found, positions=options.positions)
    effects = on_each_set("effects", Ablations, {"positions": options.positions}, ablate)

    made = {name: _joined([(file, each[name]) for file, each in parts], effects[name]) for name in sets}
    for name, each in sets.items():
        if has_opposite(settings) and not each.opposite and options.ablation == "corrupt":
            made[name].notes.append(
                f"The other bucket has too few {name} pairs, so r there is on gaps of one sign, and does not rule out "
                "a circuit that adds a constant. Use more questions."
            )
    if options.greedy:
        made["discovery"].notes.append(
            "The curve's edges were chosen greedily back from the logits, and are not simply the highest scored."
        )
    if not (settings.protocol != "paper" if settings.has_questions else settings.hold_out):
        made["discovery"].notes.append(
            "This run holds no pairs out, so these figures are on the discovery pairs alone."
            + " To keep some back, attribute with --hold-out 0.5." * (not settings.has_questions)
        )
    elif "held-out" not in made:
        made["discovery"].notes.append(
            f"There are too few held-out pairs to check the circuit on ({held_out}; it takes {MIN_SAMPLES}). "
            + ("Raise --max-pairs." if len(selection.held_out) >= MIN_SAMPLES else "Attribute on more pairs.")
        )

    def run_control(work: Work) -> dict[str, Control]:
        interview = Interview.of(model.tokenizer, settings)
        result = control(work, interview, Records.load(folder), selection.discovery, found, most)
        return {"control": result} if result else {}

    wanted = options.control and has_control(settings)
    controls = _kept(model, folder, "distractor", {"max_pairs": most}, Control, run_control) if wanted else {}
    retraining = None
    is_ranking = found.summary.mask and found.summary.mask.sizes  # a mask from before 0.5 cannot be trained again
    if is_ranking and options.control and options.k and (options.ablation, level) == ("corrupt", "edge"):
        training = selection.discovery + opposite.discovery
        retraining = _retraining(model, folder, found, training, [*sets.values()][-1], options.k)
    return Validation(
        **as_dict(made["discovery"]),
        held_out=made.get("held-out"),
        positions=options.positions,
        control=controls.get("control"),
        ablation=options.ablation,
        level=level,
        retraining=retraining,
    )


def _retraining(
    model: Model,
    folder: RunFolder,
    found: AttributionResult,
    training: list[Example],
    pairs: checks.PairSet,
    ks: list[int],
) -> Retraining:
    """The two rankings are kept apart from their circuits' results, so that other sizes need no training."""

    def circuits(name: str, seed: int) -> list[Tensor]:
        def make(kept: RunFolder) -> Json:
            label = f"Learning the ranking again, {name}"
            mask, _ = learn(model, journal, label, found.settings, training, found.first_pass, seed, name == "shuffled")
            kept.write_tensors("ranking.safetensors", {"edges": mask.ranking.int()})
            return {"losses": mask.losses}

        with Journal(model, folder, name, folder.provenance({})) as journal:
            ranking = folder.kept(f"{name}.json", {}, make).read_tensor("ranking.safetensors", "edges").long()
        return [found.graph.circuit(ranking[:k]) for k in ks]

    def measure(work: Work) -> dict[str, Retraining]:
        reseeded, shuffled = circuits("reseeded", found.settings.seed + 1), circuits("shuffled", found.settings.seed)
        curve = checks.curves(work, pairs, found, reseeded + shuffled).curve
        overlaps = [
            int((own & other).sum()) / k if k else 1.0
            for k, own, other in zip(ks, checks.top(found, ks, "edge"), reseeded, strict=True)
        ]
        return {"retraining": Retraining(curve[: len(ks)], overlaps, curve[len(ks) :])}

    key = {"k": ks, "pairs": [pairs.label, len(pairs.examples)]}
    return _kept(model, folder, "retraining", key, Retraining, measure)["retraining"]


def _kept(
    model: Model, folder: RunFolder, part: str, key: Json, kind: type[T], make: Callable[[Work], dict[str, T]]
) -> dict[str, T]:
    """Some named values, which are made once for each key. Making them resumes after an interruption."""
    name = f"{part}.json"
    with Journal(model, folder, part, folder.provenance(key)) as journal:
        kept = folder.kept(name, key, lambda _: make(journal))
    with kept.reading(name):
        return {label: parse(kind, raw) for label, raw in kept.read_json(name).items() if label != "options" and raw}


def _joined(parts: list[tuple[str | None, Circuits]], ablations: Ablations) -> Check:
    """With one curve, in which each row names the file that gave its circuit, if one did."""
    random = zip(*(each.random_curves for _, each in parts), strict=True)
    curves = replace(
        parts[0][1],
        curve=[replace(point, given=file) for file, each in parts for point in each.curve],
        random_curves=[[point for curve in same_draw for point in curve] for same_draw in random],
    )
    return Check(**as_dict(curves), **as_dict(ablations))
