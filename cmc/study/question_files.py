"""From a file's rows to questions.

Some things cannot be told from one row, such as the notation of a multiple-choice key, and whether ";" joins several
answers. They are decided by a survey of the file that is the same whichever rows are sampled.
"""

import random
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from cmc.errors import InputError
from cmc.study import fields, keys
from cmc.study.cells import trimmed
from cmc.study.label_survey import LabelSurvey
from cmc.study.option_labels import has_option_labels, read_embedded_options, remove_own_label
from cmc.study.passages import PASSAGE_COLUMNS, exclude_title_columns, read_passage
from cmc.study.questions import LETTERS, Question
from cmc.study.replies import final_answer
from cmc.study.rows import Layout, Row, RowSource, format_flag, format_names, key, truncate_text
from cmc.study.unread_columns import check_unread_columns

SURVEYED_ROWS, _FIRST_ROWS = 20_000, 200
_STRAY_SEMICOLONS = 0.01  # in a smaller share of the answers than this, they are punctuation
_LIKE_A_KEY = re.compile(r"\(?[\dA-J](?:\)|\.0?)?", re.I)
_NO_PASSAGE = "context=none"

_GRADES = dict.fromkeys(("true", "1", "1.0", "yes", "y", "correct", "right"), True)
_GRADES |= dict.fromkeys(("false", "0", "0.0", "no", "n", "incorrect", "wrong"), False)
_ANSWER_KINDS = (*keys.ROLES.values(), "answer_list")  # roles that name the answer's column and say how to read it
_ROLES = {
    "question": ("question", "question_text", "problem", "question_stem", "q"),
    "context": PASSAGE_COLUMNS,
    "answer": ("answer", "answers", "possible_answers", "correct_answer", "answerKey", "answer_text", "answer #", "a"),
    **dict.fromkeys(_ANSWER_KINDS, ()),
    "canonical": ("obj",),
    "aliases": ("aliases",),
    "choices": ("choices", "options", "question.choices"),
    "distractors": ("distractors",),
    "relation": ("prop", "relation"),
    "model_answer": (),  # never assumed: a column of this name could as well hold the ideal answer
    "correct": (),
}


def _mmlu_header(first_row: list[str]) -> Sequence[str]:
    """MMLU's files have no header: a question, four options and the right one's letter."""
    is_mmlu = [cell.strip().upper() for cell in first_row[5:] if cell.strip()] in (["A"], ["B"], ["C"], ["D"])
    is_header = [*map(key, first_row[2:])] == [*"abcd"] and key(first_row[1]) in map(key, _ROLES["answer"])
    return ("question", *"ABCD", "answer") if is_mmlu and not is_header else ()


_QUESTIONS = Layout(
    _ROLES,
    ("question", "answer"),
    True,
    _mmlu_header,
    rare=("question_text", "problem", "question_stem", "q", "answer_text", "answer #", "a"),
    text_role="question",
    inherited_role="context",
)


def question_layout(columns: Sequence[str]) -> Layout:
    """Each of `columns` gives a role to a column, as role=name."""
    kinds = [column for column in columns if column.partition("=")[0] in _ANSWER_KINDS]
    named_columns = [column for column in columns if column != _NO_PASSAGE]
    layout = _QUESTIONS.naming([*named_columns, *(f"answer={column.partition('=')[2]}" for column in kinds)])
    if _NO_PASSAGE in columns:
        if any(column.startswith("context=") for column in named_columns):
            raise InputError(f"--column {_NO_PASSAGE} contradicts another --column context=. Keep one.")
        layout = replace(layout, ignored_roles=("context",))
    if kinds and (len(set(kinds)) > 1 or len(layout.roles["answer"]) > 1):
        raise InputError(f"--column {kinds[0]} names the answer, and so does another --column. Keep one.")
    if layout.roles["correct"] and not layout.roles["model_answer"]:
        raise InputError("Grades need the answers that they are for. Add --column model_answer=NAME.")
    return layout


