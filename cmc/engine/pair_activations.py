"""Named activations at selected tokens of a batch of pairs, with bounded memory for long prompts.

The prompts run in chunks of tokens over the KV cache. Only the selected rows of each chunk are kept, so no tensor has
the shape [prompt length, prompt length].
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from cmc.engine.pairs import Pair
from cmc.models.cache import Branch, Cache
from cmc.models.packing import Slots


class TokenIndex(NamedTuple):
    pair_index: int  # in the batch
    side: int  # 0 for the clean prompt, 1 for the corrupt prompt
    position: int  # in that prompt, at least `pair.prefix`


@dataclass(frozen=True)
class PairActivations:
    """An attention pattern has one column per cache slot on either of the pair's `paths`, in ascending order."""

    values: dict[str, Tensor]  # by activation name: [selected tokens, width]
    row_indices: dict[TokenIndex, int]
    paths: list[list[Slots]]  # by pair and side


def prefill_in_chunks(cache: Cache, prompts: Sequence[Sequence[int]], chunk_size: int) -> list[Slots]:
    """Return `cache.paths(prompts)`, running at most `chunk_size` tokens of each prompt per forward pass."""
    for stop in range(chunk_size, max(map(len, prompts)), chunk_size):
        cache.paths([prompt[:stop] for prompt in prompts])
    return cache.paths(prompts)


def read_pair_activations(
    cache: Cache, pairs: Sequence[Pair], tokens: Iterable[TokenIndex], widths: Mapping[str, int], chunk_size: int
) -> PairActivations:
    """Run both prompts of each pair, and return the activations that `widths` names at `tokens`.

    A forward pass runs at most `chunk_size` tokens of each prompt. Rows are zero-padded to the size in `widths`.
    """
    row_indices = {token: index for index, token in enumerate(dict.fromkeys(tokens))}
    device = cache.model.device
    values = {name: torch.zeros(len(row_indices), width, device=device) for name, width in widths.items()}
    prefix_paths = prefill_in_chunks(cache, [pair.clean[: pair.prefix] for pair in pairs], chunk_size)
    paths = [[path, path] for path in prefix_paths]

    # Chunks are aligned at the prompts' ends, where half precision aligns the corrupt rows with their clean base rows.
    for remaining_count in reversed(range(0, max(pair.span for pair in pairs), chunk_size)):
        first_slot = cache.size
        branches = _build_branches(pairs, paths, remaining_count)
        selected = [
            token
            for token in row_indices
            if 0 <= _get_length(pairs, token) - 1 - token.position - remaining_count < chunk_size
        ]
        groups = [list(by_side.values()) for by_side in branches.values()]
        chunk_values, chunk_paths = cache.read(groups, list(widths) if selected else [], everywhere=True, alone=True)
        branch_keys = [(pair_index, side) for pair_index, by_side in branches.items() for side in by_side]
        for (pair_index, side), path in zip(branch_keys, chunk_paths, strict=True):
            paths[pair_index][side] = path

        source_rows = [paths[token.pair_index][token.side][token.position] - first_slot for token in selected]
        target_rows = [row_indices[token] for token in selected]
        source_index, target_index = torch.tensor([source_rows, target_rows], dtype=torch.int64, device=device)
        for name in list(chunk_values):
            rows = chunk_values.pop(name)[source_index]
            values[name][target_index, : rows.shape[1]] = rows
    return PairActivations(values, row_indices, paths)


def _get_length(pairs: Sequence[Pair], token: TokenIndex) -> int:
    pair = pairs[token.pair_index]
    return len(pair.corrupt if token.side else pair.clean)


def _build_branches(
    pairs: Sequence[Pair], paths: Sequence[Sequence[Slots]], remaining_count: int
) -> dict[int, dict[int, Branch]]:
    """Return, by pair index and side, the non-empty branches that extend `paths` to all but the last tokens.

    `remaining_count` tokens of each prompt are left for later chunks.
    """
    branches: dict[int, dict[int, Branch]] = {}
    for pair_index, pair in enumerate(pairs):
        for side, prompt in enumerate((pair.clean, pair.corrupt)):
            path = paths[pair_index][side]
            stop = len(prompt) - remaining_count
            if stop > len(path):
                branches.setdefault(pair_index, {})[side] = Branch(prompt[len(path) : stop], path)
    return branches
