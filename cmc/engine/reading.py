"""What some components read and write on a batch of pairs, from the named activations of one forward pass.

Every measurement is summed over the pairs, so nothing is kept for each one.
"""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from cmc.engine.intervals import Estimate, Interval, margin
from cmc.engine.pair_activations import PairActivations, TokenIndex, prefill_in_chunks, read_pair_activations
from cmc.engine.pairs import Pair
from cmc.engine.roles import sides_of
from cmc.engine.task import Task
from cmc.kernels.rmsnorm import inverse_rms
from cmc.models.cache import Cache, common_prefix
from cmc.models.decoder import Decoder
from cmc.models.isolation import isolated
from cmc.models.memory import batches

QUERIES = 32  # the last tokens of a sampled pair, whose attention is kept
_MIN_ATTENTION = 0.02  # a sampled pair stores no smaller weight
_MIN_CHUNK_SIZE = 16  # tokens per prompt and forward pass. Smaller chunks are slower and save little memory.


@dataclass(frozen=True)
class Guide:
    """How to read one pair."""

    high: Sequence[int]
    low: Sequence[int]
    bins: list[list[int]]  # for each way of grouping its slots, the group of each slot
    queries: list[int]  # for each head, the slot whose attention counts
    copies: float  # how many of all the pairs have its prompts
    sample: int | None  # its place among the sampled pairs, if it is one


@dataclass(frozen=True)
class Sample:
    place: int
    written: Tensor  # [components, width], as in `Reading`
    attention: list[dict[int, list[dict[int, int]]]]  # by head, query slot, side and key slot: the weight in percent


class Reading(NamedTuple):
    """Each sum is [3, ...]: of x, c x and c x^2, where c is a pair's `copies`. `estimates` reads them."""

    written: Tensor  # clean less corrupt output at the last token, through the clean run's final norm: [., width]
    answers: Tensor  # what that adds to the mean logit of the high tokens, and of the low ones: [components, 2]
    attention: Tensor  # on the clean side and the corrupt one: [heads, 2, groups of slots]
    lens: Tensor  # the metric of the stream that enters each layer, clean, corrupt and their gap: [layers + 1, 3]
    samples: list[Sample]

    def __or__(self, other: "Reading") -> "Reading":
        sums = (getattr(self, name) + getattr(other, name) for name in self._fields)
        return Reading(*sums)


def estimates(sums: Tensor, keys: Tensor, limits: Interval = (-math.inf, math.inf)) -> list[Estimate]:
    """The mean of each entry over the pairs that have these keys, with its interval. Entries are flattened."""
    mean, *moments = (sums / len(keys)).flatten(1)
    reach = margin(mean, torch.stack(moments), keys)
    ends = None if reach is None else torch.stack([mean - reach, mean + reach], 1).clamp(*limits)
    bounds = [None] * len(mean) if ends is None else ends.tolist()
    return list(map(Estimate, mean.tolist(), bounds))


