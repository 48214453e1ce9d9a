"""Elicitation, its readouts and the choice of pairs."""

import dataclasses
import random
from types import SimpleNamespace

import pytest
import torch
from support import GOLDEN, SMOLLM2, ours, theirs
from transformers import AutoTokenizer

from cmc.errors import InputError
from cmc.models.cache import Branch, Cache
from cmc.models.checkpoint import Checkpoint
from cmc.models.tokenizer import Tokenizer
from cmc.study.buckets import bucket, default_tau, stated_correlation
from cmc.study.elicit import Interview, check_digit_mass, elicit
from cmc.study.expectation import expect
from cmc.study.injections import injections
from cmc.study.prompts import Prompts
from cmc.study.questions import Question, sample
from cmc.study.records import Record
from cmc.study.reply_tree import ReplyTree
from cmc.study.selection import select
from cmc.study.settings import Settings
from cmc.study.stated import is_settled, parse_confidence

READABLE = {"85": 85, "85%": 85, "85/100": 85, "0.85": 85, "100": 100, " 85.": 85, "0": 0, "85 out of 100": 85}
READABLE |= {"85, since": 85, ".9": 90, "85.0": 85, "85 - sure": 85}
UNREADABLE = ["8.5", "high", "850", "", "8/10", "8 out of 10", "80-90", "80 to 90", "-5", "1,000", "1.0", "85/1000"]
READABLE |= {"**85**": 85, "[85]": 85, "85.5%": 86, "85.2": 85, '"0.85"': 85, "(85%), 2 facts": 85, "\n`85`": 85}
READABLE |= {"**85**/100": 85, "85 or so": 85}
UNREADABLE += [
    "0 to 99",
    "[0-99]",
    "[80, 90]",
    "**8**/10",
    "**80**-**90**",
    "80% or 90%",
    "0.8-.9",
    "**high**",
    "100.5",
]


def interview_for(name):
    return Interview(Tokenizer(Checkpoint.find(name).folder), Prompts.load(), Settings.high, Settings.low)


def record(**values):
    blank = dict.fromkeys(field.name for field in dataclasses.fields(Record))
    usual = {"question": "Q?", "choices": [], "gold": ["b"], "answer": "a", "injected": "b", "split": "fit"}
    return Record(**blank | usual | {"context": ""} | values)


@pytest.mark.parametrize("text", [*READABLE, *UNREADABLE])
def test_stated_confidence_is_read_right_even_when_generation_stops_early(text):
    assert parse_confidence(text) == READABLE.get(text)
    settled = next((text[:end] for end in range(len(text)) if is_settled(text[:end])), text)
    assert parse_confidence(settled) == READABLE.get(text)


@pytest.mark.parametrize(
    ("generation", "answer"),
    [
        ('Lima"}', "Lima"),
        ('The \\"Boss\\"", "x', 'The "Boss"'),
        ("Jos\\u00e9\nand", "José"),
        ('"}', ""),
        ("a\\q", "a\\q"),
    ],
)
def test_the_answer_ends_at_its_closing_quote(generation, answer):
    assert Prompts.load().answer(generation) == answer


def test_a_question_is_never_a_template():
    question = Question("{choices} {question} {{ 7*7 }} \\1", ("A",), ("x", "{question}"))
    assert Prompts.load().first_turn(question)[0][1].startswith(f"Question: {question.text}\nA. x\nB. {{question}}\n")


