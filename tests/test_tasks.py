"""The built-in tasks, held-out pairs of the user's own, and the metrics as the commands take them."""

import json
import shutil

import pytest
import tokenizers
import torch
from support import PAIRS, ROOT, SMOLLM2, TINY, cli, read, read_lines, theirs
from transformers import AutoTokenizer

import cmc
from cmc.errors import InputError
from cmc.models.checkpoint import Checkpoint
from cmc.models.tokenizer import Tokenizer
from cmc.study.built_in import task_pairs

GPT2, LABELLED = "openai-community/gpt2", ROOT / "tests" / "cases" / "pairs-label.csv"
QUICK = ["--model", TINY, "--dtype", "float32", "--method", "eap"]


def tokenizer_of(name):
    return Tokenizer(Checkpoint.find(name).folder)


def uses(run):
    return [row["use"] for row in read_lines(run / "pairs.jsonl")]


@pytest.mark.parametrize("name", [GPT2, SMOLLM2])
def test_indirect_objects_differ_in_the_repeated_name_alone(name):
    tokenizer, pairs = AutoTokenizer.from_pretrained(name), task_pairs("ioi", tokenizer_of(name), [], 200, 3)
    assert len({pair.clean for pair in pairs}) == 200 and pairs[:5] == task_pairs("ioi", tokenizer_of(name), [], 5, 3)
    assert pairs[:5] != task_pairs("ioi", tokenizer_of(name), [], 5, 4)
    for pair in pairs:
        clean, corrupt, (right,), (wrong,) = tokenizer(
            [pair.clean, pair.corrupt, *pair.correct, *pair.incorrect]
        ).input_ids
        assert sum(a != b for a, b in zip(clean, corrupt, strict=True)) == 1
        assert [clean.count(right), clean.count(wrong), corrupt.count(right), corrupt.count(wrong)] == [1, 2, 1, 1]
    assert 70 < sum(pair.clean.index(*pair.correct) < pair.clean.index(*pair.incorrect) for pair in pairs) < 130


@pytest.mark.parametrize("name", [GPT2, SMOLLM2])
def test_greater_than_puts_each_year_on_its_side(name):
    tokenizer = AutoTokenizer.from_pretrained(name)
    for pair in task_pairs("greater-than", tokenizer_of(name), [], 100, 0):
        start = int(next(word for word in pair.clean.split() if word.isdigit())) % 100
        assert len(tokenizer.encode(pair.clean)) == len(tokenizer.encode(pair.corrupt)) and "01 " in pair.corrupt
        later, rest = ([int(tokenizer.decode([token])) for token in side] for side in (pair.correct, pair.incorrect))
        if name == GPT2:
            assert sorted(rest) + sorted(later) == list(range(100)) and max(rest) == start
        else:  # the next token is the tens
            assert sorted(later) == [n for n in range(10) if 10 * n > start]
            assert sorted(rest) == [n for n in range(10) if 10 * n + 9 <= start]


def test_a_tokenizer_that_cannot_express_a_task_is_refused(tmp_path):
    assert "names that are one token" in cli("attribute", *QUICK, "--task", "ioi", "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()
    # Like Llama 3's, this one cuts a number after its third digit.
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(1000)} | {"?": 1000}, "?"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex(r"\d{1,3}"), "isolated")
    backend.save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(InputError, match="after a year's century"):
        task_pairs("greater-than", Tokenizer(tmp_path), [], 8, 0)


def test_a_built_in_task_runs_whole_and_holds_half_out(tmp_path):
    run, flags = tmp_path / "run", [*QUICK, "--task", "greater-than", "--limit", 10]
    assert cli("run", *flags, "--k", 50, "--out", run) is None
    assert uses(run) == ["discovery"] * 5 + ["held_out"] * 5 and read(run / "attribution.json")["metric"] == "prob-diff"
    assert read(run / "validation.json")["held_out"]["pairs"] == 5 and not (run / "calibration.json").exists()
    assert "the built-in task greater-than" in (run / "report.html").read_text()
    model = cmc.load(TINY, dtype="float32")
    discovery, _ = model.built_in_task("greater-than", 10).split(0.5)
    assert torch.allclose(model.attribute(discovery, "eap").scores, cmc.load_run(run).attribution.scores, atol=1e-7)

    assert (
        cli(
            "attribute",
            "--from",
            run,
            "--hold-out",
            0,
            "--metric",
            "kl",
            "--method",
            "secant",
            "--out",
            tmp_path / "all",
        )
        is None
    )
    assert uses(tmp_path / "all") == ["discovery"] * 10
    assert cli("attribute", "--from", run, "--pairs", PAIRS, "--metric", "tsld", "--out", tmp_path / "own") is None
    settings = cmc.load_run(tmp_path / "own").settings
    assert (settings.task, settings.hold_out, settings.metric_name) == ("confidence", None, "tsld")
    labelled = ["--task", "greater-than", "--pairs", LABELLED, "--out", tmp_path / "labelled"]
    assert cli("attribute", *QUICK, *labelled) is None
    plain = cmc.new_study(earlier=tmp_path / "labelled", pairs=PAIRS, task="confidence", metric="tsld").settings
    assert (plain.task, plain.metric_name) == ("confidence", "tsld")
    back = cmc.new_study(earlier=tmp_path / "own", task="greater-than", limit=10).settings
    assert back.identity == cmc.load_run(run).settings.identity


