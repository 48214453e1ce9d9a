"""The benchmark command runs, and its baselines do the same jobs as CMC. No time is asserted."""

import inspect
import json
import shutil
from collections import Counter

import pytest
import torch
from pretend_gpu import CUDA, pretend_gpu
from support import HIGH, LOW, TINY, cli, error, plain_metric, read, theirs
from torch.utils.flop_counter import FlopCounterMode

import cmc
from benchmarks import (
    activations,
    api,
    attribution,
    bare,
    commands,
    launches,
    loading,
    main,
    measure,
    methods,
    profiling,
    rates,
    scaling,
    setup,
    startup,
    workloads,
)
from benchmarks.batch import Batch
from benchmarks.results import Row
from cmc.api import Model
from cmc.commands.main import commands as group
from cmc.engine.graph import Graph
from cmc.engine.pairs import Pair
from cmc.engine.task import Example, Task
from cmc.kernels.swiglu import swiglu
from cmc.models.families import parse_config


def in_this_process(*arguments):
    """In place of a fresh Python, whose imports take seconds."""
    if arguments[0] == "-m":
        return measure.Timing(1.0, 0, json.dumps(loading.stages(*map(str, arguments[2:]))))
    if arguments[1] in ("report", "run", "compare"):  # figures take long to draw, so only the flags are checked
        group.commands[arguments[1]].make_context("cmc", list(map(str, arguments[2:])))
    else:
        assert cli(*arguments[1:]) is None
    return measure.Timing(1.0, 0, "")


@pytest.fixture
def small(monkeypatch):
    sizes = {"num_hidden_layers": 2, "hidden_size": 96, "intermediate_size": 32, "vocab_size": 264}
    for name, shape in setup.SHAPES.items():
        monkeypatch.setitem(setup.SHAPES, name, shape | sizes)
    monkeypatch.setattr(workloads, "ON_CPU", [(3, 28, 25)])
    monkeypatch.setattr(startup, "LAYERS", 4)
    monkeypatch.setattr(activations, "PROMPTS", 4)
    monkeypatch.setattr(api, "SIZES", {"small": api.SIZES["small"]})
    monkeypatch.setattr(setup.Setup, "pairs", lambda self, cpu, gpu: 2)
    monkeypatch.setattr(measure, "REPEATS", 1)
    monkeypatch.setattr(measure.gc, "collect", lambda: 0)
    for module in (commands, scaling, startup):
        monkeypatch.setattr(module, "launched", in_this_process)


@pytest.mark.slow
def test_every_section_runs_and_the_baselines_agree(small, tmp_path):
    only = ",".join(main.SECTIONS)
    main.main(["--quick", "--only", only, "--device", "cpu", "--dtype", "float32", "--out", str(tmp_path)])
    rows = read(tmp_path / "results.json")["rows"]
    assert {row["section"] for row in rows} == set(main.SECTIONS)
    assert (tmp_path / "results.md").read_text().count("\n|") == len(rows) + 2
    assert [row["value"] for row in rows if row["case"].startswith("same ")] == [100, 100]
    assert all(row["value"] < 0.1 for row in rows if "difference in" in row["case"] or "error" in row["case"])

    def timed(section):
        return {row["case"].split()[0].rstrip(",") for row in rows if row["section"] == section}

    assert timed("commands") >= set(group.commands)
    assert timed("api") >= {name for name, _ in inspect.getmembers(Model, inspect.isfunction) if name[0] != "_"}


def test_baselines_read_each_pairs_last_token_in_a_padded_batch():
    reference, prompts = theirs(TINY), [[9, 8, 7, 6, 5], [4, 3, 2]]
    examples = [Example(Pair(prompts[0], prompts[0]), HIGH, LOW), Example(Pair(prompts[1], prompts[1]), LOW, HIGH)]
    batch, (first, second) = Batch(examples, 264, "cpu"), (plain_metric(reference, each) for each in prompts)
    assert error(batch.metric(reference(batch.clean, logits_to_keep=batch.tail).logits), [first, -second]) < 1e-5


