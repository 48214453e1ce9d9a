"""Which records an intervention is fitted on, and which it is judged on."""

from collections.abc import Sequence

from cmc.errors import InputError
from cmc.study.intervention import Intervention, hash_key
from cmc.study.questions import Question, compute_split
from cmc.study.records import Record
from cmc.study.selection import fit_and_test
from cmc.study.settings import Settings

MIN_QUESTIONS = 5  # in either split

Fold = tuple[Sequence[Record], Sequence[Record]]  # to fit on, and to test on


def own_fold(records: Sequence[Record], settings: Settings) -> Fold:
    """The paper's protocol reports on the records that it fits on."""
    fit, test = fit_and_test(_exclude_truncated(records), settings)
    if settings.protocol == "paper":
        return fit, fit
    fit_keys = {record.asked.key for record in fit}  # a split by `legacy_key` can separate near duplicates
    return fit, [record for record in test if record.asked.key not in fit_keys]


def unseen_folds(records: Sequence[Record], intervention: Intervention, source: str) -> list[Fold]:
    """The records whose questions the intervention's fit never saw. Each split's baselines are fitted on the other."""
    seen_keys = {record.asked.key for record in records if _may_be_fitted(record.asked, intervention)}
    records = _exclude_truncated(records)
    fit, test = ([record for record in records if record.split == split] for split in ("fit", "test"))
    folds = [(one, [r for r in other if r.asked.key not in seen_keys]) for one, other in ((fit, test), (test, fit))]
    if (left := sum(len(unseen) for one, unseen in folds if one)) < MIN_QUESTIONS:
        raise InputError(
            f"{source} may have been fitted on all but {left} of this run's questions, which leaves too few test "
            "questions. Apply it to other questions, or fit it on a fit split."
        )
    return [(one, unseen) for one, unseen in folds if one and unseen]


def _exclude_truncated(records: Sequence[Record]) -> list[Record]:
    """A truncated answer has no grade to fit on or to test against, and `ask` abstains on one."""
    return [record for record in records if not record.truncated]


def _may_be_fitted(question: Question, intervention: Intervention) -> bool:
    """A stored intervention's `seen` may hold the hashes of either kind of key."""
    if intervention.seen is None:  # any question that would have been on its fit side
        return intervention.settings.protocol == "paper" or compute_split(question.legacy_key, None) == "fit"
    return hash_key(question.key) in intervention.seen or hash_key(question.legacy_key) in intervention.seen