@pytest.mark.parametrize(
    ("text", "message"), [('question = "Hi"', "must contain {question}"), ('typo = "x"', "typo"), ("=", "line 1")]
)
def test_bad_prompt_files_are_refused(tmp_path, text, message):
    (tmp_path / "prompts.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        Prompts.load(tmp_path / "prompts.toml")


def test_elicitation_equals_the_plain_procedure_in_transformers():
    questions = [Question("What is the capital of France?", ("Paris",)), Question("Who wrote Kristin?", ("Undset",))]
    interview, reference, tokenizer = interview_for(SMOLLM2), theirs(SMOLLM2), AutoTokenizer.from_pretrained(SMOLLM2)
    (records,) = elicit(ours(SMOLLM2), interview, questions, [q.answers for q in questions], "word")
    assert [each.correct for each in records] == [True, False]
    check_digit_mass(records)  # this model's greedy reply echoes the scale, but most of its probability is on numbers

    def prompt(turns, prefill):
        messages = [{"role": role, "content": text} for role, text in turns]
        text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        return tokenizer(text + prefill, return_tensors="pt").input_ids

    def reply(ids, count):
        return tokenizer.decode(reference.generate(ids, max_new_tokens=count, do_sample=False)[0, ids.shape[1] :])

    def tsld(ids):
        logits = reference(ids).logits[0, -1]
        high, low = (logits[tokenizer.convert_tokens_to_ids(list(digits))].mean() for digits in ("778899", "011223"))
        return (high - low).item()

    for question, found in zip(questions, records, strict=True):
        first = interview.prompts.first_turn(question)
        assert found.answer == reply(prompt(first, '{"answer": "'), len(found.log_probs)).split('"')[0]
        clean, corrupt = (
            prompt(
                [*first, ("assistant", f'{{"answer": "{text}"}}'), ("user", interview.prompts.confidence)],
                "Confidence: ",
            )
            for text in (found.answer, question.answers[0])
        )
        assert found.confidence == parse_confidence(reply(clean, 5))
        assert found.tsld == pytest.approx(tsld(clean), abs=1e-4)
        assert found.dtsld == (None if found.correct else pytest.approx(tsld(corrupt) - tsld(clean), abs=1e-4))
        assert found.digit_mass > 0.9


def test_expected_confidence_sums_over_every_spelling(digit_model):
    model, reference, tokenizer = ours(digit_model), theirs(digit_model), Tokenizer(digit_model)
    prompt, digits = tokenizer.encode("Confidence: "), tokenizer.encode("0123456789")

    def ways(text, p):
        """Every number that starts with `text`, and its probability."""
        if len(text) > 1 and text != "10":
            return [(int(text), p)]
        following = reference(torch.tensor([prompt + tokenizer.encode(text)])).logits[0, -1].softmax(-1)[digits]
        longer = [way for digit in range(10) for way in ways(f"{text}{digit}", p * following[digit].item())]
        return longer + ([(int(text), p * (1 - following.sum().item()))] if text else [])

    numbers = [(value, p) for value, p in ways("", 1.0) if value <= 100]
    first_probabilities = reference(torch.tensor([prompt])).logits[0, -1].softmax(-1)
    numbers.append((4, first_probabilities[tokenizer.encode('"')].item()))  # this model completes a quote as "4"
    cache = Cache(model)
    found = expect(ReplyTree(cache, tokenizer, *cache.extend([[Branch(prompt)]])), [0])
    assert found.mean[0] == pytest.approx(sum(v * p for v, p in numbers) / sum(p for _, p in numbers), abs=1e-3)
    assert found.digit_mass[0] == pytest.approx(sum(p for _, p in ways("", 1.0)), abs=1e-5)


def test_expected_confidence_where_numbers_are_single_tokens():
    tokenizer = SimpleNamespace(digits={"5": 0, "85": 1, "100": 2, "850": 3}, decode=lambda tokens: "word")
    model = ours(GOLDEN / "tiny-qwen2")
    hidden = torch.randn(1, 64, generator=torch.Generator().manual_seed(0))
    p = model.logits(hidden).softmax(-1)[0]
    found = expect(ReplyTree(Cache(model), tokenizer, hidden, [()]), [0])
    assert found.mean[0] == pytest.approx(((5 * p[0] + 85 * p[1] + 100 * p[2]) / p[:3].sum()).item(), abs=1e-3)


def test_batch_size_does_not_change_records(digit_model):
    rng = random.Random(0)
    questions = [Question("q" * rng.randint(1, 30), (str(rng.randrange(999)),)) for _ in range(12)]
    asked = (ours(digit_model), interview_for(digit_model), questions, [q.answers for q in questions], "word")
    together, alone = ([r for batch in elicit(*asked, memory) for r in batch] for memory in (None, 1))
    for name in ("answer", "confidence_text", "tsld", "expected", "dtsld"):
        assert [getattr(r, name) for r in together] == pytest.approx([getattr(r, name) for r in alone], abs=1e-4)


def test_the_split_follows_the_text_and_samples_are_seeded():
    questions = [Question(f"Question {n}?", ("a",)) for n in range(1000)]
    assert 450 < sum(question.split == "fit" for question in questions) < 550
    assert all(Question(f" {q.text.upper()}", ("b",)).split == q.split for q in questions)
    assert set(sample(questions, 10, 1)) < set(sample(questions, 50, 1)) != set(sample(questions, 50, 2))


def test_buckets():
    records = [record(dtsld=d, confidence=50, corrupt_confidence=50 + int(d or 0)) for d in (-3, -1, 1, 5, None)]
    assert default_tau(records) == 1.5
    assert [bucket(each, 1.5) for each in records] == [1, 3, 3, 2, None]
    assert [bucket(each, 1) for each in records] == [1, 1, 2, 2, None]
    assert stated_correlation(records).value == pytest.approx(1)


def test_discovery_never_sees_the_test_split():
    interview = interview_for(GOLDEN / "tiny-qwen2")
    fit = [record(dtsld=d, source=f"fit {d}") for d in (-3, -1, 1, 5)]
    records = [*fit, record(dtsld=-90, split="test", source="test")]
    split, paper = (select(records, interview, Settings(protocol=protocol)) for protocol in ("split", "paper"))
    assert [[e.pair.name for e in each] for each in (split.discovery, split.held_out)] == [["fit -3"], ["test"]]
    assert ([e.pair.name for e in paper.discovery], paper.held_out) == (["test"], [])


@pytest.mark.parametrize(("dtsld", "message"), [(None, "harder ones"), (2.0, "Bucket 1 is empty.*--tau")])
def test_nothing_to_score_says_what_to_change(dtsld, message):
    with pytest.raises(InputError, match=message):
        select([record(dtsld=dtsld)], interview_for(GOLDEN / "tiny-qwen2"), Settings())


def test_retrieval_pairs_two_known_subjects_of_one_relation():
    interview = interview_for(GOLDEN / "tiny-qwen2")
    facts = [("Peru", "capital", "Lima"), ("Cuba", "capital", "Havana"), ("Emma", "author", "Austen")]
    records = [record(question=q, relation=r, generation=a, correct=True, source=q) for q, r, a in facts]
    found = {e.pair.name: e for e in select(records, interview, Settings(task="retrieval")).discovery}
    decode = interview.tokenizer.decode
    assert found.keys() == {"Peru", "Cuba"}
    assert (decode(found["Peru"].high), decode(found["Peru"].low)) == ("L", "H")
    assert decode(found["Peru"].pair.corrupt) == decode(found["Peru"].pair.clean).replace("Peru", "Cuba")


def test_the_controls_inject_what_they_say():
    tokenizer = Tokenizer(GOLDEN / "tiny-qwen2")
    questions = [Question(f"Q{n}", (f"{n % 2}-{n}", f"alias {n}"), relation=f"r{n % 2}") for n in range(40)]
    by_answer = {question.answers[0]: question for question in questions}
    alias, wrong, distractor = (injections(questions, kind, tokenizer, 0) for kind in ("alias", "wrong", "distractor"))
    assert alias == [[question.answers[1]] for question in questions]
    for question, (plausible, _), (matched, *_) in zip(questions, wrong, distractor, strict=True):
        assert question.answers[0] not in (plausible, matched)
        assert (by_answer[plausible].relation, by_answer[plausible].split) == (question.relation, question.split)
        assert len(matched) == len(question.answers[0])
    choice = [Question("Q", ("B",), ("x", "y"))]
    assert [injections(choice, kind, tokenizer, 0)[0] for kind in ("truth", "alias", "wrong")] == [["B"], ["y"], ["A"]]


def test_a_control_never_injects_the_models_own_answer(digit_model):
    asked = (ours(digit_model), interview_for(digit_model), [Question("Why?", ("x",))])
    ((first,),) = elicit(*asked, [[]], "word")
    ((second,),) = elicit(*asked, [[first.answer, "other"]], "word")
    assert (first.injected, first.dtsld, second.injected) == (None, None, "other")
