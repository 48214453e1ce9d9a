"""Two-step elicitation with truth injection.

1. The model answers the question.
2. It is asked for its confidence. That *clean* prompt continues step 1's cache.
3. If the answer was wrong, the same prompt runs again with the truth in its place: the *corrupt* prompt.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from cmc.engine.metric import LogitDifference
from cmc.engine.pairs import check_prompt
from cmc.errors import InputError
from cmc.models.cache import Branch, Cache, common_prefix
from cmc.models.config import Config
from cmc.models.decoder import Decoder
from cmc.models.generate import generate, token_log_probs
from cmc.models.tokenizer import Tokenizer
from cmc.study.confidence import STATED_TOKENS, target_tokens
from cmc.study.expectation import expect
from cmc.study.grading import chosen_option, grade
from cmc.study.prompts import Prompts
from cmc.study.questions import Question
from cmc.study.records import Record
from cmc.study.reply_tree import ReplyTree
from cmc.study.settings import ANSWER_TOKENS, ElicitSettings
from cmc.study.stated import in_another_form, opening, parse_confidence

MIN_DIGIT_MASS = 0.5
_FEW_STRAYS, _STRAY_SHARE = 5, 0.1  # a run stops at more stray replies than this many and this share together


@dataclass(frozen=True)
class Interview:
    """How a model is questioned, in tokens."""

    tokenizer: Tokenizer
    prompts: Prompts
    high: Sequence[int]
    low: Sequence[int]
    max_answer_tokens: int = ANSWER_TOKENS

    @staticmethod
    def of(tokenizer: Tokenizer, settings: ElicitSettings) -> "Interview":
        prompts = Prompts(**settings.prompts or {})
        return Interview(tokenizer, prompts, settings.high, settings.low, settings.answer_token_limit)

    def first(self, question: Question) -> list[int]:
        return self.tokenizer.chat(self.prompts.first_turn(question), self.prompts.answer_prefill)

    def second(self, question: Question, answer: str) -> list[int]:
        prefill = self.prompts.confidence_prefill or self.tokenizer.reply_space  # a number's space is a token apart
        return self.tokenizer.chat(self.prompts.second_turn(question, answer), prefill)

    @cached_property
    def targets(self) -> tuple[list[int], list[int]]:
        """TSLD's high and low tokens."""
        prompt = self.tokenizer.decode(self.second(Question("?", ()), "?")[-8:])
        return target_tokens(self.tokenizer, prompt, self.high, self.low)

    def check_text_lengths(self, question: Question) -> None:
        """Refuse a text field by its character count, before it is tokenized, normalised or graded."""
        for text in (question.text, question.context, question.given or "", *question.choices, *question.answers):
            self.tokenizer.check_length(text, question.source or "The question")

    def check(self, config: Config, question: Question, injections: Sequence[str] = ()) -> int:
        """Refuse a question that is too long. Returns about the most tokens that it can need in the cache."""
        self.check_text_lengths(question)
        name = question.source or "The question"
        second = self.second(question, max([question.given or "", *injections], key=len))
        check_prompt(config, second, name, min(self.max_answer_tokens, ANSWER_TOKENS) + STATED_TOKENS)
        if self.max_answer_tokens > (available := config.context - len(second) - STATED_TOKENS):
            raise InputError(
                f"{name}: the prompt leaves {available:,} tokens for the answer, and --max-answer-tokens is "
                f"{self.max_answer_tokens:,}. Lower it, or shorten the prompt."
            )
        return 2 * len(second) - len(self.first(question)) + self.max_answer_tokens + 2 * STATED_TOKENS


@dataclass(frozen=True)
class Answer:
    generation: str
    text: str
    log_probs: list[float]
    truncated: bool = False  # it reached `max_answer_tokens` before its end


def answer(cache: Cache, interview: Interview, questions: Sequence[Question]) -> list[Answer]:
    """Step 1."""
    tokenizer, prompts = interview.tokenizer, interview.prompts
    hidden, paths = cache.extend([[Branch(interview.first(question))] for question in questions])

    def finished(tokens: list[int]) -> bool:
        return prompts.answer_end(tokenizer.decode(tokens)) is not None

    answers = []
    for generation in generate(cache, hidden, paths, interview.max_answer_tokens, tokenizer.stop_tokens, finished):
        text = tokenizer.decode([token for token in generation.tokens if token not in tokenizer.stop_tokens])
        has_ended = generation.tokens[-1] in tokenizer.stop_tokens or finished(generation.tokens)
        answers.append(Answer(text, prompts.answer(text), generation.log_probs, truncated=not has_ended))
    return answers


def replay(cache: Cache, interview: Interview, questions: Sequence[Question]) -> list[Answer]:
    """Step 1 for answers that are given: how likely the model was to write each."""
    prompts, families, written = interview.prompts, [], []
    replies = [prompts.reply(question.given or "") for question in questions]
    for question, reply in zip(questions, replies, strict=True):
        tokens = interview.tokenizer.chat(prompts.first_turn(question), reply)
        start = len(common_prefix([interview.first(question), tokens[:-1]]))
        families.append([Branch(tokens[:end]) for end in range(start, len(tokens))])
        written += tokens[start:]
    log_probs = token_log_probs(cache.model, cache.extend(families)[0], written).split(list(map(len, families)))
    return [
        Answer(reply.removeprefix(prompts.answer_prefill), question.given or "", own.tolist())
        for question, reply, own in zip(questions, replies, log_probs, strict=True)
    ]


