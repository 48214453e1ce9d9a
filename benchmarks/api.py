"""Every Python call of a model and of its results, once on a small input and once on a large one.

A study's methods are what the commands call, so `commands` times them.
"""

import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import cmc
from benchmarks.measure import timed
from benchmarks.results import Row
from benchmarks.setup import HIGH, LOW, SMALL_MODEL, Setup, make_pairs
from cmc.api import Model
from cmc.engine.methods import METHODS

# Pairs, the tokens of each, and the tokens of a single prompt. An eighth as many as that are generated.
SIZES = {"small": (2, 32, 16), "large": (16, 48, 800)}


def run(setup: Setup) -> Iterator[Row]:
    setup = setup.by_default(SMALL_MODEL).with_files()
    load = partial(cmc.load, device=str(setup.device), dtype=setup.dtype)
    folder = setup.checkpoint(setup.model).folder
    yield _in_memory(setup, load)
    loaded = timed(lambda: load(folder), setup.device, once=True)
    yield loaded.row("load", note=f"{setup.model}, {setup.dtype}")
    for size, numbers in SIZES.items():
        for name, note, call in _calls(loaded.result, setup.scratch / f"api-{size}", *numbers):
            yield timed(call, setup.device, once=True).row(f"{name}, {size}", note=note)


def _in_memory(setup: Setup, load: Callable[..., Model]) -> Row:
    from transformers import AutoTokenizer

    source = setup.theirs(setup.model, setup.dtype)
    tokenizer = AutoTokenizer.from_pretrained(source.name_or_path)
    return timed(lambda: load(source, tokenizer=tokenizer), setup.device, once=True).row("load, from memory")


def _calls(
    model: Model, out: Path, count: int, length: int, tokens: int
) -> Iterator[tuple[str, str, Callable[[], object]]]:
    """Each call's name, a description of its input, and the call."""
    pairs, prompt = make_pairs(count, length, 28), [30 + n % 200 for n in range(tokens)]
    clean, corrupt = [pair.clean for pair in pairs], [pair.corrupt for pair in pairs]
    make_task = partial(model.task, clean, corrupt, [HIGH] * count, [LOW] * count)
    rows = [{"clean": pair.clean, "corrupt": pair.corrupt, "high": HIGH, "low": LOW} for pair in pairs]
    out.mkdir()
    (out / "pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    task, middle = make_task(), model.graph.layers // 2
    found = model.attribute(task, "eap")
    circuits = [found.circuit(model.graph.edges // share) for share in (100, 300, 30, 10)]
    steering, residual = model.steer(task, found.top_components()), model.activations([prompt], "input")["input"][0]

    by_input: dict[str, dict[str, Callable[[], object]]] = {
        f"a prompt of {tokens} tokens": {
            "tokens": lambda: model.tokens(prompt),
            "contributions": lambda: model.contributions(prompt),
            "activations": lambda: model.activations([prompt], [f"resid.{middle}", f"a{middle}.h0.pattern"]),
            "forward": lambda: model.forward(prompt),
            "forward with an edit": lambda: model.forward(prompt, {f"m{middle}": lambda x: 0 * x}),
            "unembed": lambda: model.unembed(residual),
            "logits": lambda: model.logits(prompt),
            "logits with steering": lambda: model.logits(prompt, steering),
            f"generate up to {tokens // 8} tokens": lambda: model.generate(prompt, max_tokens=tokens // 8),
        },
        f"{count} generated pairs": {"built_in_task": lambda: model.built_in_task("greater-than", count)},
        f"{count} pairs of {length} tokens": {
            "task": make_task,
            "read_task": lambda: model.read_task(out / "pairs.jsonl"),
            **{f"attribute by {method}": partial(model.attribute, task, method) for method in METHODS},
            "attribute with the metric kl": lambda: model.attribute(model.task(clean, corrupt, metric="kl")),
            "evaluate": lambda: model.evaluate(task, circuits[0]),
            f"curve of {len(circuits)} circuits": lambda: model.curve(task, circuits),
            "evaluate under mean ablation": lambda: model.evaluate(task, circuits[0], ablation="mean"),
            "patch at the last position": lambda: model.patch(task, circuits[0], -1),
            "effects": lambda: model.effects(task),
            "effects at the last position": lambda: model.effects(task, "last"),
            "explain": lambda: model.explain(task, found),
            "explore": lambda: cmc.explore(found),
            "steer": lambda: model.steer(task, found.top_components()),
            "circuit": lambda: found.circuit(model.graph.edges // 100),
            "circuit chosen greedily": lambda: found.circuit(model.graph.edges // 100, greedy=True),
            "intervals and margins": lambda: (found.intervals(), found.margins),
            "to_frame of edges": lambda: found.to_frame("edges"),
            "export": lambda: model.export(found, circuits[0], out / "circuit.json"),
            "read_circuit": lambda: model.read_circuit(out / "circuit.json"),
            "save": lambda: found.save(out / "run"),
            "load_run": lambda: cmc.load_run(out / "run"),
        },
    }
    return ((name, note, call) for note, calls in by_input.items() for name, call in calls.items())