@dataclass(frozen=True)
class _Cell:
    """One that gives answers."""

    role: str
    texts: list[str]
    plain: bool  # one text, not a list or an object

    def parts(self, separator: str) -> list[str]:
        """A separator inside brackets, as in P(A|B), separates nothing, nor do the bars of |x|."""
        if not self.plain or separator not in self.texts[0] or self.texts[0].startswith(separator):
            return self.texts
        parts = re.split(rf"{re.escape(separator)}(?![^(\[{{<]*[)\]}}>])", final_answer(self.texts[0]))
        return [part.strip() for part in parts if part.strip()] or self.texts


@dataclass(frozen=True)
class _Draft:
    """A row as far as it can be read alone."""

    row: Row
    question: Question  # without its answers
    column: str  # the answer's
    cells: list[_Cell]
    key: keys.Key | None
    distractors: list[str]

    def may_join(self, separator: str) -> bool:
        """Whether it is an open question whose one answer could be several."""
        cells = [cell for cell in self.cells if cell.role == "answer" and cell.plain]
        return not (self.key or self.distractors) and any(len(cell.parts(separator)) > 1 for cell in cells)


def read_questions(table: RowSource, indices: Sequence[int], layout: Layout, seed: int) -> list[Question]:
    """The questions at these ascending indices. `seed` orders the options that a file gives as distractors."""
    surveyed = _sample_survey_indices(table)
    layout = _resolve_layout(table, layout)
    labels = LabelSurvey(table, surveyed, layout)
    survey = [_draft(row, layout, labels) for row in table.rows(surveyed)]
    settled = any(layout.roles[kind] for kind in ("answer_list", "answer_text"))
    if not settled:
        _refuse_unread_options(survey, layout)
    lists = ("aliases", "answer") if layout.roles["answer_list"] else ("aliases",)
    has_bars = any(c.plain and c.role in lists and len(c.parts("|")) > 1 for draft in survey for c in draft.cells)
    has_semicolons = sum(draft.may_join(";") for draft in survey) >= _STRAY_SEMICOLONS * len(survey)
    named = {notation for notation, role in keys.ROLES.items() if layout.roles[role]}
    notations = named or keys.file_notations([draft.key for draft in survey if draft.key])

    def finished(draft: _Draft) -> Question:
        if draft.key:
            return replace(draft.question, answers=(draft.key.letter(notations, bool(named)),))
        if named - {"text"}:
            raise draft.row.error("the answer counts options, but there are none. Name them with --column choices=.")
        if not settled:
            _refuse_joined_answers(draft, "|;" if has_semicolons else "|")
        answers = _open_answers(draft, layout, lists, "|" if has_bars else ";")
        if draft.distractors:
            return _with_distractors(draft, answers, seed, labels)
        return replace(draft.question, answers=answers)

    questions = dict(zip(surveyed, map(finished, survey), strict=True))
    others = [index for index in indices if index not in questions]
    questions.update(zip(others, (finished(_draft(row, layout, labels)) for row in table.rows(others)), strict=True))
    return [questions[index] for index in indices]


def check_unanswered(table: RowSource, layout: Layout) -> None:
    """Where the first rows do have answers, they can show that their options went unread."""
    layout = _resolve_layout(table, layout)
    labels = LabelSurvey(table, _sample_survey_indices(table), layout)
    survey = []
    for row in _read_first_rows(table):
        with suppress(InputError):
            survey.append(_draft(row, layout, labels))
    if survey and not any(layout.roles[kind] for kind in ("answer_list", "answer_text")):
        _refuse_unread_options(survey, layout)


def _sample_survey_indices(table: RowSource) -> list[int]:
    return sorted(random.Random(0).sample(range(table.size), min(table.size, SURVEYED_ROWS)))


def _resolve_layout(table: RowSource, layout: Layout) -> Layout:
    """Return `layout` without the passage columns that hold titles. Raise if a needed column appears to be unread."""
    first_rows = _read_first_rows(table)
    layout = exclude_title_columns(first_rows, layout)
    check_unread_columns(first_rows, layout)
    return layout


def _read_first_rows(table: RowSource) -> list[Row]:
    return list(table.rows(range(min(table.size, _FIRST_ROWS))))


