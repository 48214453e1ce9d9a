"""The user's own pairs: from a file, and from text to tokens."""

import json
import logging
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from cmc.engine.pairs import Pair
from cmc.engine.task import Example
from cmc.errors import InputError
from cmc.models.config import Config
from cmc.models.tokenizer import Tokenizer
from cmc.study import answer_ids, mib_layouts
from cmc.study.cells import items, text_of
from cmc.study.questions import sample
from cmc.study.rows import (
    ID_COLUMNS,
    Integer,
    Layout,
    MissingColumnError,
    Row,
    format_flag,
    format_names,
    key,
    truncate_text,
)
from cmc.study.settings import ANSWERED, digest
from cmc.study.tables import read_rows

Prompt = str | Sequence[int]
Answers = tuple[str | int, ...]  # texts or token ids

_ROLES = {
    "clean": ("clean",),
    "corrupt": ("corrupt", "corrupted"),
    "correct": ("correct",),
    "incorrect": ("incorrect",),
    "correct_idx": ("correct_idx", "correct_id", "high"),  # `high` and `low` are those of a run's pairs.jsonl
    "incorrect_idx": ("incorrect_idx", "incorrect_id", "low"),
}
_PAIRS = Layout(_ROLES, ("clean", "corrupt"), trim=False)
# MIB's greater-than files have the start year in `correct_idx`.
_LABELLED = Layout(
    _ROLES | {"label": ("label", "correct_idx")}, ("clean", "corrupt", "label"), trim=False, rare=("correct_idx",)
)
_NO_ANSWER = re.compile(rf"{ID_COLUMNS}|source|split|use|notes?|comments?|corrupt(ed)?hard")
_MAX_ID_DIGITS = 18
_LOGGER = logging.getLogger(__name__)

# Scripts that put spaces between words: up to Devanagari's neighbours, Latin and Greek's extensions, and Hangul.
_WORD = r"(?=[^\W_])[\0-\u0dff\u1e00-\u1fff\uac00-\ud7af]"
_WANTS_A_SPACE = re.compile(
    rf"""(?: \s\S*{_WORD}                                    # a word
           | {_WORD}(?:[)"\u201d]|[)\]"'\u201d]*\ ?[.,:;?!])  # and what closes it
           | \ (?:[-=]*>|[-=:|\u2013\u2014\u2192\u21d2]+)     # a sign that stands apart, as in `hot ->`
        )\Z""",
    re.VERBOSE,
)
_SAYS_NOTHING = re.compile(r"[\W_]*(?:(?:the|an?) )?", re.IGNORECASE)


