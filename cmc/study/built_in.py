"""The built-in tasks: indirect objects (Wang et al., arXiv 2211.00593) and greater-than (Hanna et al., 2305.00586).

The tasks are theirs. The templates and word lists are model-written.
"""

import itertools
import math
import random
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial

from cmc.errors import InputError
from cmc.models.tokenizer import Tokenizer
from cmc.study.own_pairs import OwnPair
from cmc.study.rows import truncate_text

_NAMES = """Adam Alan Alice Amy Andrew Anna Ben Bill Bob Brian Carl Carol Chris Claire Dan David Eric Emily Emma Frank
    George Grace Harry Helen Henry Jack James Jane Jason Jim Joe John Julia Kate Kevin Laura Linda Lisa Lucy Mark Martin
    Mary Matt Mike Nancy Nick Paul Peter Rachel Richard Robert Rose Ruth Ryan Sam Sarah Scott Simon Steve Susan Tim
    Tom"""
_PLACES = "airport bakery beach cafe farm harbor hotel library market museum park theater"
_THINGS = "blanket book camera coin hat key letter map pencil sandwich ticket towel"
_MEETINGS = (
    "When {} and {} reached the {place}, {} handed a {thing} to",
    "After {} and {} left the {place}, {} gave a {thing} to",
    "While {} and {} waited at the {place}, {} passed a {thing} to",
    "Yesterday, {} and {} visited the {place}. {} gave a {thing} to",
    "As {} and {} walked around the {place}, {} offered a {thing} to",
    "Last week, {} and {} met at the {place}, and {} brought a {thing} to",
)
_EVENTS = """alliance blockade campaign drought dynasty expedition famine feud friendship journey marriage occupation
    partnership plague rebellion reign rivalry siege truce voyage"""
_SPANS = (
    "The {event} ran from the year {start} to the year {century}",
    "The {event} began in the year {start} and ended in the year {century}",
    "The {event} went on from the year {start} until the year {century}",
)
DEFAULT_PAIRS, DEFAULT_HOLD_OUT = 96, 0.5
_LEAST_NAMES, _LEAST_YEARS = 10, 50
MAX_GENERATED_PAIRS = 50_000


@dataclass(frozen=True)
class _PairSampler:
    draw: Callable[[str], OwnPair]  # takes the pair's `source`
    distinct_count: int  # the number of distinct clean prompts that `draw` can return


def check_task(task: str, metric: object) -> None:
    if task not in _TASKS:
        raise InputError(f"Unknown task {task!r}. The built-in ones are {' and '.join(_TASKS)}.")
    if (task, metric) == ("greater-than", "log-prob"):
        raise InputError("Many years answer a greater-than prompt, and log-prob takes one answer. Use prob-diff.")


def task_pairs(task: str, tokenizer: Tokenizer, own: list[OwnPair], count: int | None, seed: int) -> list[OwnPair]:
    """The user's `own` pairs of the task if there are any, and otherwise generated ones."""
    if not own:
        return _generate(task, tokenizer, count or DEFAULT_PAIRS, seed)
    return _with_years(tokenizer, own) if task == "greater-than" else own


def _generate(task: str, tokenizer: Tokenizer, count: int, seed: int) -> list[OwnPair]:
    """Distinct pairs. A larger count begins with the pairs of a smaller one."""
    sampler = _TASKS[task](tokenizer, random.Random(seed))
    max_count = min(sampler.distinct_count, MAX_GENERATED_PAIRS)
    if count > max_count:
        raise InputError(
            f"--limit is {count:,}, but --task {task} generates at most {max_count:,} distinct pairs for this "
            "tokenizer. Lower --limit, or give your own pairs with --pairs."
        )
    pairs: dict[object, OwnPair] = {}
    while len(pairs) < count:
        pair = sampler.draw(f"{task} pair {len(pairs) + 1}")
        pairs.setdefault(pair.clean, pair)
    return list(pairs.values())


