"""Pairs together with the metric that is explained on them."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cmc.arguments import validate_arguments
from cmc.engine.metric import LogitDifference, LogitFunction, Metric, OfLogits, minus_kl
from cmc.engine.pairs import Pair
from cmc.errors import InputError
from cmc.models.decoder import Decoder

Index = int | slice | Sequence[int] | Sequence[bool] | Tensor


@dataclass(frozen=True)
class Example:
    """A pair, with the tokens that its metric compares, if it has any. For a log-probability, `high` is the answer."""

    pair: Pair
    high: Sequence[int] = ()
    low: Sequence[int] = ()


@dataclass(frozen=True)
class Task:
    pairs: Sequence[Pair]
    metric: Metric
    is_kl: bool = False

    @staticmethod
    def of(model: Decoder, examples: Sequence[Example], function: LogitFunction | None = None) -> "Task":
        """The metric is `function`, or else each example's logit difference."""
        metric = OfLogits(model, function) if function else LogitDifference(model, [(e.high, e.low) for e in examples])
        return Task([example.pair for example in examples], metric, function is minus_kl)

    def __len__(self) -> int:
        return len(self.pairs)

    def __repr__(self) -> str:
        return f"<Task of {len(self)} pairs>"

    @validate_arguments
    def __getitem__(self, chosen: Index) -> "Task":
        """Some of the pairs, chosen as from an array. The metric still knows each by its first index."""
        indices = self._indices(chosen)
        original = torch.tensor(indices, dtype=torch.int64, device="cpu")

        def metric(hidden: Tensor, pairs: Tensor, clean: Tensor) -> Tensor:
            return self.metric(hidden, original.to(pairs.device, non_blocking=True)[pairs], clean)

        return Task([self.pairs[index] for index in indices], metric, self.is_kl)

    @validate_arguments
    def split(self, hold_out: float, seed: int = 0) -> tuple["Task", "Task"]:
        """The pairs to find a circuit on, and this share of them to test it on. Equal clean prompts stay together."""
        if not 0 < hold_out < 1:
            raise InputError(f"The share to hold out must lie between 0 and 1, not {hold_out!r}.")
        discovery, held_out = split(self.pairs, hold_out, seed)
        return self[discovery], self[held_out]

    def _indices(self, chosen: Index) -> list[int]:
        return list(
            map(int, np.arange(len(self))[chosen.cpu().numpy() if isinstance(chosen, Tensor) else chosen].ravel())
        )


def split(pairs: Sequence[Pair], share: float, seed: int) -> tuple[list[int], list[int]]:
    """The indices of the pairs to discover on, and of a seeded share to hold out.

    Pairs with the same clean prompt stay on one side, and so do a pair and its swapped copy.
    """
    if not share:
        return list(range(len(pairs))), []
    keys = _get_group_keys(pairs)
    distinct = sorted(set(keys))
    held = set(random.Random(seed).sample(distinct, round(share * len(distinct))))
    if len(held) in (0, len(distinct)):
        raise InputError(
            f"Holding out {share:.0%} of {len(distinct):,} distinct clean prompt(s) leaves one part empty. Give more "
            "pairs, or another share."
        )
    return [n for n, key in enumerate(keys) if key not in held], [n for n, key in enumerate(keys) if key in held]


def _get_group_keys(pairs: Sequence[Pair]) -> list[int]:
    """Return one key per pair, equal for pairs that are linked by a shared clean prompt or by swapped sides."""
    from scipy.cluster.hierarchy import DisjointSet  # slow to import, and only a split needs it

    keys = [min(pair.key, Pair(pair.corrupt, pair.clean).key) for pair in pairs]
    groups = DisjointSet(keys)
    key_by_prompt: dict[tuple[int, ...], int] = {}
    for pair, key in zip(pairs, keys, strict=True):
        groups.merge(key_by_prompt.setdefault(tuple(pair.prompts.clean), key), key)
    smallest_keys = {groups[smallest]: smallest for smallest in map(min, groups.subsets())}
    return [smallest_keys[groups[key]] for key in keys]