@dataclass(frozen=True)
class OwnPair:
    """A clean prompt and its corrupt counterpart, exactly as written."""

    clean: Prompt
    corrupt: Prompt
    source: str
    correct: Answers = ()
    incorrect: Answers = ()
    unknown: tuple[str, ...] = ()  # the columns of its file that were not read, and could hold an answer
    label: str = ""  # of a greater-than pair: its start year's last two digits

    def example(self, tokenizer: Tokenizer, config: Config, metric: object, bos: bool = False) -> Example:
        """Checked tokens. A difference compares the answers' first tokens, and a log-probability takes all of one."""
        for text in (self.clean, self.corrupt, *self.correct, *self.incorrect):
            if isinstance(text, str):
                tokenizer.check_length(text, self.source)
        clean, corrupt = (tokens_of(tokenizer, prompt, bos) for prompt in (self.clean, self.corrupt))
        Pair(clean, corrupt, self.source).check(config)
        if metric == "log-prob":
            answer = self._whole_answer(tokenizer, config)
            Pair(clean + answer[:-1], corrupt + answer[:-1], self.source).check(config)
            return Example(Pair(clean, corrupt, self.source), answer)
        if metric not in ANSWERED:
            return Example(Pair(clean, corrupt, self.source))
        if not (self.correct and self.incorrect):
            raise InputError(
                f"{self.source}: {metric} needs a correct and an incorrect answer. Give both, or use the metric "
                f"log-prob for a correct one alone, or kl for none.{naming_advice(self.unknown, bool(self.correct))}"
            )
        space, spelled = self._spelled(tokenizer, config)
        for tokens in spelled:
            first, whole = tokenizer.decode(tokens[:1]), tokenizer.decode(tokens)
            article = first + " " * whole.startswith(f"{first} ")
            if len(tokens) > 1 and _SAYS_NOTHING.fullmatch(article):
                raise InputError(
                    f"{self.source}: only an answer's first token is scored, and that of {truncate_text(whole)!r} is "
                    f"{first!r}, which does not stand for it. Move that token to the end of both prompts, or use "
                    "log-prob or kl."
                )
        firsts = [tokens[0] for tokens in spelled]
        high, low = firsts[: len(self.correct)], firsts[len(self.correct) :]
        if shared := set(high) & set(low):
            raise InputError(
                f"{self.source}: a correct and an incorrect answer both start with the token "
                f"{tokenizer.decode([min(shared)])!r}, so their logits cannot differ. Change one, or remove the pair."
            )
        return Example(Pair(clean + space, corrupt + space, self.source), high, low)

    def cut(self, tokenizer: Tokenizer, config: Config) -> int:
        """How many of the answers go on after the token that is scored."""
        return sum(len(tokens) > 1 for tokens in self._spelled(tokenizer, config)[1])

    def _whole_answer(self, tokenizer: Tokenizer, config: Config) -> list[int]:
        """One text, or the ids of its tokens in order."""
        if not self.correct or (len(self.correct) > 1 and any(isinstance(answer, str) for answer in self.correct)):
            raise InputError(
                f"{self.source}: log-prob needs one correct answer, and this pair has {len(self.correct)}."
                + naming_advice(() if self.correct else self.unknown)
            )
        return [token for answer in self.correct for token in self._tokens(tokenizer, config, answer)]

    def _spelled(self, tokenizer: Tokenizer, config: Config) -> tuple[list[int], list[list[int]]]:
        """The tokens that all the answers start with, and each one's tokens after those.

        The shared tokens are a bare space and, if the answers are whole numbers, their common leading digits.
        """
        answers = (*self.correct, *self.incorrect)
        spelled = [self._tokens(tokenizer, config, answer) for answer in answers]
        are_numbers = len(answers) > 1 and all(isinstance(text, str) and text.strip().isdecimal() for text in answers)
        prefix: list[int] = []
        while all(len(tokens) > 1 and tokens[0] == spelled[0][0] for tokens in spelled):
            is_leading_space = not prefix and not tokenizer.decode(spelled[0][:1]).strip()
            if not (is_leading_space or are_numbers):
                break
            prefix.append(spelled[0][0])
            spelled = [tokens[1:] for tokens in spelled]
        return prefix, spelled

    def _tokens(self, tokenizer: Tokenizer, config: Config, answer: str | int) -> list[int]:
        if not isinstance(answer, str):
            if not 0 <= answer < config.vocabulary:
                raise InputError(
                    f"{self.source}: the token id {answer} is outside this model's 0..{config.vocabulary - 1}, so the "
                    "ids were made for another tokenizer. Give the answers as text, as correct and incorrect."
                )
            return [int(answer)]
        prompt = self.clean if isinstance(self.clean, str) else tokenizer.decode(self.clean)
        if _needs_space(prompt, answer):
            answer = truncate_text(answer)
            raise InputError(
                f"{self.source}: the answer {answer!r} has no leading space, so it would be glued to the prompt, as in "
                f"{prompt[-20:] + answer!r}. Write {' ' + answer!r}. If you mean the glued piece, give its token id."
            )
        before, tokens = tokenizer.encode(prompt), tokenizer.encode(prompt + answer)
        if tokens[: len(before)] != before or len(tokens) == len(before):
            raise InputError(
                f"{self.source}: the answer {truncate_text(answer)!r} starts no token of its own after "
                f"{prompt[-20:]!r}. Put the space between them at the start of the answer, and none at the end of "
                "the prompt."
            )
        return tokens[len(before) :]


def _needs_space(prompt: str, answer: str) -> bool:
    """Whether `answer` would be joined to the last word of `prompt`."""
    in_a_number = re.search(r"\d[.,:]?\Z", prompt[-2:]) and answer[:1].isdigit()
    return bool(_WANTS_A_SPACE.search(prompt[-200:]) and re.match(_WORD, answer) and not in_a_number)


