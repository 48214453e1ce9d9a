"""What the Triton launchers share.

In a kernel, upper-case arguments are fixed at compile time. They follow from the model (and, in
a circuit, from how many heads run), so that new
counts of rows, tokens or sources compile nothing; a known width also proves each row's alignment,
which allows 16-byte loads. Indices are widened to 64 bits before they meet a stride. Whatever grows with
the batch lies on the grid's first axis, because the others end at 65,535.
"""

from typing import Any

import triton
from torch import Tensor

# Columns for a program of four warps: 16 bytes of half precision for each thread.
COLUMNS = 1024


def launch(kernel: Any, grid: tuple[int, ...], *args: object, fma: bool = False, **options: Any) -> None:
    """Run a kernel. Kernels take no strides, so every tensor must be contiguous.

    Fused multiply-add is off unless asked for. In f(row) - f(base) it would round only one of the two
    terms, and equal rows would no longer give exactly zero.
    """
    assert all(arg.is_contiguous() for arg in args if isinstance(arg, Tensor)), "tensors must be contiguous"
    kernel[grid](*args, enable_fp_fusion=fma, **options)


def launch_rows(kernel: Any, rows: int, width: int, *args: object, **options: Any) -> None:
    """Run a kernel with one program for each row and block of columns."""
    launch(kernel, (rows, triton.cdiv(width, COLUMNS)), *args, WIDTH=width, BLOCK=COLUMNS, **options)
