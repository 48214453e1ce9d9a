"""The real GPT-2 checkpoints, against transformers, hannamw/EAP-IG and the published circuit."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from support import PAIRS, SHAPES, TINY, cli, error, read, read_lines, read_pairs, save_checkpoint, theirs, tsld_of
from transformers import AutoConfig, AutoTokenizer

import cmc
from cmc.engine.graph import Graph
from cmc.engine.patching import evaluate
from cmc.engine.validation import top_circuits
from cmc.models.families import parse_config
from cmc.report.circuit import circuit as report_circuit

GPT2, DISTILLED = "openai-community/gpt2", "distilbert/distilgpt2"
TEXT = "When Mary and John went to the shop, John gave a drink to"


@pytest.mark.slow
@pytest.mark.parametrize("name", [GPT2, DISTILLED])
def test_tokens_logits_and_generation_match_under_the_defaults(name):
    model, reference, tokenizer = cmc.load(name), theirs(name), AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(TEXT, return_tensors="pt").input_ids
    expected = reference(tokens).logits[0]
    assert error(model.forward(TEXT), expected) < 1e-5
    assert error(model.forward(TEXT).log_softmax(-1), expected.log_softmax(-1)) < 1e-4
    continued = reference.generate(tokens, max_new_tokens=8, do_sample=False)[0, tokens.shape[1] :]
    assert model.generate(TEXT, max_tokens=8) == tokenizer.decode(continued)
    assert model.tokenizer.bos == tokenizer.bos_token_id and model.tokenizer.stop_tokens == {50256}
    with pytest.raises(ValueError, match="1,024"):
        model.forward([1] * 1025)


@pytest.mark.slow
def test_golden_scores_and_circuits(reference_data, tmp_path):
    pairs = reference_data / "golden" / "gpt2-pairs.jsonl"
    assert cli("attribute", "--model", GPT2, "--pairs", pairs, "--bos", "--rule", "left", "--out", tmp_path) is None
    expected = load_file(reference_data / "golden" / "gpt2.scores.safetensors")["edges"]
    assert error(load_file(tmp_path / "attribution.safetensors")["edges"], expected) < 1e-4
    assert cli("validate", tmp_path, "--k", "0,300,3000,32491") is None
    values = [row["circuit"] for row in read(tmp_path / "validation.json")["curve"]]
    assert values == pytest.approx([-0.022113, 1.637976, 2.044929, 2.724661], abs=1e-4)
    assert len(read_lines(pairs)) == read(tmp_path / "attribution.json")["pairs"]


@pytest.mark.parametrize(("layers", "heads", "width"), [(12, 12, 768), (24, 16, 1024), (36, 20, 1280), (48, 25, 1600)])
def test_every_size_has_as_many_weights_as_in_transformers(layers, heads, width):
    from transformers import AutoModelForCausalLM

    raw = AutoConfig.for_model("gpt2", n_layer=layers, n_head=heads, n_embd=width)
    with torch.device("meta"):
        blocks = AutoModelForCausalLM.from_config(raw).transformer.h
    assert parse_config(raw.to_dict()).flops == 2 * sum(p.numel() for p in blocks.parameters() if p.ndim == 2)


@pytest.mark.parametrize(
    "setting",
    [{"scale_attn_by_inverse_layer_idx": True}, {"scale_attn_weights": False}, {"activation_function": "relu"}],
)
def test_a_variant_is_refused_by_name(tmp_path, setting):
    config = save_checkpoint(tmp_path, **SHAPES["gpt2-5"]) / "config.json"
    config.write_text(json.dumps(read(config) | setting))
    with pytest.raises(ValueError, match="relu" if "activation_function" in setting else next(iter(setting))):
        cmc.load(tmp_path)


def test_the_chat_study_says_what_to_use_instead(tmp_path):
    folder = save_checkpoint(tmp_path, **SHAPES["gpt2-5"])
    shutil.move(folder / "chat_template.jinja", folder / "unused")
    assert "no chat template" in (message := cli("attribute", "--model", folder, "--out", tmp_path / "run"))
    assert "--pairs" in message


@pytest.mark.parametrize("seed", range(3))
def test_greedy_circuits_follow_the_definition(seed):
    graph = Graph(3, 2)
    priority = torch.rand(graph.shape, generator=torch.Generator().manual_seed(seed))
    kept, reached = torch.zeros(graph.shape, dtype=torch.bool), {"logits"}
    for circuit in top_circuits(graph, priority, range(graph.edges + 1), greedy=True):
        assert torch.equal(circuit, kept)
        feeds = torch.tensor([name.partition("<")[0] in reached for name in graph.destinations])
        source, destination = divmod(int((priority * (graph.mask & feeds & ~kept)).argmax()), graph.shape[1])
        kept[source, destination] = True
        reached.add(graph.sources[source])


def test_the_report_lists_the_greedy_circuit_that_was_validated(own_pairs):
    assert cli("validate", own_pairs, "--k", 12, "--greedy") is None
    run = cmc.load_run(own_pairs)
    found, (chart, table) = run.attribution, report_circuit(run)
    greedy, top = (set(found.graph.edge_names(found.circuit(found.size, each))) for each in (True, False))
    assert {row[1] for row in table.rows} == greedy != top
    assert "greedily chosen" in chart.caption


def test_validate_chooses_greedily_only_when_asked(own_pairs, capsys):
    found, model = cmc.load_run(own_pairs).attribution, cmc.load(TINY, dtype="float32")
    for flags in ["--greedy"], [], ["--greedy"]:
        assert cli("validate", own_pairs, "--k", 12, *flags) is None
        (row,) = read(own_pairs / "validation.json")["curve"]
        pairs, circuit = read_pairs(PAIRS, TINY), found.circuit(12, greedy=bool(flags))
        expected = evaluate(model.decoder, pairs, tsld_of(model.decoder, TINY), [circuit]).circuits.mean()
        assert row["circuit"] == pytest.approx(expected.item(), abs=1e-6)
        printed = " ".join(capsys.readouterr().out.split())
        assert ("greedily chosen 12 edges" in printed) == bool(flags) != ("top 12 edges" in printed)
    assert not torch.equal(found.circuit(12), found.circuit(12, greedy=True))


@pytest.mark.slow
def test_mean_ablation_is_not_dominated_by_the_first_token():
    """m2's output has a norm of 2,337 at the first token and 12 elsewhere. One mean over both gives an effect of -3."""
    model = cmc.load(GPT2)
    task = model.built_in_task("ioi", 16)
    point = model.evaluate(task, model.circuit("m2"), ablation="mean")
    clean_metric = evaluate(model.decoder, task.pairs, task.metric, []).clean.mean().item()
    assert point.ablated - clean_metric == pytest.approx(-0.5, abs=0.15)
