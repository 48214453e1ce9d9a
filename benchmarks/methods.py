"""Compare the attribution methods on a run's discovery pairs, by how their circuits do on its held-out pairs.

    python -m benchmarks.methods RUN --methods eap-ig,secant

A run of `--pairs` holds none out, so the second half of its pairs stands in.
"""

import argparse
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

import cmc
from cmc.api import Model
from cmc.engine.attribution import Attribution, attribute
from cmc.engine.mask import refine
from cmc.engine.methods import METHODS, Steps, first_pass
from cmc.engine.mib import build_mib_circuits, compute_mib_summary
from cmc.engine.patching import evaluate
from cmc.engine.task import Task
from cmc.engine.validation import Ends, top_circuits
from cmc.results.pairs import Selection
from cmc.study.tasks import task_of

TOP_EDGES = 1000


class Found(NamedTuple):
    whole: Attribution
    seconds: float
    halves: Sequence[Attribution]  # of the discovery pairs; a mask has none


def main(arguments: Sequence[str] | None = None) -> None:
    flags = argparse.ArgumentParser("python -m benchmarks.methods", description=__doc__)
    flags.add_argument("run")
    choices = f"of {', '.join(METHODS)}, mask, eap-ig:STEPS and eap-ig:auto. Agreement is with the first."
    flags.add_argument("--methods", metavar="NAME,...", default=",".join(METHODS), help=choices)
    flags.add_argument("--k", metavar="EDGES,...", default="300,1000,3000", help="the sizes of the circuits")
    flags.add_argument("--mib", action="store_true", help="add MIB's CMD, which takes ten large circuits")
    flags.add_argument("--max-pairs", type=int, help="of discovery and of held-out pairs")
    flags.add_argument("--memory", type=float, metavar="GB", help="the budget, as in the commands")
    args = flags.parse_args(arguments)
    names, ks = args.methods.split(","), [int(k) for k in args.k.split(",")]
    if unknown := [name for name in names if first_pass(name.partition(":")[0]) not in METHODS]:
        flags.error(f"there is no method {unknown[0]!r}.")

    study = cmc.open_study(args.run, memory=int(args.memory * 1e9) if args.memory else None)
    model, selection, metric = study.model, Selection.load(study.folder), study.settings.metric_name
    discovery, held_out = selection.discovery, selection.held_out
    if not held_out:
        discovery, held_out = discovery[: len(discovery) // 2], discovery[len(discovery) // 2 :]
    fit, test = (task_of(model.decoder, each[: args.max_pairs], metric) for each in (discovery, held_out))
    found = [_found(model, fit, name, ks[0]) for name in names]

    circuits = []
    for method_result in found:
        magnitudes = method_result.whole.scores.abs()
        circuits += top_circuits(model.graph, magnitudes, ks)
        if args.mib:
            circuits += build_mib_circuits(model.graph, magnitudes)
    values = evaluate(model.decoder, test.pairs, test.metric, circuits, memory=model.budget.size)
    ends = Ends(values.clean, values.corrupt, (pair.key for pair in test.pairs))

    table = []
    for name, each, rows in zip(names, found, values.circuits.chunk(len(found)), strict=True):
        cells = {"Method": name, "Seconds": f"{each.seconds:.0f}", **_agreement(each, found[0].whole)}
        for k, row in zip(ks, rows, strict=False):
            point = ends.point(model.graph, each.whole.circuit(k), row, row)
            bounds = " to ".join(f"{bound:.2f}" for bound in point.intervals["faithfulness"] or ())
            shown = "" if point.faithfulness is None else f"{point.faithfulness:.2f} ({bounds or 'no interval'})"
            cells[f"Faithfulness at {k:,}"], cells[f"r at {k:,}"] = shown, "" if point.r is None else f"{point.r:.2f}"
        if args.mib and ends.has_gap:
            cells["CMD"] = f"{compute_mib_summary(ends, rows[len(ks) :], rows[len(ks) :])['cmd']:.3f}"
        table.append(cells)
    print(f"{len(fit)} discovery and {len(test)} held-out pairs; {model.dtype}; {torch.get_num_threads()} thread(s)")
    for line in (table[0].keys(), ["---"] * len(table[0]), *(cells.values() for cells in table)):
        print(f"| {' | '.join(line)} |")


def _found(model: Model, task: Task, name: str, edges: int) -> Found:
    (method, _, given), decoder, memory = name.partition(":"), model.decoder, model.budget.size
    steps: Steps = "auto" if given == "auto" else int(given or 5)
    started = time.perf_counter()
    halves = [
        attribute(decoder, half.pairs, half.metric, method=first_pass(method), steps=steps, memory=memory)
        for half in (task[0::2], task[1::2])
    ]
    whole = halves[0].join(halves[1])
    if method == "mask":
        mask = refine(decoder, task, whole, edges, memory=memory)
        whole, halves = replace(whole, scores=mask.rescore(whole.scores)), []
    return Found(whole, time.perf_counter() - started, halves)


def _agreement(found: Found, reference: Attribution) -> dict[str, str]:
    """With the reference, and between the two halves of the pairs. A mask's ranks have no cosine."""
    top = min(TOP_EDGES, reference.graph.edges // 10)

    def shared(one: Attribution, other: Attribution) -> str:
        return str(int((one.circuit(top) & other.circuit(top)).sum()))

    cosine = stable_edges = stable_components = ""
    if found.halves:
        first, second = found.halves
        cosine = f"{torch.cosine_similarity(found.whole.scores.flatten(), reference.scores.flatten(), 0):.3f}"
        stable_edges = shared(first, second)
        stable_components = str(len(first.top_components().keys() & second.top_components().keys()))
    return {
        "Cosine": cosine,
        f"Shared of {top:,} edges": shared(found.whole, reference),
        f"Stable of {top:,} edges": stable_edges,
        "Stable of 10 components": stable_components,
    }


if __name__ == "__main__":
    main()
