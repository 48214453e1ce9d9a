"""The index tensors that let one forward pass run the new tokens of many sequences, without padding."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cmc.models.decoder import Decoder

Slots = tuple[int, ...]  # the cache slots of a sequence's tokens


class Claim(NamedTuple):
    """The slots of a branch's whole sequence, and the tokens at its end that are not cached yet."""

    path: Slots
    tokens: Sequence[int]  # one on which an activated adapter acts is written ~token, which is negative


class Packed:
    """One forward pass. Its rows are the new tokens of some groups of branches, and only attention is padded."""

    def __init__(self, model: Decoder, groups: Sequence[Sequence[Claim]]) -> None:
        rows: list[tuple[int, ...]] = []  # token, position, slot, group, place in the group, base row or -1
        ends: list[int] = []
        keys, visible = [], []
        for number, group in enumerate(groups):
            first, lead = len(rows), len(group[0].tokens)
            for claim in group:
                for back in range(-len(claim.tokens), 0):
                    base = -1 if claim is group[0] or -back > lead else first + lead + back
                    position = len(claim.path) + back
                    rows.append((claim.tokens[back], position, claim.path[back], number, len(rows) - first, base))
                ends.append(len(rows) - 1)
            group_keys, group_visible = _ancestors(group)
            keys.append(group_keys)
            visible.append(group_visible)

        table = np.array(rows)
        order = np.argsort(table[:, -1] >= 0, kind="stable")  # difference form wants the base rows first
        moved_to = np.argsort(order)
        tokens, positions, slots, group_of, place, bases = table[order].T
        end_rows = np.sort(moved_to[ends])
        end_bases = bases[end_rows]

        # Padding repeats a real row or key, so that it stays finite. Its results are never read.
        mask = np.zeros((len(groups), *np.max([seen.shape for seen in visible], axis=0)), dtype=bool)
        mask[:, :, 0] = True
        key_slots = np.full((len(groups), mask.shape[2]), slots[0])
        for number, seen in enumerate(visible):
            mask[number, : seen.shape[0], : seen.shape[1]] = seen
            key_slots[number, : seen.shape[1]] = keys[number]
        queries = np.zeros(mask.shape[:2], dtype=np.int64)
        queries[group_of, place] = np.arange(len(rows))

        def send(array: np.ndarray) -> Tensor:
            return torch.from_numpy(np.ascontiguousarray(array)).to(model.device)

        self.prefix = max(seen.shape[1] - seen.shape[0] for seen in visible)  # a group's new slots are its last
        self.paths = [claim.path for group in groups for claim in group]
        self.slots, self.angles = send(slots), model.angles(send(positions))
        self.embedded = model.embed(send(np.maximum(tokens, ~tokens)), send(positions))
        self.active = send(tokens < 0).float()[:, None] if (tokens < 0).any() else None
        self.queries, self.keys, self.visible = send(queries), send(key_slots), send(mask)
        self.group, self.place = send(group_of), send(place)
        self.ends, self.branch_order = send(end_rows), send(np.searchsorted(end_rows, moved_to[ends]))
        followers = len(ends) > len(groups) and model.dtype != torch.float32
        self.base = send(moved_to[bases[bases >= 0]]) if followers else None
        self.ends_base = send(np.searchsorted(end_rows, moved_to[end_bases[end_bases >= 0]])) if followers else None


def _ancestors(group: Sequence[Claim]) -> tuple[np.ndarray, np.ndarray]:
    """The slots on any of the group's paths, and which of them each new token may see: [tokens, slots]."""
    slots = np.unique(np.concatenate([claim.path for claim in group]))
    visible = []
    for claim in group:
        depth = np.full(len(slots), len(claim.path))
        depth[np.searchsorted(slots, claim.path)] = np.arange(len(claim.path))
        visible.append(depth <= np.arange(len(claim.path) - len(claim.tokens), len(claim.path))[:, None])
    return slots, np.concatenate(visible)
