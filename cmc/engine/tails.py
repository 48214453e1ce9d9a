"""Prompts that are run once, so that their last few tokens can be run many times, with gradients.

Layers before the first that is trained never run again. So what is kept of a prompt is its *tail*'s residual stream at
that layer, and the keys and values of the tokens before the tail from that layer on.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from cmc.engine.pairs import Side
from cmc.models.attention import causal_attention
from cmc.models.cache import Branch, Cache
from cmc.models.decoder import Attention, Decoder, Stream, Sublayer
from cmc.models.isolation import isolated
from cmc.models.rows import Rows


class Tail(NamedTuple):
    """On the CPU."""

    past: Tensor  # in float16, which halves the disk that they take: [layers, tokens before, 2, kv_heads, head_dim]
    residual: Tensor  # [tail, width]


@isolated
def tails(model: Decoder, prompts: Sequence[Sequence[int]], length: int, layer: int, memory: int) -> list[Tail]:
    """The tail is each prompt's last `length` tokens."""
    cache, name, kept = Cache(model, memory, depth=2 * model.config.layers - 1), f"resid.{layer}", []
    for batch in cache.batches([prompt[:-length] for prompt in prompts], list(map(len, prompts))):
        paths = cache.paths([prompts[n][:-length] for n in batch])
        branches = [[Branch(prompts[n][-length:], path)] for n, path in zip(batch, paths, strict=True)]
        residuals = cache.read(branches, [name], everywhere=True, alone=True)[0][name].cpu().split(length)
        for path, residual in zip(paths, residuals, strict=True):
            kept.append(Tail(torch.stack([kv[list(path)] for kv in cache.kv[layer:]]).half().cpu(), residual))
    return kept


class TailStream(Stream):
    """The model's activated adapter acts on every row. The final hidden states are [prompts * tail, width]."""

    def __init__(self, model: Decoder, batch: Sequence[Tail]) -> None:
        device, length = model.device, len(batch[0].residual)
        super().__init__(model, torch.cat([each.residual for each in batch]).to(device))
        self.active = torch.ones(len(batch) * length, 1, device=device)
        self._batch, self._first = batch, model.config.layers - len(batch[0].past)
        before = torch.tensor([each.past.shape[1] for each in batch], device=device)[:, None]
        sees_past = (torch.arange(int(before.max()), device=device) < before)[:, None].expand(-1, length, -1)
        sees_tail = torch.ones(len(batch), length, length, dtype=torch.bool, device=device).tril()
        self._side = Side(
            model.angles(before + torch.arange(length, device=device)), torch.cat([sees_past, sees_tail], 2)
        )

    def runs(self, sublayer: Sublayer) -> bool:
        return sublayer.layer >= self._first

    def attend(self, attention: Attention, qkv: Rows) -> Tensor:
        past = pad_sequence([each.past[attention.layer - self._first] for each in self._batch], batch_first=True)
        inputs = self._side.inputs(attention.heads, qkv, past.to(self.model.device).float())
        return causal_attention(*inputs).flatten(0, 1).flatten(1)
