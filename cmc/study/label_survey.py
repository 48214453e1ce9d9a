"""Decide once per file whether a leading "A." is an option's label or a part of its text."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

from cmc.errors import InputError
from cmc.study import fields
from cmc.study.option_labels import remove_unordered_labels, split_labels
from cmc.study.rows import Layout, Row, RowSource

_MIN_LABELLED_FRACTION = 0.01  # in a smaller fraction of the rows, a label is part of the option's text


class LabelSurvey:
    """Removes option labels if enough rows at `indices` have them. They are read only once a row has labels."""

    def __init__(self, table: RowSource, indices: Sequence[int], layout: Layout) -> None:
        self._table = table
        self._indices = indices
        self._layout = layout

    def read_options(self, row: Row) -> fields.Options:
        options = fields.options(row, self._layout)
        labels, texts = split_labels(options.texts)
        if labels and self._has_labels:
            return fields.Options(texts, options.labels or labels, options.texts)
        return options

    def remove_labels(self, choices: list[str]) -> list[str]:
        """`choices` is a row's answer followed by its distractors."""
        texts = remove_unordered_labels(choices)
        return texts if texts != choices and self._has_labels else choices

    @cached_property
    def _has_labels(self) -> bool:
        labelled_count = 0
        for row in self._table.rows(self._indices):
            with suppress(InputError):  # raised again when the row is read as a question
                labelled_count += self._is_labelled(row)
            if labelled_count >= _MIN_LABELLED_FRACTION * len(self._indices):
                return True
        return False

    def _is_labelled(self, row: Row) -> bool:
        if texts := fields.options(row, self._layout).texts:
            labels, _ = split_labels(texts)
            return bool(labels)
        answers = fields.read_optional_answers(row, self._layout)
        choices = list(dict.fromkeys([*answers[:1], *fields.distractors(row, self._layout)]))
        return remove_unordered_labels(choices) != choices