def elicit(
    model: Decoder,
    interview: Interview,
    questions: Sequence[Question],
    injections: Sequence[Sequence[str]],
    grader: str,
    memory: int | None = None,
    split_seed: int | None = None,
    cache: Cache | None = None,
) -> Iterator[list[Record]]:
    """The records, a batch at a time. Either all questions bring an answer, or none does.

    A wrong answer is replaced by the first of its question's `injections` that differs from it, if any does.
    A truncated answer is not graded: it counts as wrong, and is not replaced.
    A pair with a stray reply on either side gets no dTSLD, and a stray reply's digit mass counts only plain numbers.
    A caller that gives its own `cache` finds each batch's prompts in it, until it takes the next batch.
    """
    cache, tsld = cache or Cache(model, memory), LogitDifference(model, [interview.targets])
    sizes = [interview.check(model.config, *each) for each in zip(questions, injections, strict=True)]
    for batch in cache.batches([interview.first(question) for question in questions], sizes):
        asked = [questions[i] for i in batch]
        generated = asked[0].given is None
        answers = answer(cache, interview, asked) if generated else replay(cache, interview, asked)
        correct = [_grade_answer(question, said, grader) for question, said in zip(asked, answers, strict=True)]
        injected = [
            None if right or said.truncated else another(questions[i], said.text, injections[i])
            for i, said, right in zip(batch, answers, correct, strict=True)
        ]

        # clean[n] is the row of question n's clean prompt. Its corrupt prompt, if it has one, is the next row.
        families, clean = [], [0]
        for question, said, other in zip(asked, answers, injected, strict=True):
            texts = [said.text] if other is None else [said.text, other]
            families.append([Branch(interview.second(question, text)) for text in texts])
            clean.append(clean[-1] + len(texts))
        clean.pop()
        hidden, paths = cache.extend(families)
        values, tree = tsld(hidden).tolist(), ReplyTree(cache, interview.tokenizer, hidden, paths)
        expected, digit_mass, _ = (each.tolist() for each in expect(tree, clean))
        stated = tree.stated(range(len(paths)))
        odd = [row for row, text in enumerate(stated) if in_another_form(text)]
        plain_mass = zip(odd, expect(tree, odd).plain_mass.tolist(), strict=True)
        strays = {row: p for row, p in plain_mass if _is_stray(stated[row], p)}
        injected = [
            None if {row, row + 1} & strays.keys() else other for row, other in zip(clean, injected, strict=True)
        ]

        yield [
            Record(
                question=question.text,
                choices=list(question.choices),
                gold=list(question.answers),
                relation=question.relation,
                source=question.source,
                split=question.split_by(split_seed),
                generation=answers[n].generation,
                answer=answers[n].text,
                log_probs=answers[n].log_probs,
                correct=correct[n],
                confidence_text=stated[row],
                confidence=parse_confidence(stated[row]),
                expected=expected[n],
                digit_mass=strays.get(row, digit_mass[n]),
                tsld=values[row],
                injected=injected[n],
                dtsld=None if injected[n] is None else values[row + 1] - values[row],
                corrupt_confidence=None if injected[n] is None else parse_confidence(stated[row + 1]),
                context=question.context,
                truncated=answers[n].truncated,
            )
            for n, (question, row) in enumerate(zip(asked, clean, strict=True))
        ]


def _grade_answer(question: Question, model_answer: Answer, grader: str) -> bool:
    if question.correct is not None:
        return question.correct
    return not model_answer.truncated and grade(question, model_answer.text, grader)


def another(question: Question, given: str, candidates: Sequence[str]) -> str | None:
    def meaning(text: str) -> object:
        return chosen_option(text, question.choices) if question.choices else text

    return next((text for text in candidates if meaning(text) != meaning(given)), None)


def _is_stray(text: str, plain_mass: float) -> bool:
    """Whether the model mostly writes this confidence in another form, so that its first token says nothing of it."""
    return plain_mass < MIN_DIGIT_MASS and in_another_form(text)


def check_digit_mass(records: Sequence[Record]) -> None:
    """TSLD means nothing unless the model is about to write a plain number. A few stray replies pass."""
    mass = math.fsum(record.digit_mass for record in records) / len(records)
    strays = [record.confidence_text for record in records if _is_stray(record.confidence_text, record.digit_mass)]
    if len(strays) > _FEW_STRAYS + _STRAY_SHARE * len(records) or (
        mass < MIN_DIGIT_MASS and 2 * len(strays) >= len(records)
    ):
        remedy = (
            f"a confidence_prefill that also ends in {opening(strays[0])!r}"
            if opening(strays[0])
            else 'a confidence such as "How confident are you? Reply with one whole number of percent."'
        )
        raise InputError(
            f"{len(strays)} of the first {len(records)} confidences are not plain numbers from 0 to 100: the model "
            f"wrote {strays[0]!r}. TSLD reads the first token, so it would mean nothing. Use --prompts with {remedy}, "
            "or another model."
        )
    if mass < MIN_DIGIT_MASS:
        raise InputError(
            f"Only {mass:.0%} of the next-token probability after the confidence prompt is on digits (the model "
            f"wrote {records[0].confidence_text!r}), so TSLD would mean nothing. Use an instruction-tuned model, "
            'or --prompts with a confidence_prefill such as "Confidence: ", ending in a space.'
        )
