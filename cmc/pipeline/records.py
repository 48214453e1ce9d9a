"""The elicitation stage: a run's records are stored, taken over from an earlier run, or elicited now."""

from collections.abc import Sequence
from dataclasses import replace

from cmc.api import Model
from cmc.errors import InputError
from cmc.pipeline.journal import Journal
from cmc.results.folder import PARTIAL_RECORDS, RECORDS, RunFolder
from cmc.results.records import Records
from cmc.results.streams import copy_streams, forget_streams, write_streams
from cmc.study.elicit import check_digit_mass
from cmc.study.elicit_jobs import check_grades, count_outdated_grades, elicit_chunks
from cmc.study.questions import Question, compute_split
from cmc.study.settings import ElicitSettings, Settings
from cmc.study.truncation import check_truncated_count, mark_legacy_truncation


def reusable(earlier: RunFolder | None, settings: Settings) -> Records:
    """The earlier run's records on this run's split, if eliciting would give them again. Otherwise none."""
    free = {"split_seed"} if settings.inject in ("truth", "alias") else set()  # the others borrow within a split
    if not earlier or not earlier.has(RECORDS) or earlier.has_early_records:
        return Records()
    if set(earlier.settings().differences(settings, ElicitSettings)) - free:
        return Records()
    stored_records = Records.load(earlier)
    if count_outdated_grades(stored_records, settings.grader):
        return Records()
    records = Records(mark_legacy_truncation(record, settings) for record in stored_records)
    if earlier.settings().split_seed == settings.split_seed:
        return records
    return Records(replace(record, split=compute_split(record.asked.key, settings.split_seed)) for record in records)


def load_checked_records(run_directory: RunFolder) -> Records:
    """Load the records for a new computation, and refuse stored ones that `elicit` would not give today."""
    settings = run_directory.settings()
    stored_records = Records.load(run_directory)
    check_grades(stored_records, settings.grader, str(run_directory.path))
    records = Records(mark_legacy_truncation(record, settings) for record in stored_records)
    try:
        _check_truncation(records, settings)
    except InputError as error:
        raise InputError(f"{error} To start from this run: --from {run_directory.path} --out NEW.") from None
    return records


def make_records(
    model: Model, folder: RunFolder, settings: Settings, questions: Sequence[Question], earlier: RunFolder | None
) -> None:
    with Journal(model, folder, "records", None) as journal:  # it needs no key: the folder refuses other settings
        forget_streams(folder)
        if earlier and (records := reusable(earlier, settings)):
            _check_truncation(records, settings)
            copy_streams(earlier, folder)
        else:
            records = _elicit(model, journal, folder, settings, questions)
        records.write(folder)
        (folder.path / PARTIAL_RECORDS).unlink(missing_ok=True)


def _elicit(
    model: Model, journal: Journal, folder: RunFolder, settings: Settings, questions: Sequence[Question]
) -> Records:
    if not questions:
        raise InputError(f"{folder.path} has no records. Repeat the command or `cmc.new_study` that began it.")
    records = Records.load(folder, PARTIAL_RECORDS) if folder.has(PARTIAL_RECORDS) else Records()
    for chunk, probed in elicit_chunks(model, journal, settings, questions, len(records)):
        write_streams(folder, len(records), chunk, probed)
        records += [mark_legacy_truncation(record, settings) for record in chunk]
        try:
            check_digit_mass(records)
            _check_truncation(records, settings)
        except InputError:
            journal.discard()  # which frees the folder for other prompts
            forget_streams(folder)
            raise
    return records


def _check_truncation(records: Records, settings: Settings) -> None:
    check_truncated_count(records.truncated_count, len(records), settings.answer_token_limit)
