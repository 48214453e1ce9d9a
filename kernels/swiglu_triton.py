"""SwiGLU in Triton. `WIDTH` is the inner width: a row of `gate_up` is twice as long."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cmc.kernels.differences_triton import first_with_base, load_values
from cmc.kernels.launch import launch_rows


@triton.jit(do_not_specialize=["base", "first"])
def swiglu_kernel(
    gate_up: tl.tensor, base: tl.tensor, out: tl.tensor,
    first: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = columns < WIDTH
    gate, gate_base = load_values(gate_up, base, first, row, columns, mask, 2 * WIDTH)
    up, up_base = load_values(gate_up + WIDTH, base, first, row, columns, mask, 2 * WIDTH)
    difference = gate * tl.sigmoid(gate) * up - gate_base * tl.sigmoid(gate_base) * up_base
    tl.store(out + row * WIDTH + columns, difference, mask)


def swiglu(gate_up: Tensor, base: Tensor | None) -> Tensor:
    rows, inner = len(gate_up), gate_up.shape[1] // 2
    assert gate_up.shape == (rows, 2 * inner)
    out = gate_up.new_empty(rows, inner)
    launch_rows(swiglu_kernel, rows, inner, gate_up, base, out, first_with_base(gate_up, base))
    return out


@triton.jit(do_not_specialize=["base", "first"])
def swiglu_backward_kernel(
    d_out: tl.tensor, gate_up: tl.tensor, base: tl.tensor, d_gate_up: tl.tensor,
    first: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = columns < WIDTH
    d_value = tl.load(d_out + row * WIDTH + columns, mask, other=0.0).to(tl.float32)
    gate, _ = load_values(gate_up, base, first, row, columns, mask, 2 * WIDTH)
    up, _ = load_values(gate_up + WIDTH, base, first, row, columns, mask, 2 * WIDTH)
    sigmoid = tl.sigmoid(gate)
    d_gate = d_gate_up + row * (2 * WIDTH) + columns
    tl.store(d_gate, d_value * up * sigmoid * (1 + gate * (1 - sigmoid)), mask)
    tl.store(d_gate + WIDTH, d_value * gate * sigmoid, mask)


def swiglu_backward(d_out: Tensor, gate_up: Tensor, base: Tensor | None) -> Tensor:
    rows, inner = d_out.shape
    assert gate_up.shape == (rows, 2 * inner)
    d_gate_up = torch.empty_like(gate_up, dtype=d_out.dtype)
    args = d_out, gate_up, base, d_gate_up, first_with_base(gate_up, base)
    launch_rows(swiglu_backward_kernel, rows, inner, *args)
    return d_gate_up
