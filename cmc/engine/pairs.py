"""Clean and corrupt prompts, and how two of unequal length are laid on one grid.

    clean     prefix | New York City | suffix        The prefix is never run twice, so the grid holds
    corrupt   prefix | Rome  *    *  | suffix        only the *span*: everything after it.

The shorter side's spare slots (*) take the longer side's tokens and positions. Each side has a *layout*:
its true positions, and a mask that hides its spare slots from its real tokens. So each side, run in its
own layout, is exactly its plain forward pass. The last slots, which the metric reads, always hold each side's own
last tokens.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from cmc.errors import InputError
from cmc.models.attention import AttentionInputs, take
from cmc.models.cache import Cache, common_prefix
from cmc.models.config import Config
from cmc.models.decoder import Attention, Decoder
from cmc.models.memory import batches
from cmc.models.ops import Heads
from cmc.models.rows import Rows

_REAL, _SPARE, _PADDING = range(3)


def check_prompt(config: Config, tokens: Sequence[int], name: str, room: int = 0) -> None:
    """Refuse a prompt that cannot be run with `room` more tokens after it."""
    limit = config.context - room
    if len(tokens) > limit:
        raise InputError(f"{name}: the prompt has {len(tokens):,} tokens and the limit is {limit:,}. Shorten it.")
    if not tokens:
        raise InputError(f"{name}: the prompt has no tokens.")
    if min(tokens) < 0 or max(tokens) >= config.vocabulary:
        raise InputError(f"{name}: token ids must lie in 0..{config.vocabulary - 1}. Use this model's tokenizer.")


class Slot(NamedTuple):
    token: int
    position: int
    kind: int

    @property
    def is_real(self) -> bool:
        return self.kind == _REAL


@dataclass(frozen=True)
class Pair:
    clean: Sequence[int]
    corrupt: Sequence[int]
    name: str = ""  # for messages
    read: int = 1  # how many of the last positions the metric reads

    @cached_property
    def prefix(self) -> int:
        return len(common_prefix([self.clean[: -self.read], self.corrupt[: -self.read]]))

    @cached_property
    def span(self) -> int:
        return max(len(self.clean), len(self.corrupt)) - self.prefix

    @cached_property
    def key(self) -> int:
        """Duplicates share it."""
        return hash((tuple(map(int, self.clean)), tuple(map(int, self.corrupt))))

    @property
    def unequal(self) -> bool:
        return len(self.clean) != len(self.corrupt)

    @property
    def prompts(self) -> "Pair":
        """Without the answer's tokens, which follow the prompts where several positions are read."""
        clean, corrupt = (side[: len(side) + 1 - self.read] for side in (self.clean, self.corrupt))
        return Pair(clean, corrupt, self.name)

    def check(self, config: Config, index: int = 0) -> None:
        for tokens in (self.clean, self.corrupt):
            check_prompt(config, tokens, self.name or f"pair {index}")

    def slots(self, width: int) -> list[list[Slot]]:
        """Those of the corrupt side and of the clean side, padded on the left."""
        sides = [list(tokens[self.prefix :]) for tokens in (self.corrupt, self.clean)]
        suffix = max(self.read, len(common_prefix([side[::-1] for side in sides])))
        longer = max(sides, key=len)
        laid = []
        for side in sides:
            real = [Slot(token, self.prefix + at, _REAL) for at, token in enumerate(side)]
            answer = len(side) - suffix
            spare = [Slot(longer[at], self.prefix + at, _SPARE) for at in range(answer, self.span - suffix)]
            laid.append([Slot(0, 0, _PADDING)] * (width - self.span) + real[:answer] + spare + real[answer:])
        return laid


class _Ablated(Pair):
    """A clean prompt against its ablated run, which differs from the first token on."""

    prefix = 0


class Constants(NamedTuple):
    """What the nodes write under a mean or zero ablation. Index 0 is for a prompt's first token, and 1 for the rest."""

    embedding: Tensor  # [2, width]
    z: Tensor  # of the heads: [2, layers, heads * head_dim]
    mlps: Tensor  # [2, layers, width]