def test_pairs_are_split_by_whether_their_lengths_are_equal(tmp_path):
    rows = [{"clean": [1, 2, 3], "corrupt": corrupt, "high": [5], "low": [6]} for corrupt in ([1, 4, 3], [1, 3])]
    (tmp_path / "pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    bench = setup.Setup(str(TINY), torch.device("cpu"), "auto", False, tmp_path, pair_file=tmp_path)
    assert [[each.pair.corrupt for each in bench.examples(unequal)] for unequal in (False, True)] == [
        [row["corrupt"]] for row in rows
    ]


def test_a_run_of_questions_gives_a_pair_for_each_wrong_answer(attributed, tmp_path):
    run = cmc.load_run(attributed)
    bench = setup.Setup(run.settings.model, torch.device("cpu"), "auto", False, tmp_path, pair_file=attributed)
    keys = [example.pair.key for example in bench.own_examples()]
    assert len(keys) == sum(record.dtsld is not None for record in run.records)
    assert set(run.attribution.keys.tolist()) <= set(keys)


def test_the_branches_for_a_gpu(small, monkeypatch, tmp_path):
    pytest.importorskip("triton")
    for name in ("synchronize", "empty_cache", "reset_peak_memory_stats", "max_memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda *_: 0)
    monkeypatch.setattr(attribution, "matrix_rate", lambda *_: 1e15)
    monkeypatch.setattr(profiling, "_COUNTS", [1])
    monkeypatch.setattr(profiling, "_by_kind", lambda *_: (Counter(copies=1.0), Counter(copies=1)))
    monkeypatch.setattr(workloads, "SHAPES", [setup.TINY])
    bench = setup.Setup(setup.TINY, CUDA, "float32", True, tmp_path)
    bench.checkpoint(setup.TINY)
    monkeypatch.setattr(torch, "_has_compatible_shallow_copy_type", lambda *_: False)  # which `Module.to` asks
    with pretend_gpu():
        rows = [*workloads.large(bench), *profiling.run(bench)]
    assert sum("pairs a second" in row.unit + row.note for row in rows) == 2 * len(setup.TIMED)


def test_a_kernel_is_one_launch_and_a_view_is_none():
    x = torch.ones(2, 4)
    assert launches.count(lambda: swiglu(x.view(4, 2) + 1, None).mul_(2)) == {"add": 1, "CMC's kernels": 1, "mul_": 1}


def test_random_shapes_are_the_same_model_on_both_sides(small, tmp_path):
    bench, tokens = setup.Setup(None, torch.device("cpu"), "auto", False, tmp_path), [5, 6, 7]
    for name in setup.SHAPES:
        model, reference = bench.ours(name, "float32"), bench.theirs(name, "float32")
        assert error(model.logits(model.contributions(tokens)[1]), reference(torch.tensor([tokens])).logits[0]) < 1e-4
    assert sum(row.unit == "s a pair" for row in workloads.large(bench)) == 4


def test_a_failed_section_keeps_its_rows_and_fails_the_run(monkeypatch, tmp_path):
    def section(bench):
        yield measure.launched("-c", "pass").row("passes")
        yield measure.launched("-c", "raise SystemExit('the cause')").row("fails")

    monkeypatch.setitem(main.SECTIONS, "startup", section)
    with pytest.raises(SystemExit, match="Failed: startup"):
        main.main(["--quick", "--only", "startup,large", "--device", "cpu", "--out", str(tmp_path)])
    passed, failed, *_, last = read(tmp_path / "results.json")["rows"]
    assert 0 < passed["peak_bytes"] < 1e8  # this process, with PyTorch in it, holds more
    assert "the cause" in failed["note"] and last["section"] == "large"


def test_a_baseline_that_disagrees_fails_the_run(small, monkeypatch, tmp_path):
    monkeypatch.setattr(bare, "STEPS", 1)
    with pytest.raises(SystemExit, match="Failed: checks"):
        main.main(["--quick", "--only", "checks", "--device", "cpu", "--out", str(tmp_path)])


@pytest.mark.parametrize("native", [True, False])
def test_baselines_run_in_half_precision_only_where_the_hardware_has_it(small, monkeypatch, tmp_path, native):
    monkeypatch.setattr(setup, "is_native", lambda device, dtype: native or dtype == torch.float32)
    cases = [row.case for row in attribution.run(setup.Setup(None, torch.device("cpu"), "auto", True, tmp_path))]
    assert f"CMC, bfloat16, EAP-IG, against bare transformers, {'bfloat16' if native else 'float32'}" in cases


def test_the_best_batch_is_sought_until_one_is_slower_or_too_large():
    def best(times):
        def trial(size):
            if size not in times:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return Row("", times[size])

        return measure.best_batch([1, 2, 4, 8], trial)

    assert best({1: 5, 2: 3, 4: 4, 8: 1}) == Row("", 3, note="by batch size, 1: 5, 2: 3, 4: 4")
    assert best({1: 5, 2: 3}).value == 3


@pytest.mark.parametrize("method", setup.TIMED)
def test_the_flops_that_count_are_nearly_all_that_run(monkeypatch, method):
    monkeypatch.setattr("cmc.kernels.matmul._onednn_vectors", lambda: None)  # which PyTorch cannot count
    sizes = {"num_hidden_layers": 3, "hidden_size": 512, "intermediate_size": 1024, "vocab_size": 264}
    shape, pairs = setup.SHAPES[setup.QWEN_3B] | sizes, setup.make_pairs(2, 36, 30)
    model = setup.random_decoder(shape, torch.device("cpu"), "float32")
    with FlopCounterMode(display=False) as counter:
        attribution.attributed(model, Task.of(model, setup.with_answers(pairs)), method)
    assert 0.9 < rates.attribution_flops(parse_config(shape), pairs, method) / counter.get_total_flops() <= 1


def test_the_timed_graph_is_the_largest():
    assert Graph(startup.LAYERS, startup.HEADS).edges == 693_267


def test_the_table_of_methods_agrees_with_validate(attributed, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("cmc.engine.mask.STEPS", 2)
    run = shutil.copytree(attributed, tmp_path / "run")
    assert cli("validate", run, "--k", 130, "--mib", "--random-circuits", 0) is None
    held_out = read(run / "validation.json")["held_out"]
    capsys.readouterr()
    methods.main([str(run), "--k", "130", "--mib", "--methods", "eap-ig,secant,mask"])
    header, _, *lines = (line.strip("|").split("|") for line in capsys.readouterr().out.splitlines()[1:])
    first, secant, mask = ({a.strip(): b.strip() for a, b in zip(header, line, strict=True)} for line in lines)
    faithfulness = float(first["Faithfulness at 130"].split()[0])
    assert faithfulness == pytest.approx(held_out["curve"][0]["faithfulness"], abs=0.006)
    assert float(first["CMD"]) == pytest.approx(held_out["mib"]["cmd"], abs=0.001)
    assert (first["Cosine"], first["Shared of 26 edges"], mask["Cosine"]) == ("1.000", "26", "")
    assert float(secant["Cosine"]) > 0.8
