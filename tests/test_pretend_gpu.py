"""Every command and API call keeps its tensors where CUDA needs them, and gives the CPU's results."""

from dataclasses import replace

import pytest
import torch
from pretend_gpu import pretend_gpu
from support import PAIRS, TINY, cli, error, read, read_lines

import cmc
from cmc.engine.graph import Graph
from cmc.engine.pairs import grids
from cmc.engine.patching import CircuitStream, CorruptRun
from cmc.engine.plan import Listing, Plan
from cmc.kernels.swiglu import swiglu
from cmc.models.decoder import Layer

pytest.importorskip("triton")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda gpu, cpu: gpu * 2 + cpu, "same device"),
        (lambda gpu, cpu: torch.cat([gpu.new_zeros(2, 2), torch.zeros(2, 2)]), "same device"),
        (lambda gpu, cpu: cpu[gpu.long()], "same device"),
        (lambda gpu, cpu: gpu.__setitem__(cpu.long()[0], cpu), "same device"),
        (lambda gpu, cpu: gpu[0].numpy(), "NumPy"),
        (lambda gpu, cpu: swiglu(gpu, cpu.long()[0, :1]), "CPU tensor"),
        (lambda gpu, cpu: swiglu(gpu.T, None), "contiguous"),
    ],
)
def test_it_refuses_what_cuda_refuses(mistake, message):
    with pretend_gpu(), pytest.raises((RuntimeError, TypeError, AssertionError), match=message):
        mistake(torch.ones(2, 2, device="cuda"), torch.ones(2, 2))


@pytest.mark.slow
def test_the_whole_study(study, attributed, tmp_path, monkeypatch):
    monkeypatch.setattr("cmc.study.distilling._EPOCHS", 1)
    monkeypatch.setattr("cmc.study.distilling._LEAST_STEPS", 1)
    monkeypatch.setattr("cmc.pipeline.tuning._KEPT_EVERY", 2)
    with pretend_gpu():
        flags = ["--max-pairs", 6, "--sweep-size", 6, "--k", 100, "--device", "cuda"]
        assert cli("run", *study, *flags, "--out", tmp_path) is None
        assert cli("ask", tmp_path, "Who?", "--device", "cuda") is None
        assert cli("tune", tmp_path, "--device", "cuda") is None
        assert cmc.load(tmp_path / "adapter").generate("Confidence: ", max_tokens=2)
    there, here = cmc.load_run(tmp_path), cmc.load_run(attributed)
    assert error(there.attribution.scores, here.attribution.scores) < 1e-4
    assert [record.answer for record in there.records] == [record.answer for record in here.records]
    assert read(tmp_path / "validation.json")["curve"]


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("auto", 0.1)])
def test_the_api(monkeypatch, tmp_path, dtype, tolerance):
    monkeypatch.setattr("cmc.engine.mask.STEPS", 2)
    clean, corrupt = ([row[side] for row in read_lines(PAIRS)] for side in ("clean", "corrupt"))

    def results(model):
        device, task = model.decoder.device, model.task(clean, corrupt, ["7"] * 5, ["1"] * 5)
        found = model.attribute(task, steps="auto")
        circuit = (torch.rand(model.graph.shape, generator=torch.Generator().manual_seed(0)) < 0.7).to(device)
        model.export(found, circuit, tmp_path / "circuit.json")
        assert len(model.graph.edge_names(circuit)) == model.evaluate(task, circuit).k
        assert model.attribute(task[torch.arange(2, device=device)], "mask", edges=20).circuit().sum() == 20
        steering = model.steer(task, ["a1.h2", "m0"], alpha=3)
        assert model.generate(clean[0], steering, 2)
        return [
            found.scores,
            model.attribute(task, "gim").scores,
            model.attribute(task, "secant").scores,
            model.attribute(model.task(clean, corrupt, metric="kl"), "secant").scores,
            model.attribute(model.task(clean, corrupt, metric="kl")).scores,
            model.evaluate(task, circuit).circuit,
            model.evaluate(task, circuit, ablation="mean").circuit,
            list(model.effects(task, ablation="zero").values()),
            model.patch(task, "m0", torch.tensor([-1, -2], device=device)).by_pair,
            model.attribute(model.task(clean, corrupt, ["7"] * 5, ["1"] * 5, "prob-diff"), "eap").scores,
            model.attribute(model.task(clean, corrupt, ["7", "75", "750", "1", "10"], metric="log-prob"), "eap").scores,
            list(model.effects(task).values()),
            list(model.effects(task, "last").values()),
            model.logits(torch.tensor([5, 6, 7], device=device), steering),
            model.contributions(clean[0])["m1"],
        ]

    expected = results(cmc.load(TINY, device="cpu", dtype="float32"))
    with pretend_gpu():
        model = cmc.load(TINY, dtype=dtype)
        assert model.decoder.device.type == "cuda"
        assert max(map(error, results(model), expected)) < tolerance


def _circuits(model, task):
    """With their plans made ahead, as `evaluate` makes them before its first batch."""
    kept = torch.rand(model.graph.shape, generator=torch.Generator().manual_seed(0)) < 0.3
    plans = [Plan(model.decoder, [Listing.of(model.graph, each)] * 2) for each in (kept, ~kept)]
    batches = grids(model.decoder, task.pairs, lambda prefix, span: 0, 10**9)
    return lambda: [model.decoder.forward(CircuitStream(CorruptRun(grid), plan)) for grid in batches for plan in plans]


JOBS = {
    "attribution": lambda model, task: lambda: model.attribute(task),
    "secant": lambda model, task: lambda: model.attribute(task, "secant"),
    "circuits": _circuits,
    "effects": lambda model, task: lambda: model.effects(task),
    "last effects": lambda model, task: lambda: model.effects(task, "last"),
    "steering": lambda model, task: lambda: model.logits("abc", model.steer(task, model.graph.components[::3])),
}


@pytest.mark.parametrize("job", JOBS)
def test_no_layer_waits_for_the_gpu(job):
    def waits(depth):
        with pretend_gpu() as gpu:
            model = cmc.load(TINY)
            layers = [Layer(*(replace(each, layer=n) for each in model.decoder.layers[0])) for n in range(depth)]
            model.decoder = replace(model.decoder, config=replace(model.decoder.config, layers=depth), layers=layers)
            model.graph = Graph.of(model.decoder)
            run, before = JOBS[job](model, model.task(["abxyd"], ["abed"], ["7"], ["1"])), gpu.waits
            run()
            return gpu.waits - before

    assert 0 < waits(2) == waits(5)
