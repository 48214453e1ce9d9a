"""Questions from files that need hold no answers, each beside its row's own columns."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace

from cmc.errors import InputError
from cmc.results.serial import Json
from cmc.study.asking import Reply
from cmc.study.datasets import open_tables
from cmc.study.question_files import check_unanswered, iterate_unanswered, question_layout
from cmc.study.questions import Question
from cmc.study.rows import Integer, Row

REPLY_KEYS = [field.name for field in fields(Reply)]


class QuestionFile:
    """`dataset` and `columns` are as `--dataset` and `--column` take them. Rows are built one at a time."""

    def __init__(self, dataset: str, columns: Sequence[str], seed: int) -> None:
        self._layout, self._seed = replace(question_layout(columns), required=("question",)), seed
        if self._layout.roles["model_answer"]:
            raise InputError("`ask` has the model write its own answers. Drop --column model_answer.")
        self._tables = open_tables(dataset, self._layout)
        for table in self._tables:
            check_unanswered(table, self._layout)

    def __len__(self) -> int:
        return sum(table.size for table in self._tables)

    def __iter__(self) -> Iterator[tuple[Question, Row]]:
        for table in self._tables:
            yield from iterate_unanswered(table, self._layout, self._seed)


def with_columns(reply: Json, row: Row) -> Json:
    """The reply's keys, then the row's. A name that is taken, or that a reply can have, gets `input_` before it."""
    merged = dict(reply)
    for name, value in row.items:
        value = _plain(value)
        if (name, value) != ("question", reply["question"]) and (name or value):
            while name in merged or name in REPLY_KEYS:
                name = f"input_{name}"
            merged[name] = value
    return merged


def _plain(value: object) -> object:
    """As JSON holds it."""
    if isinstance(value, Integer):
        return json.loads(value)
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, tuple) and not all(isinstance(pair, tuple) for pair in value):  # an entry of a Parquet map
        return list(map(_plain, value))
    if isinstance(value, tuple | dict):
        return {str(name): _plain(each) for name, each in dict(value).items()}
    if isinstance(value, list):
        return list(map(_plain, value))
    return value if value is None or isinstance(value, str | int) else str(value)
