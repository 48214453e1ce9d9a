"""Which option a multiple-choice file's key means: "2" may be a label, a text, or an index from 0 or from 1."""

from collections.abc import Sequence
from dataclasses import dataclass

from cmc.study.questions import LETTERS
from cmc.study.rows import Row, truncate_text

# The notations that --column can name, each with its role.
ROLES = {"from 0": "answer_from_0", "from 1": "answer_from_1", "text": "answer_text"}
_INDICES = {"from 0", "from 1"}
_OTHERS = {"letter", "label", "text"}


@dataclass(frozen=True)
class Key:
    row: Row
    column: str
    written: str
    readings: dict[str, list[str]]  # the letters that it could mean, by notation

    @staticmethod
    def read(row: Row, column: str, written: str, choices: Sequence[str], labels: Sequence[str]) -> "Key":
        """`labels` are the file's own names for the options, if it has any."""

        def among(names: Sequence[str], wanted: str) -> list[str]:
            return [letter for letter, name in zip(LETTERS, names, strict=False) if name == wanted]

        bare, count = written.upper().strip("().").removesuffix(".0"), len(choices)
        numbers = [str(number) for number in range(count + 1)]
        labelled = among([label.upper() for label in labels], bare)
        readings = {
            "letter": among(LETTERS[:count], bare) and (labelled or [bare]),  # labels may be out of order
            "label": labelled,
            "from 0": among(numbers[:-1], written.removesuffix(".0")),
            "from 1": among(numbers[1:], written.removesuffix(".0")),
            "text": among(choices, written) or among([text.casefold() for text in choices], written.casefold()),
        }
        if not any(readings.values()):
            raise row.error(
                f"the answer {truncate_text(written)!r} is not one of the {count} options. "
                "Give its letter, its number or its text."
            )
        return Key(row, column, written, {notation: letters for notation, letters in readings.items() if letters})

    def letter(self, notations: set[str], named: bool) -> str:
        """Under the file's notations. Unless the user named one, a row may also give a letter or a text."""
        fitting = notations & self.readings.keys() or ({"letter"} if named else _OTHERS) & self.readings.keys()
        letters = sorted({letter for notation in fitting for letter in self.readings[notation]})
        if len(letters) == 1:
            return letters[0]
        if not letters:
            raise self.row.error(
                f"the answer {self.written!r} is not written like the file's others, or as --column says. "
                "Count every row from 0 or every row from 1, or give letters."
            )
        flags = [f"--column {role}={self.column}" for notation, role in ROLES.items() if notation in self.readings]
        settle = f"Say how the file gives answers, with {' or '.join(flags)}, or give" if len(fitting) > 1 else "Give"
        raise self.row.error(
            f"the answer {self.written!r} could mean option {' or '.join(letters)}. "
            f"{settle} the right letter in brackets, as in ({letters[0]})."
        )


def file_notations(keys: Sequence[Key]) -> set[str]:
    """The notations that fit every key. If none does, the file mixes them, and its indices must still agree."""
    fitting = (_INDICES | _OTHERS).intersection(*(key.readings for key in keys))
    if "label" in fitting:  # with columns option1 to option4, "1" is the first
        return fitting - _INDICES
    indices = [key.readings for key in keys if key.readings.keys() <= _INDICES]
    return fitting or _OTHERS | _INDICES.intersection(*indices)