def pairs_digest(pairs: Iterable[tuple[Prompt, Prompt, Sequence[str | int], Sequence[str | int]]]) -> str:
    """Names a run's pairs by their prompts and their correct and incorrect answers, whatever they were read from."""
    return digest([[clean, corrupt, *filter(None, answers)] for clean, corrupt, *answers in pairs])


def naming_advice(unknown: Sequence[str], has_correct: bool = False) -> str:
    """Return sentences that name flags for the `unknown` columns. With `has_correct`, only `incorrect` is needed."""
    if not unknown:
        return ""
    roles = ["incorrect"] if has_correct else ["correct", "incorrect"]
    id_columns = answer_ids.sort_id_columns(unknown)
    advice = f" These columns were not read: {format_names(unknown)}."
    if id_columns:
        flags = [format_flag(f"{role}_idx", name) for role, name in zip(roles, id_columns, strict=False)]
        advice += f" If the answers are token ids, add {' '.join(flags)}."
    if len(id_columns) < len(unknown):
        flags = [format_flag(role, "NAME") for role in roles]
        advice += f" If they hold the answers as text, name them with {' '.join(flags)}."
    if "label" in map(key, unknown):
        advice += " If label is a start year, add --task greater-than."
    return advice


def wants_bos(tokenizer: Tokenizer, asked: bool | None) -> bool:
    """Whether plain prompts start with a BOS. By default, as the tokenizer has it."""
    if asked and tokenizer.bos is None:
        raise InputError("This model's tokenizer has no BOS token, so a prompt cannot start with one. Drop --bos.")
    return tokenizer.adds_bos if asked is None else asked


def tokens_of(tokenizer: Tokenizer, prompt: Prompt, bos: bool) -> list[int]:
    """With `bos`, a text gets one unless it starts with one. Token ids are never changed."""
    if not isinstance(prompt, str):
        return [int(token) for token in prompt]
    tokens = tokenizer.encode(prompt)
    return [tokenizer.bos, *tokens] if bos and tokenizer.bos is not None and tokens[:1] != [tokenizer.bos] else tokens


def load_pairs(
    path: str | Path,
    columns: Sequence[str] = (),
    answers: bool = True,
    use: str | None = None,
    limit: int | None = None,
    seed: int = 0,
    labelled: bool = False,
) -> list[OwnPair]:
    """Each of `columns` gives a role to a column, as role=name. Without `answers`, their columns are not read.

    `use` keeps the rows that have it in the column of that name. `limit` takes a seeded sample of the rows.
    `labelled` pairs have a label in place of answers.
    """
    layout = (_LABELLED if labelled else _PAIRS).naming(columns)
    counterfactual = None if labelled else mib_layouts.get_counterfactual_name(layout)
    try:
        rows = read_rows(path, layout, None if counterfactual else limit, seed)
    except MissingColumnError as error:
        if not (inferred_columns := error.row and mib_layouts.infer_prompt_columns(error.row, columns)):
            raise
        return load_pairs(path, [*columns, *inferred_columns], answers, use, limit, seed, labelled)
    if counterfactual:
        rows = sample(_drop_unpaired_rows(rows, layout, counterfactual, answers), limit, seed)
    known = {key(name) for names in layout.roles.values() for name in names}

    def pair(row: Row) -> OwnPair:
        clean, corrupt = (_prompt(row, layout, role) for role in _PAIRS.required)
        if labelled:
            label = text_of(row, row.get(*layout.columns(row, "label"))).strip()
            return OwnPair(clean, corrupt, row.source, label=label)
        if counterfactual and answers and (labels := mib_layouts.read_labels(row, layout, counterfactual)):
            return _add_labels(OwnPair(clean, corrupt, row.source), *labels)
        correct, incorrect = (_answers(row, layout, role) if answers else () for role in ("correct", "incorrect"))
        unknown = tuple(name for name in row.names if key(name) not in known and not _NO_ANSWER.fullmatch(key(name)))
        return OwnPair(clean, corrupt, row.source, correct, incorrect, unknown)

    pairs = [pair(row) for row in rows if use is None or row.get("use") == use]
    _check_answer_ids(pairs)
    return pairs


