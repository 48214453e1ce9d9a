"""A KV cache that is a tree of tokens, so that no shared prefix is ever computed twice.

Each cached token has a *slot*, and a sequence is the *path* of its tokens' slots. `extend` follows the
tree as far as the token ids agree, packs the remaining tokens of all sequences without padding, and runs
them. That one call is prefill, a decoding step, and a second turn that continues the first.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from cmc.models.decoder import Decoder
from cmc.models.isolation import isolated
from cmc.models.memory import Keeps, batches, default_budget
from cmc.models.named import CachedStream, Edits
from cmc.models.packing import Claim, Packed, Slots

_GROWTH = 1.125
# The most tokens in a pass. With more on a CPU, each temporary is mapped anew, and its page faults cost more.
_A_PASS = {"cpu": 512, "cuda": 16384}


class Branch(NamedTuple):
    """One or more tokens to run after a cached path."""

    tokens: Sequence[int]
    after: Slots = ()


Groups = Sequence[Sequence[Branch]]


class Cache:
    """`memory` is the budget in bytes. It bounds a forward pass, and callers keep within `room` tokens.

    With a `depth`, only that many sublayers run, so the cache serves only to `read` what those compute.
    """

    @isolated
    def __init__(self, model: Decoder, memory: int | None = None, depth: int | None = None) -> None:
        self.model, config, budget = model, model.config, memory or default_budget(model.device)
        self.size = 0  # slots in use
        self._slots: dict[tuple[int, int], int] = {}  # (parent's slot or -1, token) -> slot
        self._tokens: dict[int, int] = {}  # by slot, if the model has an activated adapter
        self._whole = True  # False while claimed slots are unwritten, which they stay after an interruption
        self._depth = 2 * config.layers if depth is None else depth
        self.kv = [torch.empty(0, 2, config.kv_heads, config.head_dim, device=model.device)] * ((self._depth + 1) // 2)

        a_token = Keeps(running=1).bytes(model, prefix=0, span=1)
        self.tokens_a_pass = min(_A_PASS["cuda" if model.device.type == "cuda" else "cpu"], budget // 4 // a_token)
        self.room = int((budget - self.tokens_a_pass * a_token) / (_GROWTH * config.kv_bytes))

    def extend(
        self, groups: Groups, edits: Callable[[slice], Edits] | None = None, everywhere: bool = False
    ) -> tuple[Tensor, list[Slots]]:
        """Run every branch. Returns the final hidden state at each one's end, [branches, width], and its path.

        A group is one branch, or a few that are nearly the same. They read their shared keys once, and in
        half precision the later ones run as differences from the first, aligned at their ends.

        `edits` gives those of a slice of the branches. They apply to each one's last token, and only the returned
        path leads to it. With `everywhere`, the edits and the hidden states are those of all new tokens.
        """
        return self._run(self._passes(groups, shared_ends=edits is None), edits or (lambda _: {}), everywhere)

    def read(
        self, groups: Groups, names: Sequence[str], everywhere: bool = False, alone: bool = False
    ) -> tuple[dict[str, Tensor], list[Slots]]:
        """`extend`, which returns the named activations in place of the hidden states.

        With `alone`, every token of every branch runs, even if it is cached.
        """
        seen = {name: list[Tensor]() for name in names}
        reads = {name: parts.append for name, parts in seen.items()}
        hidden, paths = self._run(self._passes(groups, True, alone), lambda _: reads, everywhere)
        if "logits" in seen:
            seen["logits"].append(self.model.logits(hidden))
        return {name: _joined(parts) for name, parts in seen.items()}, paths

    def batches(self, prompts: Sequence[Sequence[int]], sizes: Sequence[int]) -> Iterator[Sequence[int]]:
        """Indices of as many prompts as there is room for, if each grows to its size.

        A batch starts afresh, but for those of its own prompts that the cache began with.
        """
        shared = common_prefix([prompt[:-1] for prompt in prompts])
        for batch in batches(range(len(prompts)), lambda few: sum(sizes[i] - len(shared) for i in few) <= self.room):
            self.start_from(shared, [prompts[i] for i in batch])
            yield batch

    def start_from(self, prefix: Sequence[int], prompts: Sequence[Sequence[int]] = ()) -> None:
        """Cache `prefix`, and forget every slot from the first that neither it nor one of `prompts` uses."""
        used = {slot for tokens in (prefix, *prompts) for slot in self._path(tokens)} if self._whole else set()
        self.size = next(slot for slot in count() if slot not in used)
        self._slots = {key: slot for key, slot in self._slots.items() if slot < self.size}
        self.paths([prefix])

    def paths(self, prompts: Sequence[Sequence[int]]) -> list[Slots]:
        """The path of each prompt, running only what is not cached. A prompt may be empty."""
        if missing := [[Branch(p)] for p in prompts if len(self._path(p)) < len(p)]:
            self.extend(missing)
        return list(map(self._path, prompts))

    def _path(self, tokens: Sequence[int]) -> Slots:
        return self._follow(*self._marked(Branch(tokens)))

    def _marked(self, branch: Branch) -> Branch:
        """With ~token wherever an activated adapter acts. Cached tokens for which that has changed run again."""
        if not self.model.activated:
            return branch
        cached = [self._tokens[slot] for slot in branch.after]
        tokens = [*(max(token, ~token) for token in cached), *branch.tokens]
        start = self.model.activated.start(tokens)
        tokens[start:] = [~token for token in tokens[start:]]
        kept = len(common_prefix([cached, tokens]))
        return Branch(tokens[kept:], branch.after[:kept])

    def _follow(self, tokens: Sequence[int], after: Slots) -> Slots:
        path = list(after)
        for token in tokens:
            if (slot := self._slots.get((path[-1] if path else -1, token))) is None:
                break
            path.append(slot)
        return tuple(path)

    def _passes(self, groups: Groups, shared_ends: bool, alone: bool = False) -> Iterator[Packed]:
        self._whole = False
        claims = [[self._claim(self._marked(branch), shared_ends, alone) for branch in group] for group in groups]
        for index, old in enumerate(self.kv):
            if self.size > len(old):
                grown = old.new_empty(int(_GROWTH * self.size), *old.shape[1:])
                grown[: len(old)] = old
                self.kv[index] = grown
        yield from (Packed(self.model, part) for part in batches(claims, self._fits))
        self._whole = True

    def _claim(self, branch: Branch, shared_end: bool, alone: bool) -> Claim:
        """Give slots to a branch's new tokens. Its last token always runs: hidden states are not cached."""
        known = branch.after if alone else self._follow(branch.tokens[:-1], branch.after)
        tokens = branch.tokens[len(known) - len(branch.after) :]
        slots = range(self.size, self.size + len(tokens))
        self.size = slots.stop
        if self.model.activated:
            self._tokens.update(zip(slots, tokens, strict=True))
        shared = tokens if shared_end else tokens[:-1]
        for parent, token, slot in zip([known[-1] if known else -1, *slots], shared, slots, strict=False):
            self._slots.setdefault((parent, token), slot)
        return Claim((*known, *slots), tokens)

    def _fits(self, groups: Sequence[Sequence[Claim]]) -> bool:
        """Bounds a pass's activations, and the attention that is padded to its largest group."""
        queries = [sum(len(claim.tokens) for claim in group) for group in groups]
        longest = max(len(group[0].path) for group in groups)
        padded = len(groups) * max(max(queries), longest // 16)
        return sum(queries) <= self.tokens_a_pass and padded <= 2 * self.tokens_a_pass

    def _run(
        self, passes: Iterator[Packed], edits: Callable[[slice], Edits], everywhere: bool
    ) -> tuple[Tensor, list[Slots]]:
        hidden, paths = [], list[Slots]()
        for packed in passes:
            own = edits(slice(len(paths), len(paths) + len(packed.paths)))
            hidden.append(self.model.forward(CachedStream(self.model, self.kv, packed, own, everywhere, self._depth)))
            paths += packed.paths
        return torch.cat(hidden), paths


def _joined(parts: list[Tensor]) -> Tensor:
    """Each pass pads attention patterns to its own number of keys."""
    width = max(part.shape[1] for part in parts)
    return parts[0] if len(parts) == 1 else torch.cat([pad(part, (0, width - part.shape[1])) for part in parts])


def common_prefix(sequences: Sequence[Sequence[int]]) -> Sequence[int]:
    first, last = min(map(tuple, sequences)), max(map(tuple, sequences))
    return first[: next((i for i, (a, b) in enumerate(zip(first, last, strict=False)) if a != b), len(first))]
