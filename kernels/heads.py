"""Everything that the backward pass needs from the heads' gradients. Tensors are contiguous."""

import torch
from torch import Tensor

from cmc.kernels.differences import add_base
from cmc.kernels.dispatch import twin


@twin
def reduce_heads(
    d_heads: Tensor, qkv: Tensor, base: Tensor | None, r: Tensor, steps: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """Three sums of g = d_heads, the gradient at each query head's q, k and v: float32 [rows, 3 * heads, head_dim].

    qkv [rows, heads + 2 kv_heads, head_dim] holds the projections y, in difference form, and r [rows] is
    1 / rms of their input. Rows are `steps` equal blocks of tokens. Returns

        over steps:     sum_k r_k g_k     [3 * heads, tokens, head_dim], in `dtype`
        over head_dim:  g . y             [rows, 3 * heads], in float32
        over a group:   the gradient at qkv, with its shape and dtype
    """
    heads, tokens = d_heads.shape[1] // 3, len(d_heads) // steps
    by_step = torch.bmm(r.view(steps, tokens, 1).permute(1, 2, 0), d_heads.view(steps, tokens, -1).transpose(0, 1))
    summed = by_step.view(tokens, 3 * heads, -1).transpose(0, 1).to(dtype).contiguous()
    y = add_base(qkv, base)
    d_q, d_kv = d_heads[:, :heads], torch.unflatten(d_heads[:, heads:], 1, (qkv.shape[1] - heads, -1))
    dots = [(d_q * y[:, :heads]).sum(-1), (d_kv * y[:, heads:, None]).sum(-1).flatten(1)]
    return summed, torch.cat(dots, dim=1), torch.cat([d_q, d_kv.sum(2)], dim=1).to(qkv.dtype)
