"""The whole study on 300 and on 3,000 questions. On the tiny model, whatever grows with the questions stands out."""

import json
from collections.abc import Iterator

from benchmarks.measure import launched
from benchmarks.results import Row
from benchmarks.setup import TINY, Setup

_COUNTS = 300, 3000


def run(setup: Setup) -> Iterator[Row]:
    path, timings = setup.scratch / "questions.jsonl", []
    rows = (  # any digit is right for one question in three
        {"question": f"What is item {n * 7919}?", "answer": [f"x{n}", *("0123456789" if n % 3 == 0 else "")]}
        for n in range(max(_COUNTS))
    )
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    flags = ["--model", setup.checkpoint(TINY).folder, "--device", setup.device, "--dataset", path, "--tau", 0]
    flags += ["--grader", "substring", "--max-pairs", 16, "--lengths", "any", "--k", 100]
    for count in _COUNTS:
        timings.append(launched("cli.py", "run", *flags, "--limit", count, "--out", setup.scratch / f"scaling-{count}"))
        yield timings[-1].row(f"run, {count:,} questions", note=TINY)
    few, many = timings
    yield Row("time, for 10 times the questions", many.seconds / few.seconds, "x")
    if few.peak_bytes and many.peak_bytes:
        yield Row("peak memory, for 10 times the questions", many.peak_bytes / few.peak_bytes, "x")
