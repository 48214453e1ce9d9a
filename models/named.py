"""The stream over a KV cache, in which every activation has a name and can be read or replaced."""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from cmc.models.attention import causal_attention, take
from cmc.models.config import Config
from cmc.models.decoder import Attention, Decoder, Stream, Sublayer
from cmc.models.packing import Packed
from cmc.models.rows import Rows

# For some names, a function that gets the activation's rows. It returns their replacement, or None to leave them.
Edits = Mapping[str, Callable[[Tensor], Tensor | None]]


class Name(NamedTuple):
    depth: int  # how many sublayers must run to compute the activation
    width: int | None  # of a row. An attention pattern has a column for each key.


def source_names(layers: int, heads: int) -> list[str]:
    """Whatever writes to the residual stream, in running order."""
    by_layer = ([*(f"a{layer}.h{head}" for head in range(heads)), f"m{layer}"] for layer in range(layers))
    return ["input", *(name for names in by_layer for name in names)]


@functools.cache
def activation_names(config: Config) -> dict[str, Name]:
    names = {"input": Name(0, config.width), "logits": Name(2 * config.layers, config.vocabulary)}
    names |= {f"resid.{layer}": Name(2 * layer, config.width) for layer in range(config.layers + 1)}
    for layer in range(config.layers):
        for head in range(config.heads):
            names[f"a{layer}.h{head}"] = Name(2 * layer + 1, config.width)
            names[f"a{layer}.h{head}.pattern"] = Name(2 * layer + 1, None)
        names[f"m{layer}"] = Name(2 * layer + 2, config.width)
        names[f"m{layer}.neurons"] = Name(2 * layer + 2, config.inner)
    return names


class CachedStream(Stream):
    """New tokens, whose keys and values join those in `kv`. Only the first `depth` sublayers run.

    Edits and the final hidden states are for each branch's last token, or with `everywhere` for every new
    token, in the order of their slots.
    An activation that no edit names is never materialised.
    """

    def __init__(
        self, model: Decoder, kv: list[Tensor], packed: Packed, edits: Edits, everywhere: bool, depth: int
    ) -> None:
        super().__init__(model, model.centre(packed.embedded), packed.base)
        self._kv, self._packed, self._edits, self._everywhere, self._depth = kv, packed, edits, everywhere, depth
        self._ends, self.active = packed.ends[packed.branch_order], packed.active
        self._rows = packed.slots.argsort() if everywhere else self._ends
        # Users see a centred model's activations as transformers has them, so each row's lost mean is carried along.
        self._mean = packed.embedded[self._rows].mean(-1, keepdim=True) if model.centred and edits else None
        for name in "input", "resid.0":
            self._edit_stream(name)

    def runs(self, sublayer: Sublayer) -> bool:
        return 2 * sublayer.layer + (not isinstance(sublayer, Attention)) < self._depth

    def read(self, sublayer: Sublayer) -> Rows:
        if sublayer is self.model.layers[-1].mlp and not self._everywhere:  # nothing reads it but at the ends
            self.restart(self.residual()[self._packed.ends], self._packed.ends_base)
            self._rows = self._packed.branch_order
            self.active = None if self.active is None else self.active[self._packed.ends]
        return super().read(sublayer)

    def attend(self, attention: Attention, qkv: Rows) -> Tensor:
        packed, cache = self._packed, self._kv[attention.layer]
        q, kv = attention.heads(qkv, packed.angles)
        q, (k, v) = take(q, packed.queries), take(cache.index_copy_(0, packed.slots, kv), packed.keys).unbind(2)
        z = causal_attention(q, k, v, packed.visible, packed.prefix)[packed.group, packed.place]
        for head, name in self._edited_heads(attention, ".pattern"):
            shared, at = head // (q.shape[2] // k.shape[2]), (packed.group[self._rows], packed.place[self._rows])
            scores = q[:, :, head] @ k[:, :, shared].mT * q.shape[-1] ** -0.5
            pattern = scores.masked_fill(~packed.visible, -torch.inf).softmax(-1)[at]
            if (new := self._edits[name](pattern)) is not None:
                change = torch.zeros_like(scores).index_put(at, new - pattern) @ v[:, :, shared]
                z[:, head] = z[:, head].index_add(0, self._rows, change[at])
        return z.flatten(1)

    def write(self, sublayer: Sublayer, inner: Rows) -> Rows:
        is_mlp, mlp = not isinstance(sublayer, Attention), f"m{sublayer.layer}"
        if is_mlp and (edit := self._edits.get(f"{mlp}.neurons")):
            neurons = inner.values
            if (new := edit(neurons[self._rows])) is not None:
                inner = Rows(neurons.index_copy(0, self._rows, new))
        out, lost = super().write(sublayer, inner), None
        if self._mean is not None and sublayer.writer.mean is not None:
            lost = sublayer.writer.mean(Rows(inner.values[self._rows])).values
            self._mean = self._mean + lost

        if isinstance(sublayer, Attention):
            z = inner.stored
            self._edit({name: self._head_output(sublayer, z, head) for head, name in self._edited_heads(sublayer)})
        else:
            if mlp in self._edits:
                self._edit({mlp: out.values[self._rows] + (0 if lost is None else lost)})
            self._edit_stream(f"resid.{sublayer.layer + 1}")
        return out

    def finish(self) -> Tensor:
        return super().finish()[self._rows]

    def _edited_heads(self, attention: Attention, suffix: str = "") -> list[tuple[int, str]]:
        names = (f"a{attention.layer}.h{head}{suffix}" for head in range(attention.heads.queries) if self._edits)
        return [(head, name) for head, name in enumerate(names) if name in self._edits]

    def _head_output(self, attention: Attention, z: Tensor, head: int) -> Tensor:
        own = slice(head * attention.heads.head_dim, (head + 1) * attention.heads.head_dim)
        z, mean = z[:, own][self._rows], attention.writer.mean
        out = attention.outputs(z, slice(head, head + 1))[0]
        for _, a, b in self.factors(attention, writes=True):
            assert self.active is not None
            out = out + (z @ a[:, own].T * self.active[self._rows]) @ b.T
        return out if mean is None else out + z @ mean.weight[:, own].T

    def _edit_stream(self, name: str) -> None:
        if name in self._edits:
            self._edit({name: self.residual()[self._rows] + (0 if self._mean is None else self._mean)})

    def _edit(self, written: dict[str, Tensor]) -> None:
        """Show activations that are part of the residual stream to their edits, and add whatever those change."""
        changes = [new - old for name, old in written.items() if (new := self._edits[name](old)) is not None]
        if changes:
            change = functools.reduce(torch.add, changes)
            self._mean = None if self._mean is None else self._mean + change.mean(-1, keepdim=True)
            self.restart(self.residual().index_add(0, self._rows, self.model.centre(change)), self.base)
