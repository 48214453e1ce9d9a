"""The Python API, against transformers and the golden files."""

import json
import subprocess
import sys

import pytest
import torch
from hooked import last_outputs, replacing
from safetensors.torch import load_file
from support import GOLDEN, PAIRS, ROOT, TINY, error, read, read_lines, theirs

import cmc
from cmc.engine.patching import CircuitStream

CLEAN, CORRUPT = ([row[side] for row in read_lines(PAIRS)] for side in ("clean", "corrupt"))
HIGH, LOW = [list("778899")] * 5, [list("011223")] * 5


@pytest.fixture(scope="module")
def model():
    return cmc.load(TINY, dtype="float32")


@pytest.fixture(scope="module")
def task(model):
    return model.task(CLEAN, CORRUPT, HIGH, LOW)


def test_texts_give_the_golden_values(model, task, tmp_path):
    found, expected = model.attribute(task, rule="left"), read(GOLDEN / "expected.json")["tiny-qwen2"]
    assert error(found.scores, *load_file(GOLDEN / "tiny-qwen2.scores.safetensors").values()) < 1e-4
    points = model.curve(task, [found.circuit(row["k"]) for row in expected["curve"]])
    for point, row in zip(points, expected["curve"], strict=True):
        assert {key: getattr(point, key) for key in row} == pytest.approx(row, abs=1e-5)
    assert model.effects(task, "last") == pytest.approx(expected["effects"], abs=1e-5)
    model.export(found, found.circuit(7), tmp_path / "circuit.json")
    kept = {name for name, edge in read(tmp_path / "circuit.json")["edges"].items() if edge["in_graph"]}
    assert kept == set(model.graph.edge_names(found.circuit(7)))


def test_contributions_logits_and_steering_match_transformers(model, task):
    reference, tokens = theirs(TINY), model.tokenizer.encode(CLEAN[0])
    clean, corrupt = (last_outputs(reference, side) for side in (tokens, task.pairs[0].corrupt))
    written = model.contributions(CLEAN[0])
    assert max(error(written[name][-1:], clean[name]) for name in clean) < 1e-4
    assert error(model.logits(tokens), reference(torch.tensor([tokens])).logits[0, -1]) < 1e-4
    with replacing(reference, {"a1.h2": lambda out: out - 30 * (clean["a1.h2"] - corrupt["a1.h2"])}, len(tokens) - 1):
        steered = reference(torch.tensor([tokens])).logits[0, -1]
    steering = model.steer(task[:1], "a1.h2", alpha=30)
    assert error(model.logits(tokens, steering), steered) < 1e-4 < error(model.logits(tokens), steered)
    assert model.generate(tokens, steering, 1) == model.tokenizer.decode([int(steered.argmax())])


def test_a_part_of_a_task_keeps_each_pairs_answers(model):
    ids = torch.arange(5) + 40
    by_id = model.task(CLEAN, CORRUPT, ids.numpy(), [9] * 5)
    own = model.task(CLEAN, CORRUPT, metric=lambda x, _, pairs: x[range(len(x)), ids[pairs.cpu()]] - x[:, 9])
    whole = model.attribute(by_id, "eap").clean
    for task in (by_id, own):
        assert error(model.attribute(task[1:][[3, 0]], "eap").clean, whole[[4, 1]]) < 1e-5


def test_a_file_gives_the_same_task(model, task, tmp_path):
    rows = [row | {"correct": HIGH[0], "incorrect": LOW[0]} for row in read_lines(PAIRS)]
    (tmp_path / "pairs.json").write_text(json.dumps(rows))
    assert model.effects(model.read_task(tmp_path / "pairs.json")) == model.effects(task)