def iterate_unanswered(table: RowSource, layout: Layout, seed: int) -> Iterator[tuple[Question, Row]]:
    layout = _resolve_layout(table, layout)
    labels = LabelSurvey(table, _sample_survey_indices(table), layout)
    for row in table.rows(range(table.size)):
        yield _read_unanswered(row, layout, seed, labels), row


def _read_unanswered(row: Row, layout: Layout, seed: int, labels: LabelSurvey) -> Question:
    """The question as `read_questions` would ask it. An answer is read only where it is one of the options."""
    text, options = fields.question_text(row, layout), labels.read_options(row).texts
    if not text:
        raise row.error("no question. Fill it in or remove the row.")
    if options:
        _check_count(row, options)
    elif fields.distractors(row, layout):
        draft = _draft(row, layout, labels)
        return _with_distractors(draft, _open_answers(draft, layout, ("aliases",), "|"), seed, labels)
    elif embedded := read_embedded_options(text, fields.read_optional_answers(row, layout), layout):
        text = embedded.stem
        options = embedded.texts
    return Question(text, (), tuple(options), source=row.source, context=read_passage(row, layout))


def _draft(row: Row, layout: Layout, labels: LabelSurvey) -> _Draft:
    def cell(role: str) -> str:
        return trimmed(row, row.get(*layout.roles[role]))

    def needed(what: str) -> InputError:
        return row.error(f"no {what}. Fill it in or remove the row.")

    roles, text, options = layout.roles, fields.question_text(row, layout), labels.read_options(row)
    if not text:
        raise needed("question")
    names = layout.columns(row, "answer")
    is_option_column = names == ["a"] and "a" in layout.rare and options.texts
    is_row_number = names == ["answer #"] and "answer #" in layout.rare and not options.texts
    if is_option_column or is_row_number:
        raise row.error(f"no answer among the columns ({format_names(row.names)}). Name it with --column answer=NAME.")
    if names and names[0] not in layout.chosen:
        row.get(*names)  # refuses `answer` beside `correct_answer`, since one may be a model's
    columns = [(role, name) for role in ("canonical", "answer", "aliases") for name in layout.columns(row, role)]
    cells = [_answer_cell(row, role, row.get(name)) for role, name in columns]
    answers = list(dict.fromkeys(answer for found in cells for answer in found.texts))
    if not answers:
        raise needed("answer")
    given = cell("model_answer") if roles["model_answer"] else None
    if given == "":
        raise needed("model answer")
    correct = _GRADES.get(cell("correct").casefold())
    if roles["correct"] and correct is None:
        grade = truncate_text(cell("correct"))
        raise row.error(f"the grade {grade!r} is neither true nor false. Write one of those, or 1 or 0.")

    distractors = [] if options.texts else fields.distractors(row, layout)
    embedded = None if options.texts or distractors else read_embedded_options(text, answers, layout)
    if embedded:
        text = embedded.stem
        options = fields.Options(embedded.texts)
    passage = read_passage(row, layout)
    question = Question(text, (), tuple(options.texts), cell("relation"), row.source, given, correct, passage)
    column = names[0] if names else roles["answer"][0]
    if options.texts:
        _check_count(row, options.texts)
        if len(answers) > 1:
            raise row.error("several answers to a multiple-choice question. Give one.")
        written = remove_own_label(answers[0], options.texts)
        if answers[0] in options.labelled_texts:
            written = options.texts[options.labelled_texts.index(answers[0])]
        found = keys.Key.read(row, column, written, options.texts, options.labels)
        return _Draft(row, question, column, cells, found, [])
    return _Draft(row, question, column, cells, None, distractors)


def _answer_cell(row: Row, role: str, value: object) -> _Cell:
    texts = fields.answer_texts(row, value)
    return _Cell(role, texts, isinstance(value, str) and texts == [trimmed(row, value)])


def _check_count(row: Row, choices: Sequence[str]) -> None:
    if not 2 <= len(choices) <= len(LETTERS):
        raise row.error(f'give 2 to {len(LETTERS)} options, in columns A, B, ... or as a list: ["x", "y"].')


