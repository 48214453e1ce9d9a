"""Passages, lists of questions, files keyed by id, labelled options, and the length of reader errors."""

import json
import re
import shlex
from pathlib import Path

import pytest
from data_files import encode, workbook

from cmc.errors import InputError
from cmc.study.datasets import load_questions
from cmc.study.own_pairs import load_pairs
from cmc.study.unanswered import QuestionFile

CASES = Path(__file__).parent / "cases"
PASSAGE = "The ferry leaves at noon, and the crossing takes two hours."
QUESTIONS = ["In 1990, who led Peru?", "Who wrote Emma?", "What is 1,000 plus 5?"]
MAX_ERROR_LENGTH = 700


@pytest.fixture
def write_file(tmp_path):
    def write_file(name, content):
        if isinstance(content, list):
            content = encode(content, Path(name).suffix)
        elif isinstance(content, dict):
            content = json.dumps(content)
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(path)

    return write_file


def load_unanswered(path, columns=()):
    return [question for question, _ in QuestionFile(str(path), columns, seed=0)]


def load_texts(path, columns=()):
    return [question.text for question in load_unanswered(path, columns)]


def get_suggested_columns(load, path):
    """Return the role=name values of the --column flags in the error that `load(path)` raises."""
    with pytest.raises(InputError) as error:
        load(path)
    return [shlex.split(value)[0] for value in re.findall(r"--column ('[^']+'|\w+=\w+)", str(error.value))]


both_readers = pytest.mark.parametrize("load", [load_questions, load_unanswered])


@both_readers
def test_passage_column_is_read_by_default(load):
    path = CASES / "passage-needed.jsonl"
    expected = [json.loads(line)["passage"] for line in path.read_text().splitlines()]
    assert [question.context for question in load(str(path))] == expected
    assert [question.context for question in load(str(path), ["context=none"])] == ["", ""]


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"Body": PASSAGE}, PASSAGE),  # SVAMP
        ({"article": PASSAGE}, PASSAGE),  # RACE
        ({"CONTEXTS": ["One.", "Two."]}, "One.\n\nTwo."),  # PubMedQA
        ({"context": {"contexts": ["One.", "Two."], "labels": ["AIMS", "RESULTS"]}}, "One.\n\nTwo."),
        ({"context": {"title": ["T"], "sentences": [["One.", "Two."]]}}, "One.\nTwo."),  # HotpotQA
        ({"passage": '["Quoted"] is how it starts.'}, '["Quoted"] is how it starts.'),
        ({"explanation": PASSAGE, "context_id": "a" * 40}, ""),
    ],
)
def test_passage_layouts(write_file, suffix, fields, expected):
    (question,) = load_questions(write_file("q" + suffix, [{"question": "When?", "answer": "2 pm"} | fields]))
    assert (question.text, question.context) == ("When?", expected)


@both_readers
def test_named_passage_columns_are_joined_in_order(write_file, load):
    path = write_file("q.csv", "question,answer,second,first,passage\nWhen?,2 pm,Two.,One.,Unused.")
    assert load(path, ["context=first", "context=second"])[0].context == "One.\n\nTwo."


@both_readers
@pytest.mark.parametrize("name", ["text", "Reading passage", "background"])
def test_ambiguous_passage_column_is_refused_with_both_flags(write_file, load, name):
    path = write_file("q.csv", [{"question": "When?", "answer": "2 pm", name: PASSAGE}])
    columns = get_suggested_columns(load, path)
    assert [load(path, [column])[0].context for column in columns] == [PASSAGE, ""]


@both_readers
@pytest.mark.parametrize("columns", [[], ["context=context"]])
@pytest.mark.parametrize("container", ["squad", "array", "lines"])
def test_nested_questions_inherit_their_own_passage(write_file, load, columns, container):
    record = {"question": "When?", "answers": [{"text": "noon", "answer_start": 0}]}
    paragraphs = [{"context": "One.", "qas": [record, record]}, {"qas": [record], "context": "Two."}]
    if container == "squad":
        path = write_file("q.json", {"version": "1.1", "data": [{"title": "T", "paragraphs": paragraphs}]})
    else:
        path = write_file("q.json" if container == "array" else "q.jsonl", paragraphs)
    assert [question.context for question in load(path, columns)] == ["One.", "One.", "Two."]


def test_options_in_an_answers_column_are_not_accepted_answers(write_file):
    path = write_file("q.json", [{"context": PASSAGE, "question": "When?", "answers": ["1 pm", "2 pm"], "label": 0}])
    (question,) = load_questions(path, get_suggested_columns(load_questions, path)[:2])
    assert (question.choices, question.answers) == (("1 pm", "2 pm"), ("A",))


