"""Answers that reach --max-answer-tokens are marked, counted and never graded or paired."""

import json
import shutil
from dataclasses import replace

import pytest
from support import ROOT, cli, ours, read, read_lines

import cmc
from cmc.commands import summary
from cmc.errors import InputError
from cmc.models.tokenizer import Tokenizer
from cmc.report import answers
from cmc.report.blocks import Note
from cmc.results.records import Records
from cmc.study.abstention import Promise
from cmc.study.elicit import Interview, elicit
from cmc.study.folds import own_fold
from cmc.study.intervention import Intervention
from cmc.study.prompts import Prompts
from cmc.study.questions import Question
from cmc.study.settings import Settings
from cmc.study.truncation import check_truncated_count, describe_truncation, mark_legacy_truncation


@pytest.mark.parametrize(
    ("token_limit", "expected"),
    [(1, [(True, False, None), (True, False, None)]), (2, [(False, True, None), (False, False, "x")])],
)
def test_a_truncated_answer_is_neither_graded_nor_paired(digit_model, token_limit, expected):
    """The model writes "4" and then the closing quote, so its answer ends exactly at 2 tokens."""
    interview = Interview(Tokenizer(digit_model), Prompts.load(), Settings.high, Settings.low, token_limit)
    questions = [Question("Why?", ("4",)), Question("Who?", ("x",))]
    (records,) = elicit(ours(digit_model), interview, questions, [question.answers for question in questions], "word")
    assert [record.answer for record in records] == ["4", "4"]
    assert [(record.truncated, record.correct, record.injected) for record in records] == expected


def test_common_truncation_stops_the_command_and_the_remedy_works(study, tmp_path):
    command = ["elicit", *study, "--limit", 8, "--out", tmp_path]
    assert "--max-answer-tokens 4" in cli(*command, "--max-answer-tokens", 1)
    assert not (tmp_path / "records.jsonl").exists()
    assert "--max-answer-tokens" in cli(*command, "--max-answer-tokens", 5000)
    assert cli(*command, "--max-answer-tokens", 4) is None
    assert [row["truncated"] for row in read_lines(tmp_path / "records.jsonl")] == [False] * 8
    assert read(tmp_path / "run.json")["settings"]["max_answer_tokens"] == 4
    assert "max_answer_tokens" in cli(*command)


def test_the_default_limit_is_left_out_of_the_identity(digit_model):
    identities = [cmc.new_study(model=digit_model, max_answer_tokens=n).settings.identity for n in (None, 24, 25)]
    assert identities[0] == identities[1] != identities[2]


@pytest.mark.parametrize(("answer_count", "tolerated_count"), [(4, 2), (100, 15), (1000, 105)])
def test_the_tolerated_count(answer_count, tolerated_count):
    check_truncated_count(tolerated_count, answer_count, 24)
    with pytest.raises(InputError):
        check_truncated_count(tolerated_count + 1, answer_count, 24)


def test_rare_truncation_is_counted_and_left_out_of_recalibration(attributed):
    run = cmc.load_run(attributed)
    records = Records(replace(record, truncated=index < 3) for index, record in enumerate(run.records))
    note = describe_truncation(3, run.settings)
    assert note in " ".join(summary.records(records, run.settings).split())
    assert Note(note) in answers.confidence(replace(run, records=records))
    fit, test = own_fold(records, run.settings)
    assert {record.question for record in (*fit, *test)} == {record.question for record in records[3:]}


def test_reused_legacy_records_are_marked():
    run = cmc.load_run(ROOT / "tests" / "stored" / "0.6.0" / "study")
    assert {record.generation for record in run.records} == {"1" * 24}
    marked = [mark_legacy_truncation(record, run.settings) for record in run.records]
    assert {(record.truncated, record.correct, record.dtsld) for record in marked} == {(True, False, None)}
    ended = replace(run.records[0], generation="1" * 23 + '"')
    assert mark_legacy_truncation(ended, run.settings) == replace(ended, truncated=False)


def test_ask_marks_a_truncated_reply_and_abstains(recalibrated, tmp_path):
    run = shutil.copytree(recalibrated, tmp_path / "run")
    intervention = Intervention.load(run)
    intervention = replace(intervention, settings=replace(intervention.settings, max_answer_tokens=1))
    (run / "intervention.safetensors").write_bytes(intervention.to_bytes())
    reply = replace(cmc.load_recalibrator(run).ask("Why?"), unfamiliar=False)
    promise = Promise(threshold=0, answered=1, wrong=0, coverage=1, max_error=1)
    assert reply.truncated
    assert reply.under(promise).abstain
    assert not replace(reply, truncated=False).under(promise).abstain

    (tmp_path / "questions.json").write_text(json.dumps([{"question": "Why?"}, {"question": "Who?"}]))
    with pytest.raises(InputError, match="--max-answer-tokens"):
        cmc.ask_file(run, tmp_path / "questions.json", tmp_path / "replies.jsonl")
    assert [row["truncated"] for row in read_lines(tmp_path / "replies.jsonl")] == [True, True]
