"""Difference form in Triton. Rows from `first` on have a base, and a missing base reads as zeros."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cmc.kernels.launch import launch_rows


def first_with_base(x: Tensor, base: Tensor | None) -> int:
    """The index of the first row of `x` that has a base."""
    return len(x) if base is None else len(x) - base.numel()


@triton.jit
def load_with_base(
    x: tl.tensor, base: tl.tensor, first: tl.tensor, row: tl.tensor, columns: tl.tensor, mask: tl.tensor,
    STRIDE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A row and its base as they are stored, in float32."""
    stored = tl.load(x + row * STRIDE + columns, mask, other=0.0).to(tl.float32)
    if base is None:
        stored_base = tl.full(stored.shape, 0.0, tl.float32)
    else:
        base_row = tl.load(base + (row - first), row >= first, other=0)
        base_mask = tl.where(row >= first, mask, False)  # the interpreter cannot `&` a scalar with a block
        stored_base = tl.load(x + base_row * STRIDE + columns, base_mask, other=0.0)
    return stored, stored_base.to(tl.float32)


@triton.jit
def load_values(
    x: tl.tensor, base: tl.tensor, first: tl.tensor, row: tl.tensor, columns: tl.tensor, mask: tl.tensor,
    STRIDE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The float32 values of a row and of its base, from `x` in difference form."""
    difference, value_base = load_with_base(x, base, first, row, columns, mask, STRIDE)
    return difference + value_base, value_base


@triton.jit(do_not_specialize=["base", "first"])
def to_differences_kernel(
    x: tl.tensor, base: tl.tensor, out: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = columns < WIDTH
    value, value_base = load_with_base(x, base, first, row, columns, mask, WIDTH)
    tl.store(out + row * WIDTH + columns, value - value_base, mask)


def to_differences(x: Tensor, base: Tensor | None, dtype: torch.dtype) -> Tensor:
    rows, width = x.shape
    out = x.new_empty(x.shape, dtype=dtype)
    launch_rows(to_differences_kernel, rows, width, x, base, out, first_with_base(x, base))
    return out
