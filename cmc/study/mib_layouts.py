"""The pair layouts of the MIB benchmark, as `HFEAPDataset` in hannamw/MIB-circuit-track reads them.

A record has a `prompt`, and one or more counterfactuals: nested objects that each have a `prompt` too. The correct
answer is the record's label and the incorrect one is the counterfactual's, both stored without a leading space.
"""

from collections.abc import Sequence

from cmc.study.cells import items, text_of
from cmc.study.rows import Layout, Row, format_flag, format_names, key, truncate_text

# MIB's defaults for its indirect-object, multiple-choice and arithmetic tasks, in order of precedence.
_DEFAULT_COUNTERFACTUALS = ("s2_io_flip_counterfactual", "symbol_counterfactual", "random_counterfactual")
_INDIRECT_OBJECT_COLUMNS = {"correct": "metadata.indirect_object", "incorrect": "metadata.subject"}


def infer_prompt_columns(row: Row, columns: Sequence[str]) -> list[str]:
    """Return the role=name entries that `columns` lacks to read `row` as an MIB record, or [] if it is not one."""
    counterfactuals = [name for name in row.names if name in _DEFAULT_COUNTERFACTUALS or row.values(f"{name}.prompt")]
    if not row.values("prompt") or not counterfactuals:
        return []
    named_roles = {column.partition("=")[0] for column in columns}
    inferred_columns = [] if "clean" in named_roles else ["clean=prompt"]
    if "corrupt" in named_roles:
        return inferred_columns
    defaults = [name for name in _DEFAULT_COUNTERFACTUALS if name in counterfactuals]
    if not defaults and len(counterfactuals) > 1:
        flag = format_flag("corrupt", f"{counterfactuals[0]}.prompt")
        raise row.error(f"there are several counterfactuals ({format_names(counterfactuals)}). Choose one: {flag}.")
    return [*inferred_columns, f"corrupt={(defaults or counterfactuals)[0]}.prompt"]


def get_counterfactual_name(layout: Layout) -> str | None:
    """Return the counterfactual's column if the prompt columns of `layout` are MIB's, and otherwise None."""
    counterfactual, _, field = layout.roles["corrupt"][0].rpartition(".")
    is_mib_layout = counterfactual and key(field) == key(layout.roles["clean"][0]) == "prompt"
    return counterfactual if is_mib_layout else None


def read_labels(row: Row, layout: Layout, counterfactual: str) -> tuple[str, str] | None:
    """Return the (correct, incorrect) labels, or None if the record's answers are in other columns or absent."""
    correct = _read_label(row, layout, "correct", "")
    incorrect = _read_label(row, layout, "incorrect", f"{counterfactual}.")
    return (correct, incorrect) if correct and incorrect else None


def _read_label(row: Row, layout: Layout, role: str, prefix: str) -> str:
    """`prefix` is the path of the object that has the label. A column named with --column must be one of MIB's."""
    if any(name in layout.chosen or row.values(name) for name in layout.roles[f"{role}_idx"]):
        return ""
    key_column = f"{prefix}answerKey"
    label_columns = [_INDIRECT_OBJECT_COLUMNS[role], key_column, f"{prefix}label"]
    if given_columns := layout.columns(row, role):
        label_columns = [name for name in label_columns if key(name) == key(given_columns[0])]
    for column in label_columns:
        if label := text_of(row, row.get(column)).strip():
            return _get_option_label(row, label, prefix) if column == key_column else label
    return ""


def _get_option_label(row: Row, answer_key: str, prefix: str) -> str:
    labels = [text_of(row, label).strip() for label in items(row, row.get(f"{prefix}choices.label"))]
    if not answer_key.isdecimal() and answer_key in labels:
        return answer_key
    if answer_key not in map(str, range(len(labels))):
        raise row.error(
            f"{prefix}answerKey is {truncate_text(answer_key)!r}, which is not an index from 0 into the {len(labels)} "
            f"entries of {prefix}choices.label. Correct it or remove the row."
        )
    return labels[int(answer_key)]
