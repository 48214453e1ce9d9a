"""The form in which a stage hands out its long jobs, so that they can be resumed and shared between processes."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol, TypeVar

from tqdm import tqdm

from cmc.api import Model

T = TypeVar("T")
R = TypeVar("R")

# A module's function or a partial of one, so that it can be sent to another process. Its result is saved, and is
# loaded as the type of its return annotation.
Job = Callable[[Model, Sequence[T]], R]


class Work(Protocol):
    def __call__(
        self, label: str, job: Job[T, R], items: Sequence[T], tokens: Callable[[T], float], first: int | None = None
    ) -> Iterator[R]:
        """The job's results for consecutive chunks of the items, wherever and whenever they were computed.

        `tokens` is an item's cost, as the tokens of a forward pass. `first` limits the first chunk's length.
        """


@contextlib.contextmanager
def progress(label: str, total: int, done: int = 0) -> Iterator[Callable[[int], object]]:
    """A bar on standard error, with the time left. An empty label shows none."""
    with tqdm(desc=label, total=total, initial=done, smoothing=0.1, mininterval=1, disable=not label) as bar:
        yield bar.update