def _drop_unpaired_rows(rows: Sequence[Row], layout: Layout, counterfactual: str, answers: bool) -> list[Row]:
    """Drop MIB records whose counterfactual is null or, if `answers` are read, has the record's own label."""
    paired_rows = []
    null_count = 0
    for row in rows:
        if row.values(counterfactual) and row.get(*layout.roles["corrupt"]) is None:
            null_count += 1
            continue
        labels = mib_layouts.read_labels(row, layout, counterfactual) if answers else None
        if not labels or labels[0] != labels[1]:
            paired_rows.append(row)
    if not paired_rows:
        raise rows[0].error(
            f"in every row, {counterfactual} is null or has the same answer as the prompt. Choose another "
            "counterfactual with --column corrupt=NAME.prompt, or use --metric kl."
        )
    if skipped_count := len(rows) - len(paired_rows):
        _LOGGER.warning(
            "Skipped %d of %d rows: %s is null in %d and has the same answer as the prompt in %d.",
            skipped_count,
            len(rows),
            counterfactual,
            null_count,
            skipped_count - null_count,
        )
    return paired_rows


def _add_labels(pair: OwnPair, correct: str, incorrect: str) -> OwnPair:
    """Return `pair` with two bare labels as its answers. Any space between prompt and label goes into the answer."""
    clean, corrupt = pair.clean, pair.corrupt
    if isinstance(clean, str) and isinstance(corrupt, str) and (clean.endswith(" ") or _needs_space(clean, correct)):
        return OwnPair(
            clean.removesuffix(" "), corrupt.removesuffix(" "), pair.source, (f" {correct}",), (f" {incorrect}",)
        )
    return replace(pair, correct=(correct,), incorrect=(incorrect,))


def _check_answer_ids(pairs: Sequence[OwnPair]) -> None:
    """Check the token ids that answer text prompts. Prompts that are token ids show that the file's author has ids."""
    id_pairs = [pair for pair in pairs if isinstance(pair.clean, str) and _get_ids(pair.correct + pair.incorrect)]
    if id_pairs:
        source = id_pairs[0].source
        prompts = [str(pair.clean) for pair in id_pairs]
        answer_ids.check_not_years(source, prompts, [_get_ids(pair.correct) for pair in id_pairs])
        answer_ids.check_not_class_labels(source, [_get_ids(pair.correct + pair.incorrect) for pair in id_pairs])


def _get_ids(answers: Answers) -> list[int]:
    return [answer for answer in answers if isinstance(answer, int)]


def _prompt(row: Row, layout: Layout, role: str) -> Prompt:
    cell = row.get(*layout.roles[role])
    is_ids = isinstance(cell, list) and all(isinstance(token, int | Integer) for token in cell)
    prompt = _ids(row, cell, role) if is_ids else text_of(row, cell)
    if not prompt:
        raise row.error(f"the {role} text is empty. Fill it in or remove the row.")
    return prompt


def _answers(row: Row, layout: Layout, role: str) -> Answers:
    """Texts come before ids, which may be another tokenizer's, unless the user named the column of ids."""
    texts, ids = items(row, row.get(*layout.roles[role])), row.get(*layout.roles[f"{role}_idx"])
    if set(layout.roles[f"{role}_idx"]).isdisjoint(layout.chosen) and any(text_of(row, text) for text in texts):
        column = layout.columns(row, role)[0]
        id_flag = format_flag(f"{role}_idx", column)
        if numbers := [text for text in texts if isinstance(text, int | float | Integer)]:
            raise row.error(f"{numbers[0]} could be text or a token id. Quote it, or add {id_flag} if it is an id.")
        if answer_ids.is_id_column(column) and all(text_of(row, text).isdecimal() for text in texts):
            raise row.error(f"the column {column!r} appears to hold token ids, not text. Name it with {id_flag}.")
        return tuple(text_of(row, text) for text in texts)
    if isinstance(ids, str):
        with suppress(ValueError):
            ids = json.loads(ids)
    return _ids(row, ids, role)


def _ids(row: Row, cell: object, role: str) -> tuple[int, ...]:
    written = [text for each in items(row, cell) if (text := text_of(row, each).strip())]
    if wrong := [text for text in written if not text.isdecimal() or len(text) > _MAX_ID_DIGITS]:
        raise row.error(
            f"{truncate_text(wrong[0])!r} is not a token id. Give a whole number, or put text in the column {role}."
        )
    return tuple(map(int, written))