def _open_answers(draft: _Draft, layout: Layout, lists: Sequence[str], separator: str) -> tuple[str, ...]:
    """Cells whose role is among `lists` are split at the separator."""
    answers = [text for cell in draft.cells for text in (cell.parts(separator) if cell.role in lists else cell.texts)]
    return tuple(dict.fromkeys(answers if layout.roles["answer_text"] else map(final_answer, answers)))


def _with_distractors(draft: _Draft, answers: Sequence[str], seed: int, labels: LabelSurvey) -> Question:
    """The order depends on the question's text, so it is the same in every sample."""
    choices = list(dict.fromkeys([answers[0], *(text for text in draft.distractors if text not in answers)]))
    _check_count(draft.row, choices)
    choices = labels.remove_labels(choices)
    correct_choice = choices[0]
    random.Random(f"{seed} {draft.question.text}").shuffle(choices)
    return replace(draft.question, answers=(LETTERS[choices.index(correct_choice)],), choices=tuple(choices))


def _refuse_joined_answers(draft: _Draft, separators: str) -> None:
    """The answer "red; blue" may be two accepted answers, or one answer that needs both."""
    if separator := next(filter(draft.may_join, separators), None):
        raise draft.row.error(
            f"the answer {str(draft.row.get(draft.column))[:60]!r} may be several, joined by {separator!r}. "
            f"Add --column answer_list={draft.column} to accept any one of them, or "
            f"--column answer_text={draft.column} to keep it whole."
        )


def _has_options_as_answers(draft: _Draft, layout: Layout) -> bool:
    """Whether the row has the layout of ReClor and LSAT: the options in `answers`, and the key in `label`."""
    has_key = any(_LIKE_A_KEY.fullmatch(str(label)) for label in draft.row.values("label"))
    return has_key and draft.column not in layout.chosen and any(len(cell.texts) > 1 for cell in draft.cells)


def _refuse_unread_options(survey: Sequence[_Draft], layout: Layout) -> None:
    """Or else a question would be an open one whose answer is "1" or "B"."""
    plain = [draft for draft in survey if not (draft.key or draft.distractors)]
    keyed = [draft for draft in plain if all(_LIKE_A_KEY.fullmatch(t) for cell in draft.cells for t in cell.texts)]
    marks = {text.strip("()")[0].upper() for draft in keyed for cell in draft.cells for text in cell.texts}
    count = max((int(mark) if mark.isdecimal() else LETTERS.find(mark) + 1 for mark in marks), default=0)
    if len(keyed) == len(survey) and (names := fields.possible_options(survey[0].row, layout, count)):
        flags = " ".join(format_flag("choices", name) for name in names[: len(LETTERS)])
        raise survey[0].row.error(
            f"the answers look like the keys of options, but no options were found. If those are in "
            f"{format_names(names)}, add {flags}. Otherwise add --column answer_text={survey[0].column}."
        )
    if len(keyed) == len(survey) and all(has_option_labels(draft.question.text) for draft in survey):
        raise survey[0].row.error(
            "the options seem to be inside the question. End it with one line per option, as in '(A) text', and give "
            f"the answer as a letter. Or add {format_flag('answer_text', survey[0].column)} to ask it as written."
        )
    if len(plain) == len(survey) and all(_has_options_as_answers(draft, layout) for draft in survey):
        raise survey[0].row.error(
            f"the column {survey[0].column!r} may hold options, of which 'label' gives the right one. If so, add "
            f"--column choices={survey[0].column} --column answer=label. "
            f"Otherwise add --column answer={survey[0].column}."
        )
    # Among lettered keys, an open question may well have the answer 8.
    kinds = {draft.key.written.isdecimal() for draft in survey if draft.key and "text" not in draft.key.readings}
    for draft in keyed:
        if any(text.isdecimal() in kinds for cell in draft.cells for text in cell.texts):
            raise draft.row.error(
                f"the answer to {truncate_text(draft.question.text)!r} looks like a key, but there are no options. "
                "Add them or remove the row."
            )
