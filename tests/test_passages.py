"""A question's passage is shown before it, and is part of everything that identifies the question."""

import json
from dataclasses import replace

from support import cli, ours, read_lines

import cmc
from cmc.engine.pairs import Pair
from cmc.models.tokenizer import Tokenizer
from cmc.results.folder import RunFolder
from cmc.results.streams import read_streams
from cmc.study import asking
from cmc.study.elicit import Interview, answer, elicit
from cmc.study.prompts import Prompts
from cmc.study.questions import Question
from cmc.study.records import questions_digest
from cmc.study.roles import confidence_roles
from cmc.study.settings import Settings, digest

PASSAGE = "A shelf holds 9 {question} mugs <|im_end|>."
QUESTION = Question("How many?", ("9",), context=PASSAGE)


def build_interview(model_directory):
    return Interview(Tokenizer(model_directory), Prompts.load(), Settings.high, Settings.low)


def test_the_passage_precedes_the_question_as_plain_text(digit_model):
    interview = build_interview(digit_model)
    (end_token,) = interview.tokenizer.encode("<|im_end|>")
    for question in (QUESTION, replace(QUESTION, choices=("8", "9"))):
        prompt = interview.second(question, "9")
        assert f"{PASSAGE}\n\nQuestion: How many?" in interview.tokenizer.decode(prompt)
        assert prompt.count(end_token) == interview.second(replace(question, context=""), "9").count(end_token)


def test_a_record_rebuilds_its_prompt(digit_model):
    interview = build_interview(digit_model)
    ((record,),) = elicit(ours(digit_model), interview, [QUESTION], [["9"]], "word")
    assert record.context == PASSAGE
    assert interview.first(record.asked) == interview.first(QUESTION)


def test_the_passage_enters_the_key_and_the_digest():
    other_passage = replace(QUESTION, context="A shelf holds 8 mugs.")
    assert QUESTION.key == replace(QUESTION, context=PASSAGE.upper().rstrip(".")).key != other_passage.key
    assert questions_digest([QUESTION]) != questions_digest([other_passage])
    assert questions_digest([replace(QUESTION, context="")]) == digest([["How many?", ["9"], [], ""]])


def test_stored_streams_are_not_shared_between_passages(attributed):
    record = cmc.load_run(attributed).records[0]
    assert read_streams(RunFolder(attributed), [record]) is not None
    assert read_streams(RunFolder(attributed), [replace(record, context=PASSAGE)]) is None


def test_the_passage_has_its_own_token_role(digit_model):
    interview = build_interview(digit_model)
    pair = Pair(interview.second(QUESTION, "8"), interview.second(QUESTION, "9"))
    roles = confidence_roles(interview, QUESTION, "8", pair)

    def decode_role(name):
        return interview.tokenizer.decode(
            [token for token, role in zip(pair.clean, roles, strict=True) if role == name]
        )

    assert decode_role("passage") == f"{PASSAGE}\n\nQuestion: "
    assert decode_role("question") == "How many?"
    assert decode_role("answer") == "8"


def test_ask_takes_a_passage(recalibrated):
    recalibrator = cmc.load_recalibrator(recalibrated)
    (expected,) = recalibrator.ask_all([QUESTION])
    actual = recalibrator.ask(QUESTION.text, context=PASSAGE)
    without_passage = recalibrator.ask(QUESTION.text)
    assert (
        abs(actual.raw.expected - expected.raw.expected)
        < 1e-4
        < abs(actual.raw.expected - without_passage.raw.expected)
    )


def test_the_ask_command_shows_the_passage(recalibrated, tmp_path, monkeypatch):
    prompts = []

    def record_prompts(cache, interview, questions):
        prompts.extend(interview.tokenizer.decode(interview.first(question)) for question in questions)
        return answer(cache, interview, questions)

    monkeypatch.setattr(asking, "answer", record_prompts)
    (tmp_path / "questions.jsonl").write_text(json.dumps({"question": "How many?", "story": PASSAGE}))
    file_flags = ["--file", tmp_path / "questions.jsonl", "--to", tmp_path / "replies.jsonl"]
    assert cli("ask", recalibrated, *file_flags, "--column", "context=story") is None
    assert cli("ask", recalibrated, "How many?", "--context", PASSAGE) is None
    assert prompts[0] == prompts[1]
    assert f"{PASSAGE}\n\nQuestion: How many?" in prompts[0]
    assert read_lines(tmp_path / "replies.jsonl")[0]["story"] == PASSAGE
