"""The pairs that a run was scored on, and those that it holds out: `pairs.jsonl`."""

from dataclasses import dataclass

from cmc.engine.pairs import Pair
from cmc.engine.task import Example
from cmc.results.folder import PAIRS, RunFolder


@dataclass(frozen=True)
class Selection:
    discovery: list[Example]
    held_out: list[Example]

    @staticmethod
    def load(folder: RunFolder) -> "Selection":
        found: dict[str, list[Example]] = {"discovery": [], "held_out": []}
        with folder.reading(PAIRS):
            for row in folder.read_lines(PAIRS):
                pair = Pair(row["clean"], row["corrupt"], row["name"])
                found[row["use"]].append(Example(pair, row["high"], row["low"]))
        return Selection(**found)

    def write(self, folder: RunFolder) -> None:
        rows = (
            {
                "use": use,
                "clean": e.pair.clean,
                "corrupt": e.pair.corrupt,
                "name": e.pair.name,
                "high": e.high,
                "low": e.low,
            }
            for use, examples in vars(self).items()
            for e in examples
        )
        folder.write_lines(PAIRS, rows)
