"""The roles of a confidence prompt's tokens, and a pair in one line of text."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from cmc.engine.pairs import Pair
from cmc.engine.roles import FIRST, LAST, Roles, tokens_by_slot
from cmc.models.cache import common_prefix
from cmc.study.elicit import Interview
from cmc.study.questions import Question

QUESTION = "question"
_STAND_INS = "x", "7"  # a text can start or end like one of them, but not like both
_BEFORE, _CHANGED, _AFTER = 32, 16, 8  # the most tokens of each part of an excerpt


def confidence_roles(interview: Interview, question: Question, answer: str, pair: Pair) -> list[str]:
    """A part of the prompt is the tokens that change when its text does, which holds for any prompts and template."""
    clean = list(pair.clean)

    def part(prompt: Callable[[str], list[int]]) -> tuple[int, int]:
        versions = [clean, *map(prompt, _STAND_INS)]
        return len(common_prefix(versions)), len(clean) - len(common_prefix([each[::-1] for each in versions]))

    def asking(text: str) -> list[int]:
        return interview.second(replace(question, text=text, choices=(text,) * len(question.choices)), answer)

    def requesting(text: str) -> list[int]:
        return replace(interview, prompts=replace(interview.prompts, confidence=text)).second(question, answer)

    def replace_context(text: str) -> list[int]:
        return interview.second(replace(question, context=text), answer)

    spare = pair.prefix + pair.span - len(clean)  # these slots lie in the answer
    asked, (start, end), request = part(asking), part(lambda text: interview.second(question, text)), part(requesting)
    start, end = min(start, pair.prefix), max(end, pair.prefix)
    starts = {FIRST: 0, "system prompt": 1}
    if question.context:
        starts["passage"] = part(replace_context)[0]
    starts |= {
        QUESTION: asked[0],
        "answer instruction": asked[1],
        "answer": start,
        "end of the answer's turn": end + spare,
        "confidence request": request[0] + spare,
        "start of the reply": request[1] + spare,
        LAST: len(clean) + spare - 1,
    }
    return [next(role for role in reversed(starts) if starts[role] <= slot) for slot in range(len(clean) + spare)]


def excerpt(pair: Pair, roles: Roles, decode: Callable[[list[int]], str]) -> str:
    """What differs, as [clean -> corrupt], with the question if there is one and otherwise the text around it."""
    sides = tokens_by_slot(pair)

    def text(tokens: Sequence[int | None], most: int, from_end: bool = False) -> str:
        real = [token for token in tokens if token is not None]
        more = "…" * (len(real) > most)
        return more + decode(real[-most:]) if from_end else decode(real[:most]) + more

    if not (differing := [slot for slot, (one, other) in enumerate(zip(*sides, strict=True)) if one != other]):
        return text(sides[0], _BEFORE, from_end=True)
    start, stop = differing[0], differing[-1] + 1
    if QUESTION in roles:
        start, stop = min(start, roles.index("answer")), max(stop, roles.index("answer") + roles.count("answer"))
    change = "[{} → {}]".format(*(text(side[start:stop], _CHANGED).strip() for side in sides))
    if QUESTION in roles:
        asked = [token for token, role in zip(sides[0], roles, strict=True) if role == QUESTION]
        return f"{text(asked, _BEFORE).strip()} {change}"
    space = " " * text(sides[0][start:stop], 1).startswith(" ")
    return text(sides[0][:start], _BEFORE, from_end=True) + space + change + text(sides[0][stop:], _AFTER)