@isolated
def read(
    model: Decoder, task: Task, guides: Sequence[Guide], components: Sequence[str], groups: int, memory: int
) -> Reading:
    """Logits are taken less their mean over the vocabulary, which no probability depends on."""
    pairs, cache, total = task.pairs, Cache(model, memory // 2), None
    patterns = [f"{name}.pattern" for name in components if name.startswith("a")]
    layers = [f"resid.{layer}" for layer in range(model.config.layers + 1)]
    shared, middle = common_prefix([pair.clean[: pair.prefix] for pair in pairs]), _mean_row(model.unembedding)

    def get_key_count(indices: Sequence[int]) -> int:
        return max(pairs[index].prefix + 2 * pairs[index].span for index in indices)

    def get_max_row_count(indices: Sequence[int]) -> int:
        """Return the number of tokens whose activations fit in the part of `memory` that the cache does not use."""
        pattern_size = (len(patterns) + 2) * get_key_count(indices)  # and 2 for the softmax's temporaries and masks
        output_size = (len(components) + len(layers)) * model.config.width
        excess_key_count = max(0, get_key_count(indices) - cache.room)  # one long pair can overflow the cache's half
        available_bytes = memory // 2 - 2 * excess_key_count * model.config.kv_bytes  # 2 allows for the cache's growth
        return available_bytes // (8 * (pattern_size + output_size))

    def get_chunk_size(indices: Sequence[int]) -> int:
        return max(_MIN_CHUNK_SIZE, min(cache.tokens_a_pass, get_max_row_count(indices)) // 2)

    def fits(few: Sequence[int]) -> bool:
        row_count = sum(2 * pairs[n].span for n in few)
        return row_count <= get_max_row_count(few) and len(few) * get_key_count(few) <= cache.room

    prefill_in_chunks(cache, [shared], get_chunk_size(range(len(pairs))))
    for batch in batches(range(len(pairs)), fits):
        cache.start_from(shared)
        chosen = [pairs[n] for n in batch]
        read = max(pair.read for pair in chosen)  # a pair that reads fewer ignores the rest
        end_tokens = [_get_end_tokens(pair, row, read) for row, pair in enumerate(chosen)]
        query_slots = [_get_query_slots(pairs[n], guides[n]) for n in batch]
        query_tokens = [_get_query_tokens(pair, row, query_slots[row]) for row, pair in enumerate(chosen)]
        tokens = [token for sides in (*end_tokens, *query_tokens) for side in sides for token in side]
        widths = dict.fromkeys([*components, *layers], model.config.width)
        widths |= dict.fromkeys(patterns, get_key_count(batch))
        activations = read_pair_activations(cache, chosen, tokens, widths, get_chunk_size(batch))
        seen = activations.values

        ends = [[[activations.row_indices[token] for token in side] for side in sides] for sides in end_tokens]
        rows = torch.tensor(ends, device=model.device).transpose(0, 1)  # [side, batch, read]
        streams = torch.stack([seen[name][rows] for name in layers])
        hidden = model.hidden(streams.flatten(0, -2)).view(*streams.shape[:3], -1)
        lens = task.metric(hidden, torch.tensor(batch, device=model.device), hidden[-1, 0]).detach().permute(2, 0, 1)

        last = rows[:, range(len(chosen)), [-pair.read for pair in chosen]]  # the prompts' own last tokens
        outputs = model.centre(torch.stack([seen[name][last] for name in components], dim=2))
        scale = inverse_rms(model.centre(seen[layers[-1]][last[0]]), model.final_norm.eps)
        written = (outputs[0] - outputs[1]) * scale[:, None, None] * model.final_norm.gain
        answers, attention, samples = [], [], []
        for row, guide in enumerate(guides[n] for n in batch):
            sides = [_mean_row(model.unembedding[list(ids)]) if ids else middle for ids in (guide.high, guide.low)]
            answers.append(written[row] @ (torch.stack(sides) - middle).T)
            slots = query_slots[row]
            by_slot = _gather_patterns(activations, patterns, chosen[row], row, query_tokens[row])
            own = by_slot[range(len(patterns)), :, [slots.index(slot) for slot in guide.queries]]
            attention.append(own.new_zeros(len(patterns), 2, groups))
            for bins in guide.bins:
                attention[-1].index_add_(2, torch.tensor(bins, dtype=torch.int64), own)
            if guide.sample is not None:
                sparse_patterns = [_sparsify_pattern(slots, pattern) for pattern in by_slot]
                samples.append(Sample(guide.sample, written[row].cpu(), sparse_patterns))

        copies = torch.tensor([guides[n].copies for n in batch], dtype=torch.float64)
        values = written, torch.stack(answers), torch.stack(attention), torch.cat([lens, -lens.diff()], dim=2)
        written, logits, attended, lens = (_sums(each.cpu().double(), copies) for each in values)
        part = Reading(written, logits, attended, lens, samples)
        total = total | part if total else part
        del activations, seen, by_slot  # before the next batch allocates its own
    assert total
    return total


def _get_end_tokens(pair: Pair, pair_index: int, count: int) -> list[list[TokenIndex]]:
    """Return each side's last `count` tokens. The first token after the prefix replaces any token of the prefix."""
    return [
        [TokenIndex(pair_index, side, max(position, pair.prefix)) for position in range(length - count, length)]
        for side, length in enumerate((len(pair.clean), len(pair.corrupt)))
    ]


def _get_query_slots(pair: Pair, guide: Guide) -> list[int]:
    """Return the slots whose attention is read: each head's query, and the last `QUERIES` slots of a sampled pair."""
    slots = set(guide.queries)
    if guide.sample is not None:
        slot_count = pair.prefix + pair.span
        slots.update(range(max(pair.prefix, slot_count - QUERIES), slot_count))
    return sorted(slots)


def _get_query_tokens(pair: Pair, pair_index: int, slots: list[int]) -> list[list[TokenIndex]]:
    """Return each side's token at each of `slots`, or its nearest earlier token after the prefix if it has none."""
    tokens = []
    for side, real_slots in enumerate(_get_real_slots(pair)):
        positions = [max(bisect_right(real_slots, slot) - 1, pair.prefix) for slot in slots]
        tokens.append([TokenIndex(pair_index, side, position) for position in positions])
    return tokens


def _get_real_slots(pair: Pair) -> list[list[int]]:
    """Return the slot of each token of the clean prompt and of the corrupt prompt."""
    return [
        [slot for slot, position in enumerate(positions) if position is not None] for _, positions in sides_of(pair)
    ]


def _gather_patterns(
    activations: PairActivations, names: list[str], pair: Pair, pair_index: int, queries: list[list[TokenIndex]]
) -> Tensor:
    """Return the attention from each side's `queries` as [len(names), 2, queries, all slots], on the CPU."""
    patterns = torch.zeros(len(names), 2, len(queries[0]), pair.prefix + pair.span)
    if not names:
        return patterns
    paths = activations.paths[pair_index]
    columns = {key: column for column, key in enumerate(sorted({*paths[0], *paths[1]}))}
    for side, real_slots in enumerate(_get_real_slots(pair)):
        row_indices = [activations.row_indices[token] for token in queries[side]]
        rows = torch.stack([activations.values[name][row_indices] for name in names])
        patterns[:, side, :, real_slots] = rows[..., [columns[key] for key in paths[side]]].cpu()
    return patterns


def _sparsify_pattern(slots: list[int], pattern: Tensor) -> dict[int, list[dict[int, int]]]:
    """Return the weights of `pattern` [2, len(slots), all slots] that reach `_MIN_ATTENTION`, in percent."""
    rows = {slot: [dict[int, int](), dict[int, int]()] for slot in slots}
    mask = pattern >= _MIN_ATTENTION
    for (side, row, key), weight in zip(mask.nonzero().tolist(), pattern[mask].tolist(), strict=True):
        rows[slots[row]][side][key] = round(100 * weight)
    return rows


def _mean_row(rows: Tensor) -> Tensor:
    return rows.mean(0, dtype=torch.float32)


def _sums(values: Tensor, copies: Tensor) -> Tensor:
    weighted = values * copies.view(-1, *[1] * (values.ndim - 1))
    return torch.stack([values.sum(0), weighted.sum(0), (weighted * values).sum(0)])
