"""Unusual columns, the user's own answers and grades, and pairs with answers."""

import json

import pytest
import torch
from safetensors.torch import load_file
from support import PAIRS, SMOLLM2, TINY, cli, error, read, read_lines, theirs

import cmc
from cmc.errors import InputError
from cmc.models.checkpoint import Checkpoint
from cmc.models.tokenizer import Tokenizer
from cmc.study.datasets import load_questions
from cmc.study.own_pairs import OwnPair, load_pairs
from cmc.study.prompts import Prompts
from cmc.study.questions import Question


@pytest.fixture
def write(tmp_path):
    def write(name, text):
        (tmp_path / name).write_text(text if isinstance(text, str) else "\n".join(map(json.dumps, text)))
        return str(tmp_path / name)

    return write


def test_named_columns_replace_the_usual_ones(write):
    path = write("q.csv", "My export\nPrompt Text;question;answer;gold;OK\nWhy?;7;maybe;so;No\nWho?;8;me;me;1.0\n")
    columns = ["question=prompt_text", "answer=gold", "model_answer=answer"]
    first, second = load_questions(path, columns)
    assert (first.text, first.answers, first.given, first.correct) == ("Why?", ("so",), "maybe", None)
    assert [q.correct for q in load_questions(path, [*columns, "correct=ok"])] == [False, True]
    assert load_questions(path)[1].given is None and second.given == "me"


def test_options_in_columns_of_any_name(write):
    path = write("q.jsonl", [{"question": "Q", "opa": "x", "opb": "y", "opc": None, "cop": 1}])
    (found,) = load_questions(path, ["answer_from_0=cop", "choices=opa", "choices=opb", "choices=opc"])
    assert (found.choices, found.answers) == (("x", "y"), ("B",))


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (["question=prompt"], "'prompt'"),
        (["relation=kind"], "'kind'"),
        (["prompt=question"], "ROLE=NAME"),
        (["question"], "ROLE=NAME"),
        (["answer=question"], "--column question="),
        (["correct=ok"], "model_answer=NAME"),
        (["model_answer=said"], "line 3: no model answer"),
        (["model_answer=answer", "answer=ok", "correct=ok"], "line 2: the grade '0.5'"),
    ],
)
def test_bad_columns_are_named(write, columns, message):
    with pytest.raises(InputError, match=message):
        load_questions(write("q.csv", "question,answer,said,ok\nQ,a,b,0.5\nR,a,,1\n"), columns)


def test_given_answers_and_grades_are_used_as_they_are(digit_model, write, tmp_path):
    rows = [
        {"question": f"Q{n}", "answer": "x", "said": said, "ok": n % 2} for n, said in enumerate(["x", 'a "b"', "y"])
    ]
    flags = [
        "--model",
        digit_model,
        "--dataset",
        write("q.jsonl", rows),
        "--dtype",
        "float32",
        "--out",
        tmp_path / "run",
    ]
    own = ["--column", "model_answer=said", "--column", "correct=ok"]
    assert "does not apply" in cli("elicit", *flags, *own, "--grader", "exact")
    assert cli("elicit", *flags, *own) is None
    records, reference, tokenizer = (
        read_lines(tmp_path / "run" / "records.jsonl"),
        theirs(digit_model),
        Tokenizer(digit_model),
    )
    found = [(record["answer"], record["correct"], record["injected"]) for record in records]
    assert found == [("x", False, None), ('a "b"', True, None), ("y", False, "x")]
    for record in records:
        turns = Prompts.load().first_turn(Question(record["question"], ()))
        start, tokens = (
            tokenizer.chat(turns, text) for text in ('{"answer": "', json.dumps({"answer": record["answer"]}))
        )
        log_probs = reference(torch.tensor([tokens])).logits[0].log_softmax(-1)
        assert error(record["log_probs"], [log_probs[n - 1, tokens[n]] for n in range(len(start), len(tokens))]) < 1e-4
    assert read(tmp_path / "run" / "run.json")["settings"]["grader"] == "file"
    assert "other questions" in cli("elicit", *flags)


def test_the_reference_librarys_layouts(write):
    (text,) = load_pairs(write("a.csv", 'clean,corrupted,correct,incorrect\n"A, to","B, to", Amber," Aaron"\n'))
    assert (text.correct, text.incorrect) == ((" Amber",), (" Aaron",))
    path = write("b.csv", ',clean,corrupted,corrupted_hard,correct_idx,incorrect_idx\n470,a,b,c,47764,"[1, 2]"\n')
    (ids,) = load_pairs(path, ["corrupt=corrupted_hard"])
    assert (ids.corrupt, ids.correct, ids.incorrect) == ("c", (47764,), (1, 2))


@pytest.mark.parametrize(
    ("answers", "message"),
    [({"correct": 4}, "text or a token id"), ({"correct_idx": "Mary"}, "not a token id"), ({"correct_idx": -1}, "id")],
)
def test_doubtful_answers_are_refused(write, answers, message):
    with pytest.raises(InputError, match=f"line 1.*{message}"):
        load_pairs(write("p.jsonl", [{"clean": "2+2=", "corrupt": "2+3="} | answers]))


def test_an_answer_is_its_first_token_after_the_prompt():
    checkpoint = Checkpoint.find(SMOLLM2)
    asked = Tokenizer(checkpoint.folder), checkpoint.config, "logit-diff"
    example = OwnPair("Give it to", "Give it up", "here", (" Ozymandias",), (" Mary",)).example(*asked)
    assert [asked[0].decode(side) for side in (example.high, example.low)] == [" O", " Mary"]
    with pytest.raises(InputError, match=r"here.*no token of its own"):
        OwnPair("Give it to ", "Give it up ", "here", ("Mary",), ("John",)).example(*asked)