def test_file_keyed_by_id(write_file):
    path = str(CASES / "keyed-by-id.json")
    assert [question.answers for question in load_questions(path, ["answer=final_decision"])] == [("yes",), ("no",)]
    assert [row.get("id") for _, row in QuestionFile(path, (), seed=0)] == ["1001", "1002"]
    with pytest.raises(InputError, match="QUESTION, final_decision"):
        load_questions(path)
    records = {f"id{index}": {"question": f"Is it {index}?", "answer": "no"} for index in range(50)}
    assert len(load_questions(write_file("q.json", {"version": 1, "data": records}))) == 50
    with pytest.raises(InputError):
        load_questions(write_file("q.json", records | {"last": {"question": "Unanswered?"}}))


def test_question_number_column_is_not_the_question():
    assert load_texts(CASES / "question-number-column.csv") == ["Who wrote Emma?", "Which river runs through Cairo?"]


@both_readers
@pytest.mark.parametrize(("header", "number"), [("Question", "1"), ("Q", "Q1"), ("Problem", "1.")])
def test_numbered_questions_are_refused_with_the_text_column(write_file, load, header, number):
    path = write_file("q.csv", f"{header},Topic,Full prompt,Answer\n{number},Art,Who wrote Emma?,Austen")
    assert load(path, get_suggested_columns(load, path))[0].text == "Who wrote Emma?"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("q.txt", (CASES / "question-list.txt").read_bytes()),
        ("q.csv", "\n".join(QUESTIONS)),
        ("q.csv", "\ufeff" + "\r\n".join(["Question", *QUESTIONS])),
        ("q.txt", "\r".join(["Questions:", *QUESTIONS])),
        ("q.csv", "\n".join(["My quiz", "", "question", *QUESTIONS])),
        ("q.csv", "".join(f'"{text}",,\n' for text in QUESTIONS)),
        ("q.csv", [{"question": text} for text in QUESTIONS]),
        ("q.txt", "\n---\n".join(["```text", *QUESTIONS, "```"])),
        ("q.json", json.dumps(QUESTIONS)),
        ("q.xlsx", workbook(Sheet=[[text] for text in QUESTIONS])),
    ],
    ids=lambda value: value if isinstance(value, str) and value.startswith("q.") else "",
)
def test_list_of_questions(write_file, name, content):
    assert load_texts(write_file(name, content)) == QUESTIONS


@pytest.mark.parametrize(
    "lines",
    [
        ['"Hey Jude" is by which band?', 'Who sang "Help"'],
        ["What is f(x,y) if x is 0?", "What is |x| there?"],
        ["Who wrote Emma?", "Problem, in French?"],
        ["Who wrote Emma? Give one name", "Name the type in int x = 1;"],
        ["where is Paris, Texas", "who wrote emma"],
        ["in 1990, who led peru", "in 1815, who wrote emma"],
        ["what is the halting problem", "who wrote emma"],
        ["who sang hey jude", "when, roughly, did rome fall"],
    ],
)
def test_punctuation_in_a_list_is_text(write_file, lines):
    assert load_texts(write_file("q.txt", "\n".join(lines))) == lines


def test_header_settles_an_ambiguous_list(write_file):
    assert load_texts(write_file("q.txt", "question\nwhere is Paris, Texas")) == ["where is Paris, Texas"]
    path = write_file("q.csv", "Text of the question\nwho wrote emma")
    assert load_texts(path, get_suggested_columns(load_texts, path)) == ["who wrote emma"]


def test_oversized_line_is_refused(write_file):
    with pytest.raises(InputError, match="line 2"):
        load_texts(write_file("q.txt", "Who?\n" + "why " * 50_000))


def test_quoted_entry_may_span_lines(write_file):
    questions = load_unanswered(write_file("q.csv", 'question\n"Read ""this"".\nWhy?"\n\nWho?'))
    assert [(q.text, q.source) for q in questions] == [
        ('Read "this".\nWhy?', "q.csv, line 2"),
        ("Who?", "q.csv, line 5"),
    ]


@pytest.mark.parametrize(
    "content",
    [
        "prompt\nWho wrote Emma?\nWho led Peru?",
        "Text of the question\nwho wrote emma\nwho led peru",
        "who wrote emma, Jane Austen\nwho led peru, Fujimori",
        "Who wrote Emma? Jane Austen\nWho led Peru? Fujimori",
        "Question #,Prompt\n1,Who wrote Emma?",
        "Who wrote Emma?,Austen\nWho led Peru?,Fujimori",
        "Who wrote Emma?, Austen\nWho led Peru?, Fujimori",
        "1\tWho wrote Emma?\n2\tWho led Peru?",
        "question\nWho wrote Emma?,Austen",
        "Which is a gas?\nA. Neon\nB. Zinc",
        "",
    ],
)
def test_other_files_are_not_read_as_lists(write_file, content):
    with pytest.raises(InputError):
        load_texts(write_file("q.csv", content))


