"""Difference form, which keeps half-precision products accurate on nearly equal rows.

Scores rest on small differences between activations, and half precision rounds those away. So a row
that is close to another goes through a product as its difference from that *base* row:

    W x = W x_base + W (x - x_base)

The base's rounding is then common to both rows and cancels, and no product is added.

`base` is an int64 tensor with one entry for each of the LAST `base.numel()` rows: the index of its base,
always one of the rows before those. `None` means that every row stands for itself. A 2-D `base` says
more: the rows are equal blocks, and each later one has the first as its base, row for row.
"""

import torch
from torch import Tensor

from cmc.kernels.dispatch import twin


def subtract_base(x: Tensor, base: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Float32 values to difference form in `dtype`."""
    if base is None:
        return x.to(dtype)
    first = len(x) - base.numel()
    out = torch.empty_like(x, dtype=dtype)
    out[:first] = x[:first]
    later, bases = _beside_bases(x, base)
    torch.sub(later, bases, out=out[first:].view_as(later))
    return out


def add_base(y: Tensor, base: Tensor | None) -> Tensor:
    """Difference form to float32 values. With nothing to do, this returns `y` itself."""
    if base is None:
        return y.float()
    out = y.to(torch.float32, copy=True)
    Tensor.add_(*_beside_bases(out, base))
    return out


def _beside_bases(x: Tensor, base: Tensor) -> tuple[Tensor, Tensor]:
    """A view of the rows that have a base, and their bases. Blocks need no gathering."""
    later = x[len(x) - base.numel() :]
    if base.ndim == 2:
        return torch.unflatten(later, 0, base.shape), x[: base.shape[1]]
    return later, x.index_select(0, base)


@twin
def to_differences(x: Tensor, base: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`subtract_base` for a contiguous [rows, width] operand that no other kernel produces."""
    return subtract_base(x, base, dtype)