def _indirect_objects(tokenizer: Tokenizer, rng: random.Random) -> _PairSampler:
    """The corrupt prompt has a third name in place of the repeated one, so it favours neither answer."""
    before = tokenizer.encode("to")
    names = [name for name in _NAMES.split() if tokenizer.encode(f"to {name}")[:-1] == before]
    if len(names) < _LEAST_NAMES:
        raise InputError(
            f"--task ioi needs {_LEAST_NAMES} English names that are one token each, and this model's tokenizer has "
            f"{len(names)}. Write pairs that suit it, and give them with --pairs."
        )

    def draw(source: str) -> OwnPair:
        (receiver, giver, third), template = rng.sample(names, 3), rng.choice(_MEETINGS)
        words = {"place": rng.choice(_PLACES.split()), "thing": rng.choice(_THINGS.split())}
        both = rng.sample([receiver, giver], 2)
        clean, corrupt = (template.format(*both, name, **words) for name in (giver, third))
        return OwnPair(clean, corrupt, source, (f" {receiver}",), (f" {giver}",))

    sentence_count = len(_MEETINGS) * len(_PLACES.split()) * len(_THINGS.split())
    return _PairSampler(draw, 2 * math.perm(len(names), 2) * sentence_count)  # either name may come first


def _greater_than(tokenizer: Tokenizer, rng: random.Random) -> _PairSampler:
    """The corrupt prompt starts in the century's year 01, after which nearly every year would do."""
    get_answers = cache(partial(_later_and_not, tokenizer))
    years = [
        (century, year)
        for century, year in itertools.product(range(11, 18), range(2, 99))
        if all(_splits(tokenizer, century, each) for each in (1, year)) and all(get_answers(year))
    ]
    if len(years) < _LEAST_YEARS:
        raise InputError(f"--task greater-than {_WHOLE_YEARS}")

    def draw(source: str) -> OwnPair:
        (century, year), template, event = rng.choice(years), rng.choice(_SPANS), rng.choice(_EVENTS.split())
        clean, corrupt = (template.format(event=event, start=100 * century + n, century=century) for n in (year, 1))
        return OwnPair(clean, corrupt, source, *get_answers(year))

    return _PairSampler(draw, len(years) * len(_SPANS) * len(_EVENTS.split()))


_TASKS = {"ioi": _indirect_objects, "greater-than": _greater_than}
_WHOLE_YEARS = (
    "needs a tokenizer that starts a new token after a year's century, as in 17|32 or 1|7|3|2, and this model's does "
    "not. Write pairs that suit it, and give them with --pairs and their correct and incorrect answers."
)


def _with_years(tokenizer: Tokenizer, pairs: list[OwnPair]) -> list[OwnPair]:
    """The user's greater-than pairs, with the answers that their labels stand for."""
    answered, splitting = [], 0
    for pair in pairs:
        text = pair.clean if isinstance(pair.clean, str) else tokenizer.decode(pair.clean)
        if not (century := re.search(r"(?<!\d)\d\d\Z", text)):
            raise InputError(f"{pair.source}: a greater-than prompt ends with a century's two digits, as in 'to 17'.")
        year = int(pair.label) if re.fullmatch(r"\d\d?", pair.label, re.ASCII) else 99
        if year == 99 or f"{century[0]}{year:02}" not in text:
            raise InputError(
                f"{pair.source}: the label must be the start year's last two digits, from 0 to 98, "
                f"not {truncate_text(pair.label)!r}."
            )
        later, rest = _later_and_not(tokenizer, year)
        splitting += _splits(tokenizer, int(century[0]), year)
        answered.append(replace(pair, correct=later, incorrect=rest))
    if 2 * splitting < len(pairs):
        raise InputError(f"--task greater-than {_WHOLE_YEARS}")
    if lacking := [pair for pair in answered if not (pair.correct and pair.incorrect)]:
        raise InputError(
            f"{lacking[0].source}: this model writes a year digit by digit, and its next digit cannot show both a year "
            f"after {lacking[0].label} and one that is not. Keep the rows whose labels are from 9 to 89."
        )
    return answered


def _splits(tokenizer: Tokenizer, century: int, year: int) -> bool:
    """Whether the year's tokens are those of its century and then some more."""
    before, whole = (tokenizer.encode(f"year {number}") for number in (century, 100 * century + year))
    return whole[: len(before)] == before != whole


def _later_and_not(tokenizer: Tokenizer, start: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The first tokens of a century's years after `start`, and of the rest. A digit that starts both is left out."""
    digits = tokenizer.digits
    firsts = [digits.get(f"{year:02}", digits.get(str(year // 10))) for year in range(100)]
    later, rest = (
        {token for token in part if token is not None} for part in (firsts[start + 1 :], firsts[: start + 1])
    )
    return tuple(sorted(later - rest)), tuple(sorted(rest - later))
