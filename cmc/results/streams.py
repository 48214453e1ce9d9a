"""The residual streams that recalibration's probe reads, as elicitation saw them: `streams/`.

They only save time. If a run lacks any of them, recalibration runs the prompts again.
"""

import contextlib
from collections.abc import Sequence

import numpy as np
import torch

from cmc.errors import InputError
from cmc.results.folder import STREAMS, RunFolder
from cmc.study.records import Record
from cmc.study.settings import digest


def write_streams(folder: RunFolder, first: int, records: Sequence[Record], probed: np.ndarray) -> None:
    """Those of a chunk of records, which begins at the run's record number `first`."""
    keys = torch.tensor(list(map(_key, records)))
    folder.write_tensors(f"{STREAMS}/{first}.safetensors", {"keys": keys, "streams": torch.from_numpy(probed)})


def read_streams(folder: RunFolder, records: Sequence[Record]) -> np.ndarray | None:
    """A row for each record, or None if any is missing."""
    keys, found = list(map(_key, records)), dict[int, np.ndarray]()
    wanted = set(keys)
    for name in _names(folder):
        with contextlib.suppress(InputError), folder.reading(name):  # a damaged file is as good as none
            tensors = folder.read_tensors(name)
            rows = zip(tensors["keys"].tolist(), tensors["streams"].numpy(), strict=True)
            found |= {key: row.copy() for key, row in rows if key in wanted}
    return np.stack([found[key] for key in keys]) if len(found) == len(wanted) else None


def copy_streams(source: RunFolder, folder: RunFolder) -> None:
    for name in _names(source):
        folder.write(name, (source.path / name).read_bytes())


def forget_streams(folder: RunFolder) -> None:
    for name in _names(folder):
        (folder.path / name).unlink()
    with contextlib.suppress(OSError):  # it may be missing, or hold the user's own files
        (folder.path / STREAMS).rmdir()


def _names(folder: RunFolder) -> list[str]:
    return sorted(
        f"{STREAMS}/{path.name}" for path in folder.path.glob(f"{STREAMS}/*.safetensors") if path.stem.isdigit()
    )


def _key(record: Record) -> int:
    """Of all that its confidence prompt holds."""
    texts = [record.question, record.choices, record.answer]
    if record.context:  # left out while empty, so that stored streams keep their keys
        texts.append(record.context)
    return int(digest(texts)[:15], 16)
