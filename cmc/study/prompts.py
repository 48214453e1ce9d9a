"""The two turns of elicitation, as text."""

import json
import re
import tomllib
from dataclasses import dataclass
from importlib import resources

from cmc.errors import InputError
from cmc.files import user_path
from cmc.study.grading import LETTERS
from cmc.study.questions import Question

Turns = list[tuple[str, str]]


@dataclass(frozen=True)
class Prompts:
    """The keys are explained in `cmc/data/prompts.toml`."""

    system: str
    question: str
    multiple_choice: str
    answer_prefill: str
    answer_close: str
    confidence: str
    confidence_prefill: str

    @staticmethod
    def load(path: str | None = None, base: dict[str, str] | None = None) -> "Prompts":
        """The prompts in the TOML file at `path`. Keys that it leaves out come from `base`, or else the defaults."""
        defaults = tomllib.loads((resources.files("cmc.data") / "prompts.toml").read_text("utf-8"))
        try:
            given = {} if path is None else tomllib.loads(user_path(path).read_text("utf-8-sig"))
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot read the prompts in {path}: {error}. Give a UTF-8 TOML file.") from None
        for key, value in given.items():
            if key not in defaults or not isinstance(value, str):
                raise InputError(f"{path}: cannot use {key!r}. The keys are {', '.join(defaults)}, each a string.")
            wanted, found = (set(re.findall(r"\{\w+\}", text)) for text in (defaults[key], value))
            if wanted - found:
                raise InputError(f"{path}: {key!r} must contain {min(wanted - found)}.")
            if found - wanted:
                raise InputError(f"{path}: nothing is filled in for {min(found - wanted)} in {key!r}. Remove it.")
        return Prompts(**defaults | (base or {}) | given)

    def first_turn(self, question: Question) -> Turns:
        options = "\n".join(f"{letter}. {text}" for letter, text in zip(LETTERS, question.choices, strict=False))
        fills = {"{question}": question.text, "{choices}": options}
        template = self.multiple_choice if question.choices else self.question
        text = re.sub(r"\{(question|choices)\}", lambda slot: fills[slot[0]], template)
        if question.context:
            text = f"{question.context}\n\n{text}"
        return [*([("system", self.system)] if self.system else []), ("user", text)]

    def reply(self, answer: str) -> str:
        written = json.dumps(answer, ensure_ascii=False)[1:-1] if self._quoted else answer
        return self.answer_prefill + written + self.answer_close

    def second_turn(self, question: Question, answer: str) -> Turns:
        """The conversation with `answer` as the model's, whether it was or not."""
        return [*self.first_turn(question), ("assistant", self.reply(answer)), ("user", self.confidence)]

    def answer_end(self, generation: str) -> int | None:
        """Where the answer stops, if it has."""
        close = re.escape(self.answer_close[:1])
        ended = re.match(rf"\s*+(?:\\.|[^\\\n{close}])*+(?=[\n{close}])", generation)
        return ended.end() if ended else None

    def answer(self, generation: str) -> str:
        text = generation[: self.answer_end(generation)].strip()
        if self._quoted:
            try:
                return str(json.loads(f'"{text}"', strict=False).encode(errors="replace").decode())
            except ValueError:  # an escape that JSON does not have stays as the model wrote it
                pass
        return text

    @property
    def _quoted(self) -> bool:
        return self.answer_close.startswith('"')
