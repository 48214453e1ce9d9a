"""Near duplicates share a key and a side of the split, and stored runs keep the split that they have."""

import hashlib
import json
import shutil
from dataclasses import replace

import pytest
from support import ROOT, read

import cmc
from cmc.pipeline.records import reusable
from cmc.results.folder import RunFolder
from cmc.results.records import Records
from cmc.study.folds import own_fold, unseen_folds
from cmc.study.intervention import Intervention
from cmc.study.questions import Question
from cmc.study.settings import Settings, digest

STORED_RUN = ROOT / "tests" / "stored" / "0.6.0" / "study"
ENDINGS = ("?", " ?", ".", "")


def compute_legacy_split(text):
    """The rule of release 0.6.0."""
    return "test" if hashlib.sha256(" ".join(text.casefold().split()).encode()).digest()[0] % 2 else "fit"


def build_records(texts):
    template = cmc.load_run(STORED_RUN).records[0]
    return [replace(template, question=text, split=compute_legacy_split(text)) for text in texts]


@pytest.mark.parametrize(
    "variants",
    [
        ("Who led Peru?", "who led peru ?", "WHO  LED\u00a0PERU.", "Who led Peru", "¿Who led Peru?!", "Who led Peru…"),
        ("In 1990, who led Peru?", "In 1990 who led Peru", "In 1990,who led Pe\u200bru\uff1f"),
        ('Who sang "Don\'t Go"?', "Who sang “Don\u2019t Go”?", "who sang dont go", "Who sang Don\u00b4t Go"),
        ("Who is José Martí?", "Who is Jose\u0301 Marti\u0301?"),
        ("Is J.K. Rowling well-known?", "Is J. K. Rowling well known?", "Is JK Rowling well\u2013known?"),
        ("What is 1,000+2.5?", "What is 1000 + 2.5."),
        ("中国的首都是哪里\uff1f", "中国 的 首都 是 哪里。", "中国的首都是哪里"),
    ],
)
def test_near_duplicates_share_a_key_and_a_side(variants):
    questions = [Question(text, ()) for text in variants]
    assert len({question.key for question in questions}) == 1
    for seed in range(8):
        assert len({question.split_by(seed) for question in questions}) == 1


def test_different_questions_keep_different_keys():
    texts = ["Is 2.5 odd?", "Is 25 odd?", "What is 2+2?", "What is 2=2?", "Who is Al?", "Who is Ali?", "कि?", "की?"]
    assert len({Question(text, ()).key for text in texts}) == len(texts)


def test_a_question_without_other_punctuation_keeps_its_legacy_side():
    texts = [f"What is the capital of Country {index}?" for index in range(100)]
    assert [Question(text, ()).split for text in texts] == list(map(compute_legacy_split, texts))


def test_a_multiple_choice_key_depends_on_the_right_option_and_not_on_the_distractors():
    original = Question("Which is a gas?", ("A",), ("Neon", "Zinc"))
    duplicate = Question("which is a gas", ("C",), ("Iron", "zinc.", "NEON"))
    same_stem = Question("Which is a gas?", ("A",), ("Argon", "Zinc"))
    assert original.key == duplicate.key != same_stem.key


def test_arithmetic_operators_distinguish_questions():
    expressions = ["7 - 3", "7 * 3", "7/3", "7 % 3", "-7 * 3", "7 + 3", "7 * -3", "7 3"]
    assert len({Question(f"What is {expression}?", ()).key for expression in expressions}) == len(expressions)
    assert Question("What is 7*3?", ()).key == Question("what is 7 * 3", ()).key


def test_a_legacy_split_is_not_tested_on_near_duplicates_of_fit_questions():
    records = build_records(f"Question {index}{ending}" for index in range(100) for ending in ENDINGS)
    fit, test = own_fold(records, Settings())
    assert fit == [record for record in records if record.split == "fit"]
    assert test
    assert {record.asked.key for record in fit}.isdisjoint(record.asked.key for record in test)


def test_legacy_fingerprints_exclude_the_fitted_questions_and_their_near_duplicates():
    records = build_records(f"Who, in {index}{ending}" for index in range(30) for ending in ENDINGS)
    legacy_hashes = frozenset(int(digest(f"who, in {index}.")[:15], 16) for index in range(10))
    intervention = replace(Intervention.load(STORED_RUN), seen=legacy_hashes)
    unseen = [record.question for _, test in unseen_folds(records, intervention, "source") for record in test]
    assert sorted(unseen) == sorted(record.question for record in records[10 * len(ENDINGS) :])


def test_legacy_records_are_not_reused_if_a_grade_would_differ(tmp_path):
    run_directory = RunFolder(shutil.copytree(STORED_RUN, tmp_path / "run"))
    records = Records.load(run_directory)
    assert len(reusable(run_directory, run_directory.settings())) == len(records)
    records[0] = replace(records[0], correct=not records[0].correct)
    records.write(run_directory)
    assert not reusable(run_directory, run_directory.settings())


def test_a_legacy_run_keeps_its_split_when_resumed_or_reused(digit_model, tmp_path):
    texts = [f"Q{index}{ending}" for index in range(4) for ending in ENDINGS]
    dataset = tmp_path / "questions.jsonl"
    dataset.write_text("".join(json.dumps({"question": text, "answer": f"x{text[1]}"}) + "\n" for text in texts))
    settings = {"model": digit_model, "dataset": dataset, "dtype": "float32"}

    def elicit_splits(name, **overrides):
        return [record.split for record in cmc.new_study(out=tmp_path / name, **settings, **overrides).elicit()]

    new_splits = elicit_splits("new")
    legacy_splits = list(map(compute_legacy_split, texts))
    assert new_splits == [Question(text, ()).split for text in texts] != legacy_splits

    # An interrupted run of release 0.6.0 has a run.json without `split_version`, and no records.
    shutil.copytree(tmp_path / "new", tmp_path / "legacy")
    run_file = read(tmp_path / "legacy" / "run.json")
    del run_file["settings"]["split_version"]
    (tmp_path / "legacy" / "run.json").write_text(json.dumps(run_file))
    (tmp_path / "legacy" / "records.jsonl").unlink()
    assert elicit_splits("legacy") == legacy_splits
    assert cmc.load_run(tmp_path / "legacy").settings.identity == cmc.load_run(tmp_path / "new").settings.identity

    assert elicit_splits("reused", earlier=tmp_path / "legacy") == legacy_splits
    assert elicit_splits("elicited-again", earlier=tmp_path / "legacy", grader="exact") == legacy_splits
    reseeded = elicit_splits("reseeded", earlier=tmp_path / "legacy", split_seed=1)
    assert reseeded == [Question(text, ()).split_by(1) for text in texts]
