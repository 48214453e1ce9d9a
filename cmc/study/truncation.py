"""Answers that reach `max_answer_tokens` before they end."""

from dataclasses import replace

from cmc.errors import InputError
from cmc.study.prompts import Prompts
from cmc.study.records import Record
from cmc.study.settings import Settings

# A command stops when the truncated count exceeds _TOLERATED_COUNT + _TOLERATED_FRACTION * answer_count.
_TOLERATED_COUNT = 5
_TOLERATED_FRACTION = 0.1


def check_truncated_count(truncated_count: int, answer_count: int, token_limit: int, remedy_prefix: str = "") -> None:
    """Raise an `InputError` if truncation is common. `remedy_prefix` is a sentence that precedes the remedy."""
    is_majority = answer_count > 1 and 2 * truncated_count > answer_count
    if is_majority or truncated_count > _TOLERATED_COUNT + _TOLERATED_FRACTION * answer_count:
        raise InputError(
            f"{truncated_count:,} of {answer_count:,} answers were truncated at the limit of {token_limit:,} tokens. "
            f"{remedy_prefix}Make the run with a higher limit, such as --max-answer-tokens {4 * token_limit}, or with "
            "--prompts that ask for shorter answers."
        )


def mark_legacy_truncation(record: Record, settings: Settings) -> Record:
    """Set `truncated` in a record that was stored without it, with the same consequences as in `elicit`."""
    if record.truncated is not None:
        return record
    reached_limit = not settings.has_given_answers and len(record.log_probs) >= settings.answer_token_limit
    if reached_limit and Prompts(**settings.prompts or {}).answer_end(record.generation) is None:
        return replace(record, truncated=True, correct=False, injected=None, dtsld=None, corrupt_confidence=None)
    return replace(record, truncated=False)


def describe_truncation(truncated_count: int, settings: Settings) -> str:
    """The sentence that the summary and the report show."""
    return (
        f"{truncated_count:,} answer(s) were truncated at --max-answer-tokens {settings.answer_token_limit}. They "
        "count as wrong in the accuracy, and are left out of the pairs and of recalibration."
    )
