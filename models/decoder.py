"""The one decoder, for every family. Start reading at `Decoder.forward`.

Only matrix products run in the model's dtype. The residual stream, norms, biases and attention are float32.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, rms_norm

from cmc.models.activated import Activated, Factors
from cmc.models.config import Config
from cmc.models.isolation import isolated
from cmc.models.ops import Activation, Heads, Linear, Norm, Normed
from cmc.models.rows import Rows


@dataclass(frozen=True, eq=False, repr=False)
class Sublayer:
    """Reads the residual stream through a norm and a projection, and writes to it through another projection."""

    layer: int
    norm: Norm
    reader: Linear
    writer: Linear


@dataclass(frozen=True, eq=False, repr=False)
class Attention(Sublayer):
    heads: Heads

    def outputs(self, z: Tensor, heads: Tensor | slice = slice(None), out: Tensor | None = None) -> Tensor:
        """What these heads write, [heads, rows, width], from their z [rows, heads * head_dim]. The bias is no head's.

        The product is in z's dtype. Half precision suits a difference of z, but not z itself.
        """
        weights = torch.unflatten(self.writer.weight.T, 0, (-1, self.heads.head_dim))
        weights = weights[heads] if isinstance(heads, slice) else weights.index_select(0, heads)
        by_head = torch.unflatten(z, 1, weights.shape[:2]).transpose(0, 1).contiguous()
        return torch.bmm(by_head, weights.to(z.dtype), out=out)


@dataclass(frozen=True, eq=False, repr=False)
class MLP(Sublayer):
    activation: Activation


class Layer(NamedTuple):
    attention: Attention
    mlp: MLP


@dataclass(frozen=True, eq=False, repr=False)
class Decoder:
    config: Config
    embedding: Tensor  # [vocabulary, width]
    layers: Sequence[Layer]
    final_norm: Norm
    unembedding: Tensor  # [vocabulary, width]
    final_bias: Tensor | None = None
    position_embedding: Tensor | None = None  # [positions, width], if they are learned
    centred: bool = False  # whether the stream is kept at a mean of zero, which makes each RMSNorm a LayerNorm
    activated: Activated | None = None  # an adapter that acts on some tokens only

    def forward(self, stream: "Stream") -> Tensor:
        """Carry a stream through the layers, and return its final hidden states. Autograd flows through.

        This is the only loop over layers that runs forward. Generation, attribution, patching and steering each pass
        their own kind of `Stream`, which says where keys come from, and what is kept, replaced or skipped.
        """
        for attention, mlp in self.layers:
            if stream.runs(attention):
                qkv = stream.read(attention)
                z = stream.attend(attention, qkv)
                stream.write(attention, Rows(z))
            if stream.runs(mlp):
                neurons = mlp.activation(stream.read(mlp))
                stream.write(mlp, neurons)
        return stream.finish()

    @property
    def device(self) -> torch.device:
        return self.embedding.device

    @property
    def dtype(self) -> torch.dtype:
        return self.embedding.dtype

    def embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        x = self.embedding[tokens].float()
        return x if self.position_embedding is None else x + self.position_embedding[positions]

    def centre(self, x: Tensor) -> Tensor:
        """What the stream holds of a vector that is added to it."""
        return x - x.mean(-1, keepdim=True) if self.centred else x

    def angles(self, positions: Tensor) -> Tensor:
        """RoPE's cosines and sines at these positions: [positions, 2, head_dim / 2]."""
        angles = positions.flatten()[:, None] * self._frequencies
        return torch.stack([angles.cos(), angles.sin()], dim=1)

    @cached_property
    def _frequencies(self) -> Tensor:
        frequencies = self.config.frequencies or [0] * (self.config.head_dim // 2)
        return torch.tensor(frequencies, dtype=torch.float32, device=self.device)

    def hidden(self, residual: Tensor) -> Tensor:
        """The final norm of any residual stream [rows, width], as if the layers after it wrote nothing."""
        return Stream(self, self.centre(residual).contiguous()).finish()

    @isolated
    def logits(self, hidden: Tensor, tokens: Tensor | None = None) -> Tensor:
        """Float32 logits from final hidden states [rows, width]. A few chosen `tokens` are never rounded."""
        if tokens is not None:
            return hidden @ self.unembedding[tokens].float().T
        return Linear(self.unembedding)(Rows(hidden)).values

    @isolated
    def contributions(self, tokens: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Run one prompt. Returns what `input` and then each layer's heads and MLP write, and the final hidden states.

        They are [sources, tokens, width] and [tokens, width].
        """
        from cmc.models.activations import contributions  # which is built on this module

        return contributions(self, tokens)


class Stream:
    """The residual stream of a batch of rows, x [rows, width], on its way through `Decoder.forward`.

    `base` says which rows are close to which (see `Rows`). A subclass gives `attend`, and may extend any other step.
    """

    normed: Normed  # what the latest norm read
    active: Tensor | None = None  # [rows, 1]: 1 where the model's activated adapter acts

    def __init__(self, model: Decoder, x: Tensor, base: Tensor | None = None) -> None:
        self.model = model
        self.restart(x, base)

    def restart(self, x: Tensor, base: Tensor | None) -> None:
        """Go on from these rows: fewer, more or edited ones."""
        self._x, self.base = x, base
        self._update: Rows | None = None  # the last sublayer's output, which the next norm's kernel adds

    def residual(self) -> Tensor:
        return self._x if self._update is None else self._x + self._update.values

    def runs(self, sublayer: Sublayer) -> bool:
        return True

    def read(self, sublayer: Sublayer) -> Rows:
        projected = sublayer.reader(self._norm(sublayer.norm, self.model.dtype))
        if factors := self.factors(sublayer, writes=False):
            x = rms_norm(self.normed.x, self.normed.x.shape[1:], sublayer.norm.gain, sublayer.norm.eps)
            return self._adapted(projected, x, factors)
        return projected

    def attend(self, attention: Attention, qkv: Rows) -> Tensor:
        """The heads' z, [rows, heads * head_dim]. Only a subclass knows the rows' positions, and what each may see."""
        raise NotImplementedError

    def write(self, sublayer: Sublayer, inner: Rows) -> Rows:
        """Add the sublayer's output to the stream, and return it. `inner` is the heads' z, or the neurons."""
        self._update = sublayer.writer(inner.operand(self.base, self.model.dtype))
        if factors := self.factors(sublayer, writes=True):
            self._update = self._adapted(self._update, inner.values, factors).operand(self.base, torch.float32)
        return self._update

    def factors(self, sublayer: Sublayer, writes: bool) -> list[Factors]:
        adapter = self.model.activated
        return (
            adapter.at(sublayer.layer, isinstance(sublayer, MLP), writes) if adapter and self.active is not None else []
        )

    def finish(self) -> Tensor:
        return self._norm(self.model.final_norm, torch.float32)._replace(bias=self.model.final_bias).values

    def _adapted(self, out: Rows, x: Tensor, factors: list[Factors]) -> Rows:
        assert self.active is not None
        values = out.values
        for where, a, b in factors:
            values = values + pad(
                (x @ a.T * self.active) @ b.T, (where.outputs.start, values.shape[1] - where.outputs.stop)
            )
        return Rows(values)

    def _norm(self, norm: Norm, dtype: torch.dtype) -> Rows:
        out, self.normed = norm(self._x, self._update, self.base, dtype)
        self._x, self._update = self.normed.x, None
        return out
