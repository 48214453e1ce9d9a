"""The heads' three sums in Triton. A program takes q, k or v of a few groups at one token, through all steps."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cmc.kernels.differences_triton import first_with_base, load_values
from cmc.kernels.launch import COLUMNS, launch


@triton.jit(do_not_specialize=["base", "r", "dots", "first", "rows", "tokens"])
def reduce_heads_kernel(
    d_heads: tl.tensor, qkv: tl.tensor, base: tl.tensor, r: tl.tensor,
    summed: tl.tensor, dots: tl.tensor, d_qkv: tl.tensor, first: tl.tensor, rows: tl.tensor, tokens: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr,
    BLOCK_KV: tl.constexpr, BLOCK_GROUP: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    HEADS: tl.constexpr = KV_HEADS * GROUP
    WIDTH: tl.constexpr = (HEADS + 2 * KV_HEADS) * DIM
    token, part = tl.program_id(0).to(tl.int64), tl.program_id(2)  # q, k or v
    group = tl.program_id(1) * BLOCK_KV + tl.arange(0, BLOCK_KV)[:, None, None]
    member, column = tl.arange(0, BLOCK_GROUP)[None, :, None], tl.arange(0, BLOCK)[None, None, :]
    is_head = (group < KV_HEADS) & (member < GROUP)
    mask = is_head & (column < DIM)
    head = part * HEADS + group * GROUP + member
    shared = HEADS + (part - 1) * KV_HEADS + group  # a group has one key and one value
    projected = tl.where(part == 0, head, shared) * DIM + column
    total = tl.full([BLOCK_KV, BLOCK_GROUP, BLOCK], 0.0, tl.float32)
    row = token
    while row < rows:
        g = tl.load(d_heads + (row * 3 * HEADS + head) * DIM + column, mask, other=0.0)
        y, _ = load_values(qkv, base, first, row, projected, mask, WIDTH)
        total += g * tl.load(r + row)
        tl.store(dots + row * 3 * HEADS + head, tl.sum(g * y, 2, keep_dims=True), is_head)
        if part == 0:
            tl.store(d_qkv + row * WIDTH + projected, g, mask)
        else:
            at = d_qkv + row * WIDTH + shared * DIM + column
            tl.store(at, tl.sum(g, 1, keep_dims=True), (group < KV_HEADS) & (column < DIM))
        row += tokens
    tl.store(summed + (head.to(tl.int64) * tokens + token) * DIM + column, total, mask)


def reduce_heads(
    d_heads: Tensor, qkv: Tensor, base: Tensor | None, r: Tensor, steps: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    rows, projections, head_dim = qkv.shape
    heads, tokens = d_heads.shape[1] // 3, rows // steps
    kv_heads = (projections - heads) // 2
    assert d_heads.shape == (len(r), 3 * heads, head_dim) and len(r) == steps * tokens and heads % kv_heads == 0
    summed = d_heads.new_empty(3 * heads, tokens, head_dim, dtype=dtype)
    dots, d_qkv = d_heads.new_empty(rows, 3 * heads), torch.empty_like(qkv)
    block_group, block = triton.next_power_of_2(heads // kv_heads), triton.next_power_of_2(head_dim)
    block_kv = triton.cdiv(COLUMNS, block_group * block)
    grid = tokens, triton.cdiv(kv_heads, block_kv), 3
    args = d_heads, qkv, base, r, summed, dots, d_qkv, first_with_base(qkv, base), rows, tokens
    sizes = {"KV_HEADS": kv_heads, "GROUP": heads // kv_heads, "DIM": head_dim}
    launch(reduce_heads_kernel, grid, *args, fma=True, BLOCK_KV=block_kv, BLOCK_GROUP=block_group, BLOCK=block, **sizes)
    return summed, dots, d_qkv