def test_a_study_and_a_built_in_task_can_start_from_each_other(run, tmp_path):
    assert cli("attribute", "--from", run, "--task", "greater-than", "--limit", 4, "--out", tmp_path / "task") is None
    before = cmc.load_run(run).settings
    back = cmc.new_study(earlier=tmp_path / "task", dataset=before.dataset).settings
    assert (back.task, back.metric, back.hold_out, back.has_questions) == ("confidence", None, None, True)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--task", "ioi", "--dataset", "popqa"], "--dataset does not apply to --task ioi"),
        (["--task", "ioi", "--max-pairs", 4], "--max-pairs does not apply"),
        (["--task", "ioi", "--column", "clean=a"], "--column does not apply"),
        (["--task", "greater-than", "--metric", "log-prob"], "Use prob-diff"),
        (["--task", "greater-than", "--pairs", PAIRS], "label"),
        (["--pairs", LABELLED], "add --task greater-than"),
        (["--hold-out", 0.5], "--hold-out does not apply to a dataset"),
        (["--pairs", PAIRS, "--metric", "tsld", "--hold-out", 0.01], "leaves one part empty"),
        (["--pairs", PAIRS, "--metric", "tsld", "--hold-out", "nan"], "under 1"),
        (["--pairs", PAIRS, "--metric", "tsld", "--split-seed", 1], "without --hold-out"),
        (["--pairs", PAIRS, "--metric", "log-prob"], "needs one correct answer"),
        (["--pairs", PAIRS, "--metric", "prob-diff"], "needs a correct and an incorrect answer"),
    ],
)
def test_refusals(flags, words, tmp_path):
    assert words in cli("attribute", *QUICK, *flags, "--out", tmp_path / "run")


@pytest.mark.parametrize("label", ["1437", "73", "", "3.5"])
def test_a_label_that_is_not_the_start_year_is_refused(label, tmp_path):
    (tmp_path / "pairs.csv").write_text(LABELLED.read_text().replace(",37", f",{label}"))
    flags = ["--task", "greater-than", "--pairs", tmp_path / "pairs.csv", "--out", tmp_path / "run"]
    assert "line 2: the label must be" in cli("attribute", *QUICK, *flags)


def test_held_out_pairs_are_seeded_and_keep_their_duplicates(tmp_path):
    rows = [{"clean": f"a{n}", "corrupt": f"b{n}"} for n in range(12)]
    rows += [*rows[:6], *({"clean": row["corrupt"], "corrupt": row["clean"]} for row in rows[6:])]
    (tmp_path / "pairs.json").write_text(json.dumps(rows))
    held = []
    for seed in (0, 1):
        flags = ["--pairs", tmp_path / "pairs.json", "--metric", "tsld", "--hold-out", 0.25, "--split-seed", seed]
        assert cli("attribute", *QUICK, *flags, "--out", tmp_path / str(seed)) is None
        stored = read_lines(tmp_path / str(seed) / "pairs.jsonl")
        parts = [{tuple(row["clean"][1:]) for row in stored if row["use"] == use} for use in ("discovery", "held_out")]
        assert list(map(len, parts)) == [9, 3] and read(tmp_path / str(seed) / "attribution.json")["pairs"] == 18
        held.append(parts[1])
    assert held[0] != held[1]


def test_a_log_probability_run_is_of_whole_answers_and_can_be_read_again(tmp_path):
    rows = [{"clean": f"{n} is", "corrupt": "nil is", "correct": " odd!"[: n + 2]} for n in range(4)]
    (tmp_path / "pairs.json").write_text(json.dumps(rows))
    run, flags = tmp_path / "run", [*QUICK, "--metric", "log-prob"]
    assert cli("run", *flags, "--pairs", tmp_path / "pairs.json", "--k", 50, "--out", run) is None
    tokenizer, reference, expected = AutoTokenizer.from_pretrained(TINY), theirs(TINY), []
    for row in rows:
        tokens, start = (
            torch.tensor([tokenizer.encode(row["clean"] + row["correct"])]),
            len(tokenizer.encode(row["clean"])),
        )
        labels = tokens.masked_fill(torch.arange(tokens.shape[1]) < start, -100)
        expected.append(-reference(tokens, labels=labels).loss.item() * (tokens.shape[1] - start))
    assert cmc.load_run(run).attribution.clean.tolist() == pytest.approx(expected, abs=1e-4)
    shutil.copy(run / "pairs.jsonl", tmp_path)
    assert cli("attribute", *flags, "--pairs", tmp_path / "pairs.jsonl", "--out", tmp_path / "again") is None
    assert torch.equal(cmc.load_run(tmp_path / "again").attribution.scores, cmc.load_run(run).attribution.scores)


@pytest.mark.slow
def test_greater_than_on_gpt2_is_the_probability_of_the_later_years():
    model, reference, tokenizer = cmc.load(GPT2), theirs(GPT2), AutoTokenizer.from_pretrained(GPT2)
    found = model.attribute(model.built_in_task("greater-than", path=LABELLED), "secant")
    years = [tokenizer.encode(f"{year:02}")[0] for year in range(100)]
    for line, value in zip(LABELLED.read_text().splitlines()[1:], found.clean, strict=True):
        clean, _, label = line.split(",")
        p = reference(torch.tensor([tokenizer.encode(clean)])).logits[0, -1].softmax(-1)[years]
        assert value.item() == pytest.approx((p[int(label) + 1 :].sum() - p[: int(label) + 1].sum()).item(), abs=1e-4)


@pytest.mark.slow
def test_indirect_objects_on_gpt2_find_the_published_heads(tmp_path, capsys):
    flags = ["--model", GPT2, "--task", "ioi", "--limit", 6, "--hold-out", 0, "--method", "secant", "--out", tmp_path]
    assert cli("attribute", *flags) is None
    assert cli("validate", tmp_path, "--k", 300, "--random-circuits", 0, "--positions", "last") is None
    said = " ".join(capsys.readouterr().out.split())
    assert ": name movers, 3 of 3;" in said and "negative name movers, 2 of 2; subject inhibition, 4 of 4" in said