def test_running_out_of_memory_shrinks_the_batch(task, monkeypatch):
    model, finish = cmc.load(TINY, dtype="float32"), CircuitStream.finish
    circuit = model.attribute(task).circuit(50)
    expected = model.evaluate(task, circuit).circuit

    def one_at_most(self):
        if self.grid.batch > 1:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return finish(self)

    monkeypatch.setattr(CircuitStream, "finish", one_at_most)
    monkeypatch.setattr("cmc.models.memory._LEAST", 1)
    assert model.evaluate(task, circuit).circuit == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, t: m.task("abc", "abd", "x", "y"), "`clean`"),
        (lambda m, t: m.task(CLEAN, CORRUPT[1:], metric="kl"), "one length"),
        (lambda m, t: m.task(CLEAN, CORRUPT), "needs a correct and an incorrect"),
        (lambda m, t: m.task(["a"], ["b"], [999], [1]), "another tokenizer"),
        (lambda m, t: m.task(["a"], ["b"], ["xy"], ["xz"]), "both start with"),
        (lambda m, t: m.task(["a"], ["b"], metric="KL divergence"), "Unknown metric"),
        (lambda m, t: m.attribute(m.task(CLEAN, CORRUPT, metric="kl")[:2], "gim"), "is zero"),
        (lambda m, t: m.attribute(t, "acdc"), "Unknown method"),
        (lambda m, t: m.attribute(t, edges=5), "learned mask"),
        (lambda m, t: m.attribute(t, "mask", edges=999), "261 edges"),
        (lambda m, t: m.attribute(t[9:]), "no pairs"),
        (lambda m, t: m.attribute(t, "eap", steps=20), "no integration steps"),
        (lambda m, t: m.attribute(t[0], "eap").circuit(2.5), "`edges`"),
        (lambda m, t: m.attribute(t[0], "eap").circuit(), "number of edges"),
        (lambda m, t: m.evaluate(t, 100), "`circuit`"),
        (lambda m, t: m.effects(t, "first"), "Unknown positions"),
        (lambda m, t: m.steer(t, ["m9"]), "no component"),
        (lambda m, t: m.generate(""), "no tokens"),
    ],
)
def test_mistakes_are_named(model, task, call, message):
    with pytest.raises(ValueError, match=message):
        call(model, task)


def test_answers_go_by_position_whatever_holds_them(model):
    class Labelled(list):  # as a pandas column is, after sorting
        def __getitem__(self, label):
            return super().__getitem__(-1 - label)

    high, low = [[40, 41], [42, 43]], [[9, 10], [11, 12]]
    expected = model.task(CLEAN[:2], CORRUPT[:2], high, low).metric.directions
    for holder in (Labelled, torch.tensor):
        assert torch.equal(model.task(CLEAN[:2], CORRUPT[:2], holder(high), holder(low)).metric.directions, expected)


def test_a_task_is_indexed_like_an_array(task):
    wanted = [False, False, True, False, True]
    for chosen in (wanted, torch.tensor(wanted), [2, -1], slice(2, None, 2)):
        assert task[chosen].pairs == [task.pairs[2], task.pairs[4]]
    assert task[3].pairs == task[torch.tensor([3])].pairs == [task.pairs[3]]


def test_chat_turns_as_transformers_takes_them(model):
    assert model.tokenizer.chat([{"role": "user", "content": "Hi"}]) == model.tokenizer.chat([("user", "Hi")])


def test_no_global_state_changes():
    program = f"""
import logging, os, random, sys, numpy, torch
def state():
    flags = torch.is_grad_enabled(), torch.get_default_dtype(), torch.get_float32_matmul_precision()
    generators = torch.get_rng_state().tolist(), random.getstate(), numpy.random.get_state()[1].tolist()
    return flags, generators, torch.get_num_threads(), dict(os.environ), list(sys.path), list(logging.root.handlers)
before = state()
import cmc, cmc.engine.mask
cmc.engine.mask.STEPS = 2
model = cmc.load({str(TINY)!r})
task = model.task(["abc"], ["adc"], ["x"], ["y"])
model.evaluate(task, model.attribute(task, "mask").circuit(9))
assert [a == b for a, b in zip(before, state())] == [True] * 6, set(os.environ) - set(before[3])
assert not {{"kernels", "models", "transformers", "matplotlib"}} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
