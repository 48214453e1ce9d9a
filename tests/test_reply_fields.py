"""What a reply says about its probability and its options, and what `ask` refuses."""

import json
import shutil
from dataclasses import replace

import pytest
from support import ROOT, cli, read, read_lines

import cmc
from cmc.commands import summary_replies
from cmc.models.errors import TextTooLongError
from cmc.models.tokenizer import Tokenizer
from cmc.study import asking, questions
from cmc.study.elicit import Answer
from cmc.study.intervention import Intervention

OVERSIZED_TEXT = "word " * 20_000


@pytest.fixture
def fitted_run(recalibrated, tmp_path):
    """A run whose probability is not the constant, so that its skill comes from calibration.json."""
    run = shutil.copytree(recalibrated, tmp_path / "run")
    intervention = Intervention.load(run)
    intervention = replace(intervention, probability=replace(intervention.probability, method="logistic"))
    (run / "intervention.safetensors").write_bytes(intervention.to_bytes())
    return run


def write_test_skill(run, value, interval):
    calibration = read(run / "calibration.json")
    calibration["selective"]["guarantees"] = Intervention.load(run).digest
    for method in calibration["methods"]:
        if method["name"] == "probability":
            method["brier_skill"] = value
            method["intervals"]["brier_skill"] = interval
    (run / "calibration.json").write_text(json.dumps(calibration))


def test_each_reply_says_whether_the_probability_beats_the_base_rate(fitted_run, tmp_path):
    (tmp_path / "questions.jsonl").write_text('{"question": "Why?"}')
    cases = [(0.2, [0.1, 0.3], True), (0.2, [-0.1, 0.3], False), (0.2, None, None), (-0.2, None, False)]
    printed = {}
    for value, interval, expected in cases:
        write_test_skill(fitted_run, value, interval)
        reply = cmc.load_recalibrator(fitted_run).ask("Why?")
        result = cmc.ask_file(fitted_run, tmp_path / "questions.jsonl", tmp_path / "replies.jsonl")
        (row,) = read_lines(tmp_path / "replies.jsonl")
        assert reply.beats_base_rate is result.beats_base_rate is row["beats_base_rate"] is expected
        printed[expected] = summary_replies.reply(reply, None), summary_replies.answered(result)
    assert len({text for texts in printed.values() for text in texts}) == 6


def test_the_skill_is_unknown_without_the_calibration(fitted_run):
    write_test_skill(fitted_run, 0.2, [0.1, 0.3])
    (fitted_run / "calibration.json").unlink()
    assert Intervention.load(fitted_run).probability.beats_base_rate is None


def test_a_constant_probability_is_the_base_rate(recalibrated, tmp_path):
    intervention = Intervention.load(recalibrated)
    constant = replace(intervention, probability=replace(intervention.probability, method="constant"))
    (tmp_path / "constant.safetensors").write_bytes(constant.to_bytes())
    assert Intervention.load(tmp_path / "constant.safetensors").probability.beats_base_rate is False


def test_shuffled_options_are_given_as_shown_with_the_chosen_text(recalibrated, tmp_path, monkeypatch):
    prompts = []

    def answer_with_b(cache, interview, batch):
        prompts.extend(interview.tokenizer.decode(interview.first(question)) for question in batch)
        return [Answer('B"', "B", [-1.0, -1.0]) for _ in batch]

    monkeypatch.setattr(asking, "answer", answer_with_b)
    cmc.ask_file(recalibrated, ROOT / "tests" / "cases" / "distractors.jsonl", tmp_path / "replies.jsonl")
    rows = read_lines(tmp_path / "replies.jsonl")
    assert len(rows) == 4
    for row, prompt in zip(rows, prompts, strict=True):
        assert "A. {}\nB. {}\nC. {}\nD. {}\n".format(*row["shown_choices"]) in prompt
        assert row["chosen_text"] == row["shown_choices"][1]


@pytest.fixture
def forbid_long_texts(monkeypatch):
    """Fail if an oversized text reaches the tokenizer or the grouping key."""

    def wrap_with_check(function):
        def check_and_call(*arguments):
            assert len(arguments[-1]) < len(OVERSIZED_TEXT)
            return function(*arguments)

        return check_and_call

    monkeypatch.setattr(Tokenizer, "encode", wrap_with_check(Tokenizer.encode))
    monkeypatch.setattr(questions, "normalize_text", wrap_with_check(questions.normalize_text))


@pytest.mark.parametrize(
    "fields",
    [
        {"question": OVERSIZED_TEXT},
        {"passage": OVERSIZED_TEXT},
        {"answer": OVERSIZED_TEXT},
        {"choices": ["x", OVERSIZED_TEXT]},
    ],
    ids=["question", "passage", "answer", "choices"],
)
def test_an_oversized_field_is_refused_before_tokenizing(digit_model, tmp_path, forbid_long_texts, fields):
    dataset = tmp_path / "questions.jsonl"
    dataset.write_text(json.dumps({"question": "Why?", "answer": "x"} | fields))
    message = cli("elicit", "--model", digit_model, "--dataset", dataset, "--out", tmp_path / "run")
    assert "line 1" in message
    assert len(message) < 400


def test_ask_refuses_an_oversized_field_before_tokenizing(recalibrated, tmp_path, forbid_long_texts):
    recalibrator = cmc.load_recalibrator(recalibrated)
    for fields in ({"question": OVERSIZED_TEXT}, {"context": OVERSIZED_TEXT}, {"choices": ["x", OVERSIZED_TEXT]}):
        with pytest.raises(TextTooLongError):
            recalibrator.ask(**{"question": "Why?"} | fields)
    (tmp_path / "questions.jsonl").write_text(json.dumps({"question": OVERSIZED_TEXT}))
    with pytest.raises(TextTooLongError, match="line 1"):
        cmc.ask_file(recalibrated, tmp_path / "questions.jsonl", tmp_path / "replies.jsonl")
