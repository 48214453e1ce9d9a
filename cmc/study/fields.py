"""A row's question, answers and options, wherever its benchmark's layout puts them."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile

from cmc.errors import InputError
from cmc.study.cells import fields, items, trimmed
from cmc.study.questions import LETTERS
from cmc.study.rows import ID_COLUMNS, Layout, Row, key

_OPTION_STEMS = ("option", "choice", "opt", "")
_DISTRACTOR_STEMS = ("distractor", "incorrectanswer", "wronganswer")
_COUNTS = (LETTERS.lower(), [str(n) for n in range(len(LETTERS))], [str(n + 1) for n in range(len(LETTERS))])


@dataclass(frozen=True)
class Options:
    texts: Sequence[str] = ()
    labels: Sequence[str] = ()  # the file's own, if it has any
    labelled_texts: Sequence[str] = ()  # the options as written, if each one starts with its label


def question_text(row: Row, layout: Layout) -> str:
    value = row.get(*layout.columns(row, "question"))
    inner = row.inner(value)
    return trimmed(row, inner.get("stem", "text") or value if inner else value)


def answer_texts(row: Row, value: object) -> list[str]:
    """A cell's answers. An object gives its `value` or `text`, and then its `aliases`."""
    texts = []
    for item in items(row, value):
        inner = fields(row, item)
        if inner and (parts := [part for name in ("value", "text", "aliases") for part in inner.values(name)]):
            texts += [text for part in parts for text in answer_texts(row, part)]
        else:
            texts.append(trimmed(row, item))
    return [text for text in texts if text]


def read_optional_answers(row: Row, layout: Layout) -> list[str]:
    with suppress(InputError):
        return answer_texts(row, row.get(*layout.columns(row, "answer")))
    return []


def options(row: Row, layout: Layout) -> Options:
    """From one cell that lists them, or from a column for each."""
    names = layout.roles["choices"]
    if len(names) > 1 and names[0] in layout.chosen:
        found = Options([trimmed(row, row.get(name)) for name in names])
    else:
        found = _listed(row, row.get(*names))
    if not any(found.texts):
        series = _series(tuple(row.cells), layout.chosen)
        stem = next((stem for stem in _OPTION_STEMS if stem in series and (stem or "a" in series[stem])), None)
        columns = [] if stem is None else series[stem]
        found = Options([trimmed(row, row.get(name)) for name in columns], [n[len(stem or "") :] for n in columns])
    texts = list(found.texts)
    while texts and not texts[-1]:
        texts.pop()
    if not all(texts):
        raise row.error(f"option {texts.index('') + 1} is empty. Fill it in.")
    return Options(texts, found.labels[: len(texts)])


def _listed(row: Row, value: object) -> Options:
    """["x", "y"], [{"label": "A", "text": "x"}, ...], {"label": [...], "text": [...]} or {"A": "x", ...}."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        with suppress(ValueError):
            value = json.loads(value)  # unlike an answer, "[1, 2]" can only be a list here
    if not (inner := fields(row, value)):
        listed = items(row, value)
        inner = Row(row.source, [("option", listed)])
        texts, labels = inner.get("option.text") or listed, inner.get("option.label")
    elif inner.values("text"):
        texts, labels = inner.get("text"), inner.get("label")
    else:
        texts, labels = [inner.get(name) for name in inner.names], inner.names
    found = Options(*([trimmed(row, item) for item in items(row, part)] for part in (texts, labels)))
    if found.labels and len(found.labels) != len(found.texts):
        raise row.error(f"{len(found.labels)} labels for {len(found.texts)} options. Give each option one of each.")
    return found


def distractors(row: Row, layout: Layout) -> list[str]:
    """The wrong options, in a file that keeps them apart from the right one."""
    names, series = layout.columns(row, "distractors"), _series(tuple(row.cells), layout.chosen)
    names = names or [name for stem in _DISTRACTOR_STEMS for name in series.get(stem, [])]
    return [text for name in names for text in answer_texts(row, row.get(name))]


def possible_options(row: Row, layout: Layout, count: int) -> list[str]:
    """Unread columns that look like options: a series such as `opa`, `opb`, one with a list, or else `count` texts."""
    known = {
        key(name.partition(".")[0]) for names in layout.roles.values() for name in names if name not in layout.rare
    }
    unread = {key(name): name for name in row.names if key(name) not in known}
    if series := _series(tuple(unread), ()):
        return [unread[name] for name in max(series.values(), key=len)]
    cells = {name: row.values(name)[0] for name in unread.values()}
    lists = [name for name, cell in cells.items() if isinstance(cell, list) or re.match(r"""\[["']""", str(cell))]
    texts = [name for name in cells if not re.fullmatch(ID_COLUMNS, key(name))]
    return lists[:1] or (texts if 2 <= count <= len(texts) else [])


@lru_cache(maxsize=64)
def _series(keys: tuple[str, ...], taken: tuple[str, ...]) -> dict[str, list[str]]:
    """The keys that count up after one stem, as `option1`, `option2` or `a`, `b` do, by stem."""
    free, series = set(keys) - set(map(key, taken)), dict[str, list[str]]()
    for count in _COUNTS:
        for stem in sorted(name[:-1] for name in free if name.endswith(count[0])):
            if stem + count[1] in free:
                series.setdefault(stem, list(takewhile(free.__contains__, (stem + suffix for suffix in count))))
    return series
