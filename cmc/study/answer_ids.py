"""Detect, without a model, numbers that were given as token ids but are years or class labels."""

import re
from collections.abc import Sequence

from cmc.errors import InputError

_MAX_CLASS_LABEL = 9
_ID_COLUMN = re.compile(r"(?:^|[\W_])(?:idx|ids?)$", re.IGNORECASE)
_INCORRECT_COLUMN = re.compile("other|wrong|incorrect|bad|foil|distractor|corrupt", re.IGNORECASE)


def check_not_years(source: str, prompts: Sequence[str], answer_ids: Sequence[Sequence[int]]) -> None:
    """Raise `InputError` if most prompts end with a century and contain the year that their one answer id completes."""
    years = []
    for prompt, ids in zip(prompts, answer_ids, strict=True):
        century = re.search(r"(?<!\d)\d\d\Z", prompt[-3:])
        if century and len(ids) == 1:
            year = f"{century[0]}{ids[0]:02}" if ids[0] < 100 else str(ids[0])
            if re.search(rf"(?<!\d){year}(?!\d)", prompt):
                years.append(year)
    if 2 * len(years) > len(prompts):
        raise InputError(
            f"{source}: the values of correct_idx are years from the prompts, such as {years[0]}, and not token ids. "
            "Use --task greater-than with the metric prob-diff, or give the answers as text, as correct and incorrect."
        )


def check_not_class_labels(source: str, answer_ids: Sequence[Sequence[int]]) -> None:
    """Raise `InputError` if all answer ids are single digits that count from 0 or 1."""
    distinct_ids = sorted({token_id for ids in answer_ids for token_id in ids})
    if distinct_ids and distinct_ids[0] <= 1 and distinct_ids[-1] <= _MAX_CLASS_LABEL:
        raise InputError(
            f"{source}: the only answer ids are {', '.join(map(str, distinct_ids))}, so they are class labels or "
            "option indices, and not token ids. Give each answer's text, as correct and incorrect."
        )


def is_id_column(name: str) -> bool:
    return bool(_ID_COLUMN.search(name))


def sort_id_columns(names: Sequence[str]) -> list[str]:
    """Return the `names` that suggest token ids, with those that suggest the incorrect answer last."""
    return sorted(filter(is_id_column, names), key=lambda name: bool(_INCORRECT_COLUMN.search(name)))
