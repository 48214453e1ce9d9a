"""Residual add with RMSNorm in Triton. A program holds a whole row in registers."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from cmc.kernels.differences_triton import first_with_base, load_values, load_with_base
from cmc.kernels.launch import launch


def _launch_whole_rows(kernel: Any, rows: int, width: int, *args: object) -> None:
    """One program for each row, with eight columns for each thread, up to 16 warps."""
    block = triton.next_power_of_2(width)
    launch(kernel, (rows,), *args, WIDTH=width, BLOCK=block, num_warps=min(max(block // 256, 1), 16))


@triton.jit(do_not_specialize=["base", "first"])
def add_rmsnorm_kernel(
    x: tl.tensor, update: tl.tensor, gain: tl.tensor, base: tl.tensor,
    x_out: tl.tensor, normed: tl.tensor, r: tl.tensor,
    first: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    mask = columns < WIDTH
    scale = tl.load(gain + columns, mask, other=0.0)
    # The base is normed again here: its own program may not have run yet.
    value, value_base = load_with_base(x, base, first, row, columns, mask, WIDTH)
    if update is not None:
        added, added_base = load_values(update, base, first, row, columns, mask, WIDTH)
        value += added
        value_base += added_base
        tl.store(x_out + row * WIDTH + columns, value, mask)
    # One reduction for both rows, so that the compiler cannot sum them in different orders.
    both = tl.join(value, value_base)
    r_row, r_base = tl.split(tl.rsqrt(tl.sum(both * both, 0) / WIDTH + eps))
    r_base = tl.where(row >= first, r_base, 0.0)
    tl.store(normed + row * WIDTH + columns, value * r_row * scale - value_base * r_base * scale, mask)
    tl.store(r + row, r_row)


def add_rmsnorm(
    x: Tensor, update: Tensor | None, gain: Tensor, base: Tensor | None, eps: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    rows, width = x.shape
    assert gain.shape == (width,) and (update is None or update.shape == x.shape)
    x_out = x if update is None else torch.empty_like(x)
    normed, r = torch.empty_like(x, dtype=dtype), x.new_empty(rows)
    args = x, update, gain, base, x_out, normed, r, first_with_base(x, base), eps
    _launch_whole_rows(add_rmsnorm_kernel, rows, width, *args)
    return x_out, normed, r


@triton.jit(do_not_specialize=["r", "rows", "tokens"])
def add_rmsnorm_backward_kernel(
    d_normed: tl.tensor, d_x: tl.tensor, x: tl.tensor, r: tl.tensor, gain: tl.tensor,
    d_x_half: tl.tensor, summed: tl.tensor,
    rows: tl.tensor, tokens: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    mask = columns < WIDTH
    scale = tl.load(gain + columns, mask, other=0.0)
    total = tl.full([BLOCK], 0.0, tl.float32)
    row = token
    while row < rows:  # Triton 3.6 cannot interpret a `for` with a run-time bound
        at = row * WIDTH + columns
        g = tl.load(d_normed + at, mask, other=0.0).to(tl.float32) * scale
        value = tl.load(x + at, mask, other=0.0)
        d_value = tl.load(d_x + at, mask, other=0.0)
        r_row = tl.load(r + row)
        branch = (g - value * (tl.sum(g * value, 0) * (r_row * r_row) / WIDTH)) * r_row
        total += branch
        d_value += branch
        tl.store(d_x + at, d_value, mask)
        if d_x_half is not None:
            tl.store(d_x_half + at, d_value, mask)
        row += tokens
    tl.store(summed + token * WIDTH + columns, total, mask)


def add_rmsnorm_backward(
    d_normed: Tensor, d_x: Tensor, x: Tensor, r: Tensor, gain: Tensor, steps: int
) -> tuple[Tensor, Tensor]:
    rows, width = x.shape
    assert d_normed.shape == d_x.shape == x.shape == (len(r), len(gain)) and rows % steps == 0
    tokens = rows // steps
    d_x_half = None if d_normed.dtype == d_x.dtype else torch.empty_like(d_normed)
    summed = x.new_empty(tokens, width)
    args = d_normed, d_x, x, r, gain, d_x_half, summed, rows, tokens
    _launch_whole_rows(add_rmsnorm_backward_kernel, tokens, width, *args)
    return d_x if d_x_half is None else d_x_half, summed
