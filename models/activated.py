"""Activated LoRA (arXiv 2504.12397): an adapter that acts only from a prompt's last *invocation* on.

Earlier tokens run through the base model, so it cannot be merged into the weights.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from cmc.models.config import Config


class Projection(NamedTuple):
    """Where one of transformers' linear modules lies in the decoder."""

    layer: int
    is_mlp: bool
    writes: bool  # to the residual stream. Otherwise it reads it, as these outputs of the sublayer's reader.
    outputs: slice
    inputs: int


def projections(config: Config) -> dict[str, Projection]:
    """By module name, which Llama's relatives share. GPT-2 has none."""
    q, kv, inner, width = config.heads * config.head_dim, config.kv_heads * config.head_dim, config.inner, config.width
    modules = {
        "self_attn.q_proj": (False, False, slice(0, q), width),
        "self_attn.k_proj": (False, False, slice(q, q + kv), width),
        "self_attn.v_proj": (False, False, slice(q + kv, q + 2 * kv), width),
        "self_attn.o_proj": (False, True, slice(0, width), q),
        "mlp.gate_proj": (True, False, slice(0, inner), width),
        "mlp.up_proj": (True, False, slice(inner, 2 * inner), width),
        "mlp.down_proj": (True, True, slice(0, width), inner),
    }
    layers = range(config.layers if config.gated else 0)
    return {f"model.layers.{n}.{name}": Projection(n, *where) for n in layers for name, where in modules.items()}


class Factors(NamedTuple):
    """The projection's output gains B A x. Both are float32, and B includes the adapter's scale."""

    where: Projection
    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]


@dataclass(frozen=True, eq=False)
class Activated:
    invocation: Sequence[int]
    factors: Mapping[str, Factors]  # by module name

    def at(self, layer: int, is_mlp: bool, writes: bool) -> list[Factors]:
        return [each for each in self.factors.values() if each.where[:3] == (layer, is_mlp, writes)]

    def start(self, tokens: Sequence[int]) -> int:
        """The first token that it acts on, or their number if there is none."""
        wanted = list(self.invocation)
        found = (at for at in reversed(range(len(tokens))) if list(tokens[at : at + len(wanted)]) == wanted)
        return next(found, len(tokens))
