"""Answer a file of questions, in chunks that resume and that torchrun shares out."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path

from cmc.api import Model
from cmc.errors import InputError
from cmc.files import get_file_status, user_path, write_whole
from cmc.pipeline.journal import Journal
from cmc.results.folder import RunFolder, is_run_file
from cmc.results.serial import Json, parse
from cmc.study.abstention import Promise
from cmc.study.asking import Recalibrator, Reply
from cmc.study.elicit import Interview
from cmc.study.intervention import Intervention
from cmc.study.questions import Question
from cmc.study.steering_jobs import steerer_of
from cmc.study.truncation import check_truncated_count
from cmc.study.unanswered import REPLY_KEYS, QuestionFile, with_columns
from cmc.study.work import Work, progress

_BLOCK = 4096  # rows that are in memory together
_WRITTEN = "written.json"
_REPLY_FORMAT = 2  # a file of replies in another format is answered again
_PRIVATE_DIRECTORY_MODE = 0o700


@dataclass(frozen=True)
class Answered:
    """What a file of replies holds."""

    path: Path
    questions: int
    multiple_choice: int
    unfamiliar: int
    abstained: int
    promise: Promise | None  # that set the threshold
    truncated: int
    beats_base_rate: bool | None  # as in each `Reply`


def ask_file(
    model: Model,
    intervention: Intervention,
    file: str,
    to: str | Path,
    columns: Sequence[str],
    steer: bool,
    max_error: float | None,
) -> Answered:
    """A hidden folder beside `to` holds the unfinished chunks, and then what tells that file from the user's own."""
    to, promise = user_path(to), None if max_error is None else intervention.probability.promise(max_error)
    if to.suffix.lower() not in (".jsonl", ".ndjson"):
        raise InputError(f"The replies are written as JSON Lines, so give --to a name that ends in .jsonl, not {to}.")
    if is_run_file(to):
        raise InputError(f"{to} is reserved for a run's own files. Give --to another name, such as replies.jsonl.")
    own, rows = RunFolder(to.with_name(f".{to.name}.cmc")), QuestionFile(file, columns, intervention.settings.seed)
    _written(own, to)
    interview, inputs = (
        Interview.of(model.tokenizer, intervention.settings),
        hashlib.sha256(intervention.digest.encode()),
    )
    multiple_choice = 0
    with progress("Checking", len(rows)) as advance:
        for question, row in rows:
            interview.check(model.checkpoint.config, question)
            inputs.update(json.dumps(with_columns({"question": question.text, "": question.choices}, row)).encode())
            inputs.update(question.context.encode(errors="backslashreplace"))
            multiple_choice += bool(question.choices)
            advance(1)
    key, counts = {"inputs": inputs.hexdigest(), "steer": steer, "format": _REPLY_FORMAT}, Counter[str]()
    beats_base_rate = intervention.probability.beats_base_rate

    def lines(replies: Iterator[Reply]) -> Iterator[bytes]:
        with progress("Answering", len(rows)) as advance:
            for reply, (_, row) in zip(replies, rows, strict=True):
                fields = _serialize_reply(replace(reply.under(promise), beats_base_rate=beats_base_rate))
                counts.update(name for name in ("unfamiliar", "abstain", "truncated") if fields.get(name))
                advance(1)
                yield (
                    json.dumps(with_columns(fields, row), ensure_ascii=False).encode(errors="backslashreplace") + b"\n"
                )

    with own.locked():
        own.path.chmod(_PRIVATE_DIRECTORY_MODE)  # its chunks hold replies, whatever the mode of `to` is
        expected = key | {"threshold": promise and promise.threshold, "beats_base_rate": beats_base_rate}
        before = _written(own, to)
        if before and before["inputs"] != key["inputs"]:
            raise InputError(f"{to} holds replies to other questions, or from another run. Give --to a new name.")
        if expected.items() <= before.items():
            counts.update(before["counts"])
        else:
            with Journal(model, own, "replies", key) as journal:
                known = key.items() <= before.items()  # then only the threshold is new
                replies = _read(to) if known else _replies(journal, interview, intervention, rows, steer)
                write_whole(new := own.path / "replies", lines(replies), own.path / "unfinished", get_file_status(to))
                _written(own, to)  # it may have appeared since
                written = expected | {"sha256": _digest(new), "counts": dict(counts)}
                own.write_json(_WRITTEN, {"files": [before, written]})  # so that a kill here leaves either one known
                new.replace(to)
    written_note = f"All replies are in {to}, with these marked `truncated`. "
    check_truncated_count(counts["truncated"], len(rows), interview.max_answer_tokens, written_note)
    return Answered(
        path=to,
        questions=len(rows),
        multiple_choice=multiple_choice,
        unfamiliar=counts["unfamiliar"],
        abstained=counts["abstain"],
        promise=promise,
        truncated=counts["truncated"],
        beats_base_rate=beats_base_rate,
    )


def _serialize_reply(reply: Reply) -> Json:
    """Leave out the keys that do not apply. A key whose value is unknown is null."""
    nullable_keys = {"beats_base_rate", "chosen_text"} if reply.shown_choices else {"beats_base_rate"}
    return {name: value for name, value in asdict(reply).items() if value is not None or name in nullable_keys}


def _replies(
    work: Work, interview: Interview, intervention: Intervention, rows: QuestionFile, steer: bool
) -> Iterator[Reply]:
    def tokens(question: Question) -> int:
        return len(interview.second(question, "") if steer else interview.first(question))

    job, questions = partial(_ask, intervention=intervention, steer=steer), (question for question, _ in rows)
    while block := list(islice(questions, _BLOCK)):
        yield from chain.from_iterable(work("", job, block, tokens))


def _read(path: Path) -> Iterator[Reply]:
    with path.open("rb") as file:
        for row in map(json.loads, file):
            yield parse(Reply, {name: row.get(name) for name in REPLY_KEYS} | {"abstain": None})


def _written(own: RunFolder, to: Path) -> Json:
    """How `to` was made, or nothing if it does not exist. It is refused unless it is as `ask_file` left it."""
    if not to.exists():
        return {}
    known, now = own.read_json(_WRITTEN)["files"] if own.has(_WRITTEN) else [], to.is_file() and _digest(to)
    if not (same := [each for each in known if each.get("sha256") == now]):
        raise InputError(f"{to} exists, and is not a file of replies as CMC left it. Give --to a new name.")
    return dict(same[-1])


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _ask(model: Model, questions: Sequence[Question], intervention: Intervention, steer: bool) -> list[Reply]:
    interview = Interview.of(model.tokenizer, intervention.settings)
    return Recalibrator(steerer_of(model), interview, intervention).replies(questions, steer)
