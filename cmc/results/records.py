"""What elicitation found: `records.jsonl`."""

from dataclasses import replace

from cmc.results.folder import RECORDS, RunFolder
from cmc.results.frames import TabularList
from cmc.study.records import Record, questions_digest
from cmc.study.settings import Settings


class Records(TabularList[Record]):
    """A list with a `Record` for each question."""

    @staticmethod
    def load(folder: RunFolder, name: str = RECORDS) -> "Records":
        with folder.reading(name):
            records = Records(Record(**row) for row in folder.read_lines(name))
            if name == RECORDS and folder.has_early_records and not records._are_all(folder.settings()):
                raise ValueError("it does not hold all the run's questions")
            return records

    @property
    def truncated_count(self) -> int:
        return sum(bool(record.truncated) for record in self)

    def write(self, folder: RunFolder) -> None:
        folder.forget(RECORDS)
        folder.write_lines(RECORDS, map(vars, self))

    def _are_all(self, settings: Settings) -> bool:
        """For a run of release 0.2 or earlier, which has the digest of its questions but not their number."""
        graded = settings.grader == "file"
        own = [replace(each.asked, given=each.answer, correct=each.correct if graded else None) for each in self]
        return settings.data_digest in (questions_digest([each.asked for each in self]), questions_digest(own))

    def __repr__(self) -> str:
        return f"<Records of {len(self):,} questions, {sum(record.correct for record in self):,} answered rightly>"