class Side(NamedTuple):
    """The layout of a batch's corrupt prompts, or of its clean ones."""

    angles: Tensor  # RoPE at each slot's position, [batch * span, 2, head_dim / 2]
    visible: Tensor  # [batch, span, prefix + span]

    @staticmethod
    def joined(sides: Sequence["Side"]) -> "Side":
        """For as many copies of the grid, each in its own layout."""
        return Side(torch.cat([side.angles for side in sides]), torch.cat([side.visible for side in sides]))

    def inputs(self, heads: Heads, qkv: Rows, past: Tensor) -> AttentionInputs:
        """What attention takes, for rows that are one or more copies of the grid, after the keys and values `past`."""
        q, kv = (torch.unflatten(each, 0, (-1, len(past), self.visible.shape[1])) for each in heads(qkv, self.angles))
        k, v = torch.cat([past.expand(len(kv), *past.shape), kv], dim=2).flatten(0, 1).unbind(2)
        return q.flatten(0, 1), k, v, self.visible.expand(len(k) // len(self.visible), -1, -1, -1).flatten(0, 1)


class Grid:
    """A batch of pairs, ready to run. It is valid until its cache moves on to the next batch.

    With `constants`, the corrupt side is the run in which every node writes its constant.
    """

    def __init__(
        self, cache: Cache, pairs: Sequence[Pair], indices: Sequence[int], constants: Constants | None = None
    ) -> None:
        self.cache, self.model, device = cache, cache.model, cache.model.device
        self.pairs, self._all, self.chosen = [pairs[index] for index in indices], pairs, indices
        self.indices = torch.tensor(indices, device=device)
        self.batch, self.span = len(indices), max(pair.span for pair in self.pairs)
        self.tokens, self.read = self.batch * self.span, max(pair.read for pair in self.pairs)
        self.constants = constants and Constants(*(each.to(device) for each in constants))

        paths = cache.paths([pair.clean[: pair.prefix] for pair in self.pairs])
        longest = max(map(len, paths))
        past = torch.tensor([(*path, *[-1] * (longest - len(path))) for path in paths], dtype=torch.int64)
        slots = torch.tensor([pair.slots(self.span) for pair in self.pairs]).permute(3, 1, 0, 2)

        self._past = past.clamp(min=0).to(device)  # from here on, a GPU must have finished the prefixes
        self._ids, self._positions, kinds = slots.contiguous().to(device)  # each [side, batch, span]
        sees_past = (past >= 0).to(device)[:, None].expand(-1, self.span, -1)
        itself = torch.eye(self.span, dtype=torch.bool, device=device)
        self.sides = []  # the corrupt side, then the clean side if its layout differs
        for side in range(2 if any(pair.unequal for pair in self.pairs) else 1):
            key_kind, query_kind = kinds[side, :, None, :], kinds[side, :, :, None]
            sees_span = ((key_kind <= query_kind) | itself).tril()
            self.sides.append(Side(self.model.angles(self._positions[side]), torch.cat([sees_past, sees_span], 2)))

    def only(self, rows: Sequence[int]) -> "Grid":
        return Grid(self.cache, self._all, [self.chosen[row] for row in rows], self.constants)

    def embedded(self) -> tuple[Tensor, Tensor]:
        """What `input` writes on the corrupt side and on the clean side: each [batch * span, width]."""
        corrupt, clean = self.model.centre(self.model.embed(self._ids, self._positions)).flatten(1, 2)
        if self.constants:
            corrupt = self.constants.embedding[self.constant_indices]
        return corrupt, clean

    @cached_property
    def constant_indices(self) -> Tensor:
        """[batch * span]: each slot's index into `Constants`, which is 0 at position 0 and 1 elsewhere."""
        return torch.clamp(self._positions[-1].flatten(), max=1)

    def marked(self, positions: Sequence[Collection[int]]) -> Tensor:
        """[batch * span]: 1 at these positions of each pair's clean prompt, and 0 elsewhere."""
        slots = (
            (slot, own) for pair, own in zip(self.pairs, positions, strict=True) for slot in pair.slots(self.span)[1]
        )
        return torch.tensor([float(s.is_real and s.position in own) for s, own in slots]).to(self.model.device)

    def past(self, attention: Attention) -> Tensor:
        """The prefixes' keys and values: [batch, prefix, 2, kv_heads, head_dim]."""
        return take(self.cache.kv[attention.layer], self._past)

    def last_slots(self, rows: Tensor) -> Tensor:
        """The rows that the metric reads, from one or more copies of the grid."""
        return torch.unflatten(rows, 0, (-1, self.span))[:, -self.read :].flatten(0, 1).contiguous()

    def whole_span(self, last: Tensor) -> Tensor:
        """The reverse of `last_slots`, with zeros in the other slots."""
        by_pair = torch.unflatten(last, 0, (-1, self.read))
        return torch.nn.functional.pad(by_pair, (0, 0, self.span - self.read, 0)).flatten(0, 1)

    def finite(self, values: Tensor) -> Tensor:
        """Pass on values [..., batch], or stop and name the first pair that has a non-finite one."""
        finite = values.isfinite().view(-1, self.batch).all(0).tolist()
        if not all(finite):
            row = finite.index(False)
            raise InputError(
                f"{self.pairs[row].name or f'pair {int(self.indices[row])}'}: the result is not finite. In float16 "
                "this is overflow, so use bfloat16 or float32; otherwise check the model's weights."
            )
        return values


Cost = Callable[[int, int], int]  # the bytes that one pair needs, from its prefix and span


def refuse_activated(is_activated: bool) -> None:
    if is_activated:
        raise InputError(
            "This model has an activated LoRA adapter (alora_invocation_tokens), whose weights differ from token to "
            "token, and CMC cannot find or run circuits through that. Use its base model."
        )


def as_run(pairs: Sequence[Pair], constants: Constants | None) -> Sequence[Pair]:
    return [_Ablated(pair.clean, pair.clean, pair.name, pair.read) for pair in pairs] if constants else pairs


def batched(
    model: Decoder, pairs: Sequence[Pair], cost: Cost, budget: int, padding: float | None = None
) -> Iterator[Sequence[int]]:
    """The indices of batches of pairs of like span that fit the budget. `padding` is what a larger batch is worth."""
    worth = padding or (1.5 if model.device.type == "cuda" else 1.1)

    def fits(indices: Sequence[int]) -> bool:
        prefix, spans = max(pairs[i].prefix for i in indices), [pairs[i].span for i in indices]
        each = cost(prefix, max(spans)) + prefix * model.config.kv_bytes
        return len(spans) * each <= budget and len(spans) * max(spans) <= worth * sum(spans)

    return batches(sorted(range(len(pairs)), key=lambda i: (pairs[i].unequal, pairs[i].span)), fits)


def grids(
    model: Decoder,
    pairs: Sequence[Pair],
    cost: Cost,
    budget: int,
    constants: Constants | None = None,
    padding: float | None = None,
) -> Iterator[Grid]:
    """The pairs, `batched` over one cache of the prefix that all share."""
    if not pairs:
        raise InputError("There are no pairs.")
    refuse_activated(bool(model.activated))
    for index, pair in enumerate(pairs):
        pair.check(model.config, index)
    cache, pairs = Cache(model, budget), as_run(pairs, constants)
    shared = common_prefix([pair.clean[: pair.prefix] for pair in pairs])
    offsets = constants.z[0].nbytes + constants.mlps[0].nbytes if constants else 0  # per slot, in a `PathStream`
    for indices in batched(model, pairs, lambda prefix, span: cost(prefix, span) + span * offsets, budget, padding):
        cache.start_from(shared)
        yield Grid(cache, pairs, indices, constants)
