"""Grading of replies with thinking blocks, option labels and restated answers."""

import random
from fractions import Fraction

import pytest
from support import ROOT

from cmc.study.datasets import load_questions
from cmc.study.grading import GRADERS, LETTERS, chosen_option, grade
from cmc.study.questions import Question

NUMBER_OPTIONS = ("21", "42", "48")
METAL_OPTIONS = ("chalk", "tin", "wax")


def is_correct(reply, alias, grader="word"):
    return grade(Question("?", (alias,)), reply, grader)


@pytest.mark.parametrize(
    "name", ["latex-answers", "thinking-replies", "options-in-question", "labelled-options", "or-restates"]
)
def test_case_file_grades_equal_its_labels(name):
    path = ROOT / "tests" / "cases" / f"{name}.jsonl"
    questions = load_questions(str(path), ["model_answer=reply", "correct=right"])
    grades = [grade(question, question.given, "word") for question in questions]
    assert grades == [question.correct for question in questions]


@pytest.mark.parametrize("grader", GRADERS)
@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("<think>The answer is {wrong}.</think>\n\n{correct}", True),
        ("The answer is {wrong}.\n</think>\n{correct}", True),
        ("<think>{wrong}</think>{wrong}<think>No.</think>{correct}", True),
        ("<think>{wrong}</think> <answer>{correct}</answer>", True),
        ("[THINK]{wrong}[/THINK]{correct}", True),
        ("<think>The answer is {correct}.</think>\n\n{wrong}", False),
        ("<thinking>\\boxed{{{correct}}}</thinking>{wrong}", False),
        ("<think>The answer is {correct}.", False),
        ("<think>{correct}</think>\n", False),
        ("<think>Yes.</think>{correct}<think>Or", False),
    ],
)
def test_only_text_after_thinking_is_graded(grader, template, expected):
    assert is_correct(template.format(correct="Lima", wrong="Quito"), "Lima", grader) is expected
    question = Question("?", ("B",), METAL_OPTIONS)
    assert grade(question, template.format(correct="B", wrong="C"), grader) is expected


def test_unclosed_thinking_is_not_an_empty_answer():
    assert not is_correct("<think>It is", "The", "exact")


@pytest.mark.parametrize(
    "template",
    ["{}){}", "({}){}", "{}) {}", "({}) {}", "{}.{}", "{}:{}", "[{}] {}", "**{}){}**", "The answer is {}){}."],
)
def test_label_and_text_choose_one_option(template):
    for options in (NUMBER_OPTIONS, METAL_OPTIONS):
        for index, option in enumerate(options):
            assert chosen_option(template.format(LETTERS[index], option), options) == index
            assert chosen_option(template.format(LETTERS[index].lower(), option), options) == index


@pytest.mark.parametrize(
    ("reply", "letter"),
    [
        ("(B)", "B"),
        ("B", "B"),
        ("(B) tin", "B"),
        ("Wax melts. So the answer is (B).", "B"),
        ("(B) or B", "B"),
        ("(B), because (C) melts.", "B"),
        ("(B) is hard. So we can rule out (C).", "B"),
        ("(B) sounds hard, but it melts. (C) is shiny, so I take (C)", "C"),
        ("(B) sounds hard, but it melts. Therefore it must be (C).", "C"),
        ("So the answer is (A) and (B).", None),
        ("So the answer is (B) and (A).", None),
        ("A)chalk or B)tin", None),
        ("(A)(B)", None),
        ("Not (B)", None),
    ],
)
def test_parenthesized_answer_is_graded_as_an_option(reply, letter):
    assert chosen_option(reply, METAL_OPTIONS) == (letter and LETTERS.index(letter))
    assert [label for label in "ABC" if is_correct(reply, f"({label})")] == list(letter or "")


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("B, or tin", 1),
        ("The answer is tin, or (B).", 1),
        ("tin or option B", 1),
        ("B or wax", None),
        ("(B) or wax", None),
        ("tin or (C)", None),
    ],
)
def test_option_given_twice_is_not_a_hedge(reply, expected):
    assert chosen_option(reply, METAL_OPTIONS) == expected


@pytest.mark.parametrize(
    ("reply", "alias", "expected"),
    [
        ("5 percent (or 0.05)", "0.05", True),
        ("5%, or 1/20, or 0.05", "5%", True),
        ("1/3, or about 0.33", "1/3", True),
        ("1 1/2 or 1.5", "1.5", True),
        ("2 hours, or 120 minutes", "120", True),
        ("5 miles, or roughly 8 km", "5 miles", True),
        ("50 cents or $0.50", "0.5", True),
        ("8 legs, or eight legs", "8", True),
        ("The World Health Organization, or WHO", "World Health Organization", True),
        ("Table salt, or in other words sodium chloride", "sodium chloride", True),
        ("Lima, or Lima", "Lima", True),
        ("5% or 0.5", "5%", False),
        ("5%, or 0.05, or 0.5", "5%", False),
        ("99% or 0.98", "99%", False),
        ("100 or 100.4", "100", False),
        ("1/2 or 1", "1", False),
        ("2 hours or 2 days", "2 hours", False),
        ("2 hours or 100 minutes", "2 hours", False),
        ("5 million or 5 billion", "5 million", False),
        ("5 May or 5 June", "5 May", False),
        ("May 5 or 5 June", "5 May", False),
        ("300 BC or 300 AD", "300 BC", False),
        ("Not 5%, or 0.05", "0.05", False),
        ("The World Health Organization or WTO", "WTO", False),
    ],
)
def test_restatement_is_not_a_hedge(reply, alias, expected):
    assert is_correct(reply, alias) is expected


def test_or_between_numbers_is_a_hedge_only_if_their_values_differ():
    rng = random.Random(0)
    forms = [lambda count: f"{count}%", lambda count: f"{count / 100:.2f}", lambda count: str(Fraction(count, 100))]
    for _ in range(300):
        percentage = rng.randint(1, 98)
        offset = rng.choice([0, 1])
        first_form, second_form = rng.sample(forms, 2)
        answers = [first_form(percentage), second_form(percentage + offset)]
        reply = rng.choice(["{} or {}", "It is {}, or {}.", "{} (or {})"]).format(*answers)
        assert is_correct(reply, rng.choice(answers)) == (offset == 0), reply