@both_readers
@pytest.mark.parametrize(
    "content",
    [
        "question,answer\nWho wrote Emma?,Austen\nIn 1990, who led Peru?",
        "question,answer\nWho wrote Emma?,Austen\nIn 1990,who led Peru",
        "question, answer\nWho wrote Emma?, Austen\nIn 1990, who led Peru",
        "question, answer\nWho wrote Emma?, Austen\nIn 1990, name the leader of Peru.",
        "question,answer\nWho wrote Emma?,Austen\nWhat is 1,000 plus 5?",
        "question,answer\nWho wrote Emma?,Austen\nIn 1990, name the leader of Peru.",
        "question,answer\nWho wrote Emma?\nName the capital, please",
        "question,answer,notes\nWho wrote Emma?,Austen,\nIn 1990, who led Peru?,Fujimori",
    ],
)
def test_question_split_at_an_unquoted_comma_is_refused(write_file, load, content):
    with pytest.raises(InputError, match="line 3"):
        load(write_file("q.csv", content))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("Capital of Peru, Lima", ("Capital of Peru", "Lima")),
        ("First album by Hendrix,Are You Experienced?", ("First album by Hendrix", "Are You Experienced?")),
        ('"In 1990", who led Peru?', ("In 1990", "who led Peru?")),
        ("In 1990 he led Peru,who is Fujimori", ("In 1990 he led Peru", "who is Fujimori")),
        ("According to Say,when supply rises so does demand", ("According to Say", "when supply rises so does demand")),
        ("Add 99 and 1,100", ("Add 99 and 1", "100")),
    ],
)
def test_delimiter_after_a_complete_question_is_accepted(write_file, line, expected):
    (question,) = load_questions(write_file("q.csv", f"question,answer\n{line}"))
    assert (question.text, *question.answers) == expected


@both_readers
@pytest.mark.parametrize("answer", ["(B)", "B", "tin", "(B) tin"])
@pytest.mark.parametrize(
    "options",
    [
        "\nOptions:\n(A) chalk\n(B) tin\n(C) wax",
        "\r\n\r\nA. chalk\r\nB. tin\r\nC. wax\r\nAnswer:",
        " Answer Choices: (A) chalk (B) tin (C) wax",
        " A) chalk B) tin C) wax",
    ],
)
def test_options_inside_the_question(write_file, load, options, answer):
    (question,) = load(write_file("q.jsonl", [{"question": "Which is a metal?" + options, "answer": answer}]))
    assert (question.text, question.choices) == ("Which is a metal?", ("chalk", "tin", "wax"))
    assert question.answers == (("B",) if load is load_questions else ())


@both_readers
@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("Which of these are metals?\n(A) tin\n(B) zinc", "both"),
        ("Let x be 3.\n(a) Double it.\n(b) Add 1.", "7"),
        ("Who was born first: A. A. Milne or B. B. King?", "Milne"),
    ],
)
def test_open_question_keeps_its_labelled_parts(write_file, load, text, answer):
    (question,) = load(write_file("q.jsonl", [{"question": text, "answer": answer}]))
    assert (question.text, question.choices) == (text, ())


def test_inseparable_options_are_refused(write_file):
    text = "Is (A) tin or (B) wax a metal?"
    path = write_file("q.jsonl", [{"question": text, "answer": "(A)"}])
    assert load_questions(path, get_suggested_columns(load_questions, path))[0].text == text


@pytest.mark.parametrize(
    ("options", "answer", "expected"),
    [
        (["A)36", "B)42"], "B", ("36", "42")),
        (["(A)36", "(B)42"], "(B)42", ("36", "42")),
        (["a ) 36", "b ) 42"], "b", ("36", "42")),
        (["1. tin", "2. wax"], 2, ("tin", "wax")),
        (["B. anthracis", "A. baumannii"], "B", None),
        (["1. Mai", "2. Mai"], "B", None),
        (["1: 2", "2: 3"], "B", None),
        (["1.5", "2.5"], "B", None),
        (["1:30", "2:30"], "B", None),
        (["A.D. 79", "B.C. 44"], "B", None),
        (["(A)", "(B)"], "B", None),
        (["A. Lincoln", "G. Washington"], "B", None),
    ],
)
def test_option_labels_are_not_option_text(write_file, options, answer, expected):
    (question,) = load_questions(write_file("q.jsonl", [{"question": "?", "options": options, "answer": answer}]))
    assert (question.choices, question.answers) == (expected or tuple(options), ("B",))


