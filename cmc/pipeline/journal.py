"""Long jobs run in chunks. A finished chunk is kept on disk, and under torchrun each process takes one.

Chunks are cut by an estimate of their cost, and not by the clock or by the number of processes. So a resumed
run and a shared one make the same batches as a plain one, and round in the same way.
"""

import contextlib
import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Self, TypeVar, get_type_hints

import cmc
from cmc.api import Model
from cmc.kernels.matmul import is_native
from cmc.models.memory import batches
from cmc.models.weights import DTYPES, pick_device
from cmc.pipeline import ranks
from cmc.results.folder import PARTIAL, RunFolder
from cmc.results.serial import pack, unpack
from cmc.study.settings import digest
from cmc.study.work import Job, progress

T = TypeVar("T")
R = TypeVar("R")

# The operations in a chunk: about half a minute of one CPU core, or of an old GPU. Half precision gets thrice as many.
CHUNK_FLOPS = {"cpu": 2e12, "cuda": 1e14}
_LEAST_FLOPS = 3e7  # for a token: a tiny model's time goes to Python


class Journal:
    """The `Work` of one stage. `key` is everything that decides its results.

    As a context manager, it discards its chunks when the block ends without an error, so write the results inside it.
    """

    def __init__(self, model: Model, folder: RunFolder, stage: str, key: object, mapped: bool = False) -> None:
        self._model, self._calls, self._mapped = model, Counter[str](), mapped
        self._kept = RunFolder(folder.path / PARTIAL / f"{stage}-{digest([key, cmc.__version__])[:8]}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *details: object) -> None:
        if error is None:
            self.discard()

    def __call__(
        self, label: str, job: Job[T, R], items: Sequence[T], tokens: Callable[[T], float], first: int | None = None
    ) -> Iterator[R]:
        self._calls[label] += 1
        kind: type[R] = get_type_hints(getattr(job, "func", job))["return"]
        call = f"{digest(label)[:8]}-{self._calls[label]}"  # so that one job never reads another's chunks
        chunks = {f"{call}-{c[0]}-{c[-1]}.safetensors": [items[i] for i in c] for c in self._cut(items, tokens, first)}
        done = sum(len(chunk) for name, chunk in chunks.items() if self._kept.has(name))
        with progress(label, len(items), done) as advance:
            for finished, group in groupby(list(chunks), self._kept.has):
                names = list(group)
                for start in range(0, len(names), ranks.count()):
                    together = names[start : start + ranks.count()]
                    if not finished:
                        parts = ranks.share(self._model, job, [chunks[name] for name in together])
                        for name, part in zip(together, parts, strict=True):
                            self._kept.write(name, pack(part))
                            advance(len(chunks[name]))
                    yield from (self._load(name, kind) for name in together)

    def step(self, name: str, kind: type[R], make: Callable[[], R]) -> R:
        """A result that this process makes alone, once."""
        if not self._kept.has(file := f"{name}.safetensors"):
            self._kept.write(file, pack(make()))
        return self._load(file, kind)

    def discard(self) -> None:
        shutil.rmtree(self._kept.path, ignore_errors=True)
        with contextlib.suppress(OSError):  # it may hold another command's unfinished work
            self._kept.path.parent.rmdir()

    def _cut(self, items: Sequence[T], tokens: Callable[[T], float], first: int | None) -> Iterator[Sequence[int]]:
        """At least two chunks, so that even a short job is shared."""
        model, costs = self._model, [tokens(item) for item in items]
        device, dtype = pick_device(model.device).type, model.dtype
        flops = CHUNK_FLOPS[device] * (3 if dtype != "float32" and is_native(device, DTYPES[dtype]) else 1)
        most, first = flops / max(model.checkpoint.config.flops, _LEAST_FLOPS), first or (len(items) + 1) // 2
        return batches(range(len(items)), lambda c: sum(costs[i] for i in c) <= most and (c[0] > 0 or len(c) <= first))

    def _load(self, name: str, kind: type[R]) -> R:
        with self._kept.reading(name, "Delete it"):
            return unpack(kind, self._kept.path / name, self._mapped)