def test_the_metric_follows_the_file_or_the_flag(write, own_pairs, tmp_path, capsys):
    rows = [row | {"correct_idx": 60 + n, "incorrect": "z"} for n, row in enumerate(read_lines(PAIRS))]
    path, model = write("p.jsonl", rows), cmc.load(TINY, dtype="float32")
    flags = ["--model", TINY, "--pairs", path, "--rule", "left", "--dtype", "float32"]

    def scores(name, *more):
        assert cli("attribute", *flags, *more, "--out", tmp_path / name) is None
        assert read(tmp_path / name / "attribution.json")["metric"] == name
        return load_file(tmp_path / name / "attribution.safetensors")["edges"]

    assert error(scores("logit-diff"), model.attribute(model.read_task(path), rule="left").scores) < 1e-4
    assert repr(model.tokenizer.decode([60])) in capsys.readouterr().out
    assert (
        error(scores("kl", "--metric", "kl"), model.attribute(model.read_task(path, "kl"), rule="left").scores) < 1e-4
    )
    assert error(scores("tsld", "--metric", "tsld"), load_file(own_pairs / "attribution.safetensors")["edges"]) == 0
    assert cli("validate", tmp_path / "kl", "--k", 262) is None
    assert read(tmp_path / "kl" / "validation.json")["curve"][0]["faithfulness"] == pytest.approx(1, abs=1e-3)
    assert cli("attribute", "--from", tmp_path / "tsld", "--method", "gim", "--out", tmp_path / "gim") is None
    assert read(tmp_path / "gim" / "attribution.json")["metric"] == "tsld"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--metric", "kl"], "only to --pairs"),
        (["--pairs", PAIRS, "--metric", "logit-diff"], "line 1: logit-diff needs"),
        (["--pairs", PAIRS, "--metric", "kl", "--method", "gim"], "is zero"),
        (["--pairs", PAIRS, "--metric", "kl", "--high", 9], "TSLD's"),
        (["--edges", 5], "only to --method mask"),
        (["--method", "mask", "--edges", 262], "261 edges"),
        (["--method", "eap", "--steps", 3], "no integration steps"),
    ],
)
def test_flags_that_cannot_work_are_refused_before_a_folder_is_made(flags, message, tmp_path):
    assert message in cli("attribute", "--model", TINY, *flags, "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_columns_carry_over_from_a_run_until_they_are_dropped(digit_model, write, tmp_path):
    def answers(out, *flags):
        assert cli("elicit", *flags, "--out", tmp_path / out) is None
        return [(row["answer"], row["correct"]) for row in read_lines(tmp_path / out / "records.jsonl")]

    first, second = (write(f"{said}.csv", f"question,answer,reply,ok,kind\nQ,a,{said},yes,k\n") for said in "xy")
    own, earlier = ["--column", "model_answer=reply", "--column", "correct=ok"], ["--from", tmp_path / "one"]
    assert answers("one", "--model", digit_model, "--dataset", first, *own) == [("x", True)]
    assert answers("two", *earlier, "--dataset", second, "--column", "relation=kind") == [("y", True)]
    assert answers("three", *earlier, "--column", "correct=") == [("x", False)]
    assert "brings its grades" in cli("elicit", *earlier, "--grader", "exact")
    (tmp_path / "x.csv").unlink()
    assert "Give --dataset its new place" in cli("elicit", *earlier)


def test_the_metric_carries_over_and_a_datasets_flags_are_refused(write, tmp_path):
    earlier, other = ["--from", tmp_path / "kl"], write("p.csv", "clean,corrupt,correct,incorrect\nab,ac,1,2\n")
    assert cli("attribute", "--model", TINY, "--pairs", PAIRS, "--metric", "kl", "--out", tmp_path / "kl") is None
    assert cli("attribute", *earlier, "--pairs", other, "--out", tmp_path / "next") is None
    assert read(tmp_path / "next" / "attribution.json")["metric"] == "kl"
    assert "does not apply to --pairs" in cli("attribute", *earlier, "--max-pairs", 2)
    assert "262 edges" in cli("run", *earlier, "--k", 5000, "--out", tmp_path / "none")
    assert not (tmp_path / "none").exists()


def test_positions_name_their_tokens(write, tmp_path):
    path = write("p.csv", "clean,corrupt\nxxAB!,xxC!\nyD!,yE!\n")
    more = ["--metric", "tsld", "--steps", "auto"]
    assert cli("attribute", "--model", TINY, "--pairs", path, *more, "--out", tmp_path / "run") is None
    summary = read(tmp_path / "run" / "attribution.json")
    assert [tuple(place.values()) for place in summary["positions"]] == [
        (-3, 1, "A", 1, 1),
        (-2, 2, "B", 0.5, 1),
        (-1, 2, "!", 1, 0),
    ]
    stored = load_file(tmp_path / "run" / "attribution.safetensors")
    assert error(stored["positions"].sum(1), stored["edges"][1:].sum(1)) < 0.02


def test_the_real_ioi_files(reference_data):
    checkpoint = Checkpoint.find(SMOLLM2)
    asked = Tokenizer(checkpoint.folder), checkpoint.config, "logit-diff"
    assert len([pair.example(*asked) for pair in load_pairs(reference_data / "data/ioi/ioi.csv")]) == 499
    with pytest.raises(InputError, match="another tokenizer"):
        [pair.example(*asked) for pair in load_pairs(reference_data / "data/ioi/ioi_llama.csv")]