@both_readers
@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
@pytest.mark.parametrize("column", ["options", "distractors"])
def test_stray_labels_stay_in_a_file_of_unlabelled_options(write_file, load, suffix, column):
    records = [{"question": "?", column: ["x", "y"], "answer": "x"}] * 200
    stray_record = {"question": "?", column: ["A. Lincoln", "B. Franklin"], "answer": "A. Lincoln"}
    questions = load(write_file("q" + suffix, [stray_record, *records]))
    assert len(questions) == 201
    assert sorted(questions[0].choices) == ["A. Lincoln", "B. Franklin"]


@both_readers
@pytest.mark.parametrize("other_count", [0, 300])
@pytest.mark.parametrize("choices", [("B. anthracis", "A. baumannii", "C. difficile"), ("2. Mai", "1. Mai", "3. Mai")])
def test_initials_do_not_change_the_key(write_file, load, other_count, choices):
    records = [{"question": "?", "choices": ["x", "y"], "answer": "A"}] * other_count
    question = load(write_file("q.jsonl", [*records, {"question": "?", "choices": choices, "answer": "A"}]))[-1]
    assert question.choices == choices
    assert question.answers == (("A",) if load is load_questions else ())


@both_readers
@pytest.mark.parametrize(
    ("choices", "expected"),
    [(["B. anthracis", "A. baumannii"], ["B. anthracis", "A. baumannii"]), (["B) 42", "A) 36"], ["42", "36"])],
)
def test_distractors_lose_labels_but_keep_initials(write_file, load, choices, expected):
    (question,) = load(write_file("q.jsonl", [{"question": "?", "answer": choices[0], "distractors": choices[1:]}]))
    assert set(question.choices) == set(expected)
    assert question.choices["AB".index(question.answers[0])] == expected[0]


@both_readers
@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
@pytest.mark.parametrize(
    "fields",
    [
        {"paragraphs": [{"title": "T", "paragraph_text": PASSAGE}]},
        {"document": {"text": PASSAGE}},
        {"ctxs": [{"title": "T", "text": PASSAGE}]},
        {"evidence": PASSAGE},
        {"input": PASSAGE},
    ],
)
def test_nested_or_retrieved_passage_is_refused_with_both_flags(write_file, load, suffix, fields):
    path = write_file("q" + suffix, [{"question": "When?", "answer": "2 pm"} | fields])
    columns = get_suggested_columns(load, path)
    assert [load(path, [column])[0].context for column in columns] == [PASSAGE, ""]


@both_readers
@pytest.mark.parametrize("name", ["article", "story", "body", "paragraph"])
@pytest.mark.parametrize("title", ["Paris", "12", "Martin Luther King Jr.", "https://en.wikipedia.org/wiki/Paris"])
def test_title_is_not_a_passage(write_file, load, name, title):
    path = write_file("q.csv", [{"question": "Capital of France?", "answer": "Paris", name: title}])
    assert load(path)[0].context == ""
    assert load(path, [f"context={name}"])[0].context == title


@both_readers
@pytest.mark.parametrize("bodies", [["Paco had 26 cookies"], ["Dan has $ 4.", "A mug is full.", "At the zoo"]])
def test_short_word_problem_is_a_passage(write_file, load, bodies):
    path = write_file("q.json", [{"Body": body, "Question": "How many?", "Answer": 26} for body in bodies])
    assert [question.context for question in load(path)] == bodies


def test_space_after_the_delimiter_is_padding_if_the_header_has_it(write_file):
    (question,) = load_questions(write_file("q.csv", "question, answer\nName the largest animal, the blue whale"))
    assert (question.text, question.answers) == ("Name the largest animal", ("the blue whale",))


MANY_FIELDS = {f"field{index}": "x" for index in range(2000)}
LONG_TEXT = "x" * 200_000
OVERSIZED_FILES = {
    "keyed.json": {name: {"prompt": "x"} for name in MANY_FIELDS},
    "flat.json": MANY_FIELDS,
    "splits.json": {name: [{"question": "?", "answer": "x", "clean": "x", "corrupt": "y"}] for name in MANY_FIELDS},
    "columns.json": dict.fromkeys(("question", "answer", "clean", "corrupt"), MANY_FIELDS),
    "name.json": {LONG_TEXT: 1},
    "key.jsonl": [{"question": "?", "choices": ["a", "b"], "answer": LONG_TEXT}],
    "id.jsonl": [{"clean": "x", "corrupt": "y", "correct_idx": "1" * 200_000}],
    "cell.csv": f"question,answer,clean,corrupt\n{LONG_TEXT},a,b,c",
}


@pytest.mark.parametrize("load", [load_questions, load_pairs])
@pytest.mark.parametrize("name", OVERSIZED_FILES)
def test_error_length_does_not_depend_on_file_size(write_file, load, name):
    with pytest.raises(InputError) as error:
        load(write_file(name, OVERSIZED_FILES[name]))
    assert len(str(error.value)) < MAX_ERROR_LENGTH
