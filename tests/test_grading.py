import random
import string

import pytest

from cmc.study.datasets import load_questions
from cmc.study.grading import GRADERS, LETTERS, chosen_option, grade
from cmc.study.questions import Question

CITIES = ("Paris", "New York", "York", "Rome")
PHRASES = ("B. F. Skinner", "A long walk by the sea", "A cat", "A and B")


def right(answer, alias, grader="word"):
    return grade(Question("?", ("unrelated", alias)), answer, grader)


@pytest.mark.parametrize(
    ("answer", "alias"),
    [
        ("JOSE MARTI", "José Martí"),
        ("Lodz", "Łódź"),
        ("14 December", "14\u00a0December"),
        ("He was a politician.", "politician"),
        ("Newton's law", "Newton"),
        ("by Beatles", "The Beatles"),
        ("monkey", "A monkey"),
        ("the U.S. Army", "US"),
        ("us", "U.S."),
        ("JK Rowling", "J. K. Rowling"),
        ("Tom and Jerry", "Tom & Jerry"),
        ("rhythm-and-blues", "rhythm and blues"),
        ("1,000 years", "1000"),
        ("1989", "1989.0"),
        ("1914-1918", "1918"),
        ("-40", "\u221240"),
        ("type A+", "A+"),
        ("It is in C++.", "C++"),
        ("F#", "F♯"),
        ("vitamin A", "A"),
    ],
)
def test_word_grader_accepts(answer, alias):
    assert right(answer, alias)


@pytest.mark.parametrize(
    ("answer", "alias"),
    [
        ("police officer", "pol"),
        ("Australia", "US"),
        ("none of us", "US"),
        ("It is in France", "in"),
        ("It can be Peru", "CAN"),
        ("York", "New York"),
        ("A dog", "A"),
        ("C minor", "A minor"),
        ("vitamin C", "vitamin A"),
        ("C++", "C"),
        ("C", "C++"),
        ("C#", "C++"),
        ("O-", "O"),
        ("3.14", "3"),
        ("1,000", "1"),
        ("40", "-40"),
        ("-40", "40"),
        ("किम", "काम"),
        ("", "Paris"),
    ],
)
def test_word_grader_rejects(answer, alias):
    assert not right(answer, alias)


@pytest.mark.parametrize("alias", ["---", "*", "A+", "The A", ")", "🇫🇷"])
def test_awkward_aliases_match_only_themselves(alias):
    answers = ["---", "*", "A+", "The A", ")", "🇫🇷", "", "A", "A-", "The", "The A-Team", "**Paris**"]
    assert [answer for answer in answers if right(answer, alias)] == [alias]


@pytest.mark.parametrize(
    ("grader", "answer", "alias", "expected"),
    [
        ("substring", "police officer", "pol", True),
        ("substring", "Australia", "US", True),
        ("substring", "Politician", "politician", True),
        ("substring", "POLITICIAN", "politician", False),
        ("exact", "the  Beatles!", "Beatles", True),
        ("exact", "Marti\u0301", "Martí", True),
        ("exact", "Marti", "Martí", False),
        ("exact", "It is Paris", "Paris", False),
        ("exact", "C", "C++", True),
    ],
)
def test_official_rules_keep_their_quirks(grader, answer, alias, expected):
    assert right(answer, alias, grader) is expected


@pytest.mark.parametrize(
    "answer",
    ["A", "(a)", "a.", "**A**", "A. Paris", "A) Par", "Paris", '"paris"', "The answer is A.", "It is Paris"],
)
def test_ways_to_name_an_option(answer):
    assert chosen_option(answer, CITIES) == 0


@pytest.mark.parametrize(
    ("answer", "choices", "expected"),
    [
        ("It is New York", CITIES, 1),
        ("B. Rome", CITIES, 1),
        ("C is correct", CITIES, 2),
        ("A city called Rome", CITIES, 3),
        ("Paris or Rome", CITIES, None),
        ("(A) or (B)", CITIES, None),
        ("E", CITIES, None),
        ("I do not know", CITIES, None),
        ("", CITIES, None),
        ("B. F. Skinner", PHRASES, 0),
        ("B. A long wa", PHRASES, 1),
        ("A long walk b", PHRASES, 1),
        ("A cat", PHRASES, 2),
        ("A and B", PHRASES, 3),
        ("A dog", PHRASES, None),
        ("B", ("B", "Al", "In", "Tl"), 1),
        ("E", ("A", "E", "I", "O"), 1),
        ("c", ("Error", "a", "b", "c"), 3),
        ("2", ("12", "-2", "2", "2.5"), 2),
        ("1", ("12", "-2", "2", "2.5"), None),
        ("x-1", ("x+1", "x-1"), 1),
        ("6'", ("6", "6'"), 1),
        ("Aa", ("AA", "Aa", "aa"), 1),
        ("687", ("687", "687", "1,493"), None),
    ],
)
def test_chosen_option(answer, choices, expected):
    assert chosen_option(answer, choices) == expected


@pytest.mark.parametrize("grader", GRADERS)
def test_multiple_choice_is_graded_by_option(grader):
    question = Question("?", ("A",), CITIES)
    verdicts = [grade(question, answer, grader) for answer in ("A", "Paris", "B", "A city", "")]
    assert verdicts == [True, True, False, False, False]


@pytest.mark.parametrize("grader", GRADERS)
def test_any_alias_matches_itself(grader):
    rng = random.Random(0)
    for _ in range(500):
        alias = "".join(rng.choices(string.punctuation + "aAtThe 019é東", k=rng.randint(1, 8))).strip()
        assert not alias or right(alias, alias, grader), alias


def test_a_labelled_option_survives_being_cut_anywhere():
    rng = random.Random(0)
    words = ["A", "cat", "12", "Paris", "of", "the", "x+1"]
    for _ in range(200):
        choices = [" ".join(rng.choices(words, k=4)) for _ in range(4)]
        index = rng.randrange(4)
        answer = f"{LETTERS[index]}. {choices[index]}"
        assert chosen_option(answer[: rng.randint(1, len(answer))], choices) == index


def test_real_options_are_recognised(reference_data):
    for question in load_questions(str(reference_data / "data/mmlu/test"))[::10]:
        for index, choice in enumerate(question.choices):
            assert chosen_option(f"{LETTERS[index]}. {choice}", question.choices) == index
