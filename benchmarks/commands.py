"""Every command of one study, each in a fresh process, and the Python calls that need a finished study."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import cmc
from benchmarks.measure import launched, timed
from benchmarks.results import Row, speedup
from benchmarks.setup import TINY, Setup
from cmc.models.cache import Cache
from cmc.study.datasets import load_questions
from cmc.study.elicit import answer
from cmc.study.questions import Question

_QUESTION = "Who wrote Emma?"


def run(setup: Setup) -> Iterator[Row]:
    name = setup.with_files().model
    questions, pairs, swept = (304, 64, 64) if setup.on_gpu and name != TINY else (40, 4, 5)
    out, device = setup.scratch / "run", ["--device", setup.device]
    study = ["--model", setup.checkpoint(name).folder.absolute(), "--dtype", setup.dtype, *device]
    study += ["--limit", questions, "--tau", 0]
    question_path = setup.scratch / "questions.txt"
    question_path.write_text("".join(f"{question.text}\n" for question in load_questions(None, limit=questions)))
    selection = ["--max-pairs", pairs, "--lengths", "any"]  # the pair count must not depend on the answers
    commands: list[tuple[list[Any], str]] = [  # in running order, each with a note
        (["elicit", *study, "--out", out], f"{name}, {questions} questions"),
        (["attribute", *study, *selection, "--out", out], f"up to {pairs} pairs, from those records"),
        (["validate", out, *device], ""),
        (["explain", out, *device], ""),
        (["recalibrate", out, "--sweep-size", swept, *device], f"{swept} questions swept"),
        (["ask", out, _QUESTION, *device], ""),
        (["ask", out, "--file", question_path, "--to", setup.scratch / "replies.jsonl", *device], "a file"),
        (["tune", out, *device], ""),
        (["export", out, "--to", setup.scratch / "circuit.json"], "as JSON"),
        (["report", out], ""),
        (
            ["run", *study, *selection, "--sweep-size", swept, "--k", 100, "--out", f"{out}2"],
            "one circuit size",
        ),
        (["compare", out, f"{out}2"], "those two runs"),
    ]
    for arguments, note in commands:
        yield launched("cli.py", *arguments).row(arguments[0] + " --file" * ("--file" in arguments), note=note)

    begin = partial(cmc.new_study, model=setup.checkpoint(name).folder, device=str(setup.device), out=f"{out}3")
    yield timed(begin, setup.device).row("new_study, from Python")
    yield timed(lambda: cmc.open_study(out).results(), setup.device).row("open_study and results, from Python")
    loaded = timed(lambda: cmc.load_recalibrator(out, device=str(setup.device)), setup.device)
    yield loaded.row("load_recalibrator, from Python")
    asked = (f"{n}. {_QUESTION}" for n in itertools.count())  # a repeated question could be found in the cache
    yield timed(lambda: loaded.result.ask(next(asked)), setup.device).row("ask, from Python")
    many = timed(lambda: loaded.result.ask_all(list(itertools.islice(asked, questions))), setup.device)
    yield many.row("ask_all, from Python", note=f"{questions} questions")

    def fresh() -> list[Question]:
        return [Question(text, ()) for text in itertools.islice(asked, questions)]

    def answers_alone() -> object:
        return answer(Cache(loaded.result.steerer.model), loaded.result.interview, fresh())

    cheap = timed(lambda: loaded.result.ask_all(fresh(), steer=False), setup.device).row("ask_all without steering")
    yield cheap
    yield speedup("that, against generating the answers", cheap, timed(answers_alone, setup.device).row(""))
