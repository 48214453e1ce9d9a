"""Matrix products in the weights' dtype, by the fastest route on this hardware."""

import functools
import math

import torch
from torch import Tensor

_UPCAST_COLUMNS = 4096  # bounds the float32 copy of a half-precision weight
_FEW_ROWS = 32  # up to here oneDNN beats the default float32 path on AVX2 too
_MANY_ROWS, _MANY_COLUMNS = 512, 2048
_NARROWEST, _WIDEST, _WIDEST_WITH_MANY_ROWS = 128, 256, 640  # a strip's columns


@functools.cache
def is_native(device_type: str, dtype: torch.dtype) -> bool:
    """Whether the hardware multiplies in `dtype`. Where a CPU does not, PyTorch is 8 to 150 times slower."""
    if device_type != "cpu" or dtype == torch.float32:
        return True
    features = torch.cpu.get_capabilities()
    needed = ("avx512_bf16", "amx_bf16") if dtype == torch.bfloat16 else ("amx_fp16",)
    return torch.backends.mkldnn.is_available() and any(features.get(name) for name in needed)


def matmul(x: Tensor, weight: Tensor) -> Tensor:
    """x [rows, a] @ weight [a, b], both of one dtype; the weight may be a transposed view.

    A CPU without half-precision units multiplies the same rounded operands in float32 and rounds the
    result, which is what those units compute.
    """
    if not is_native(x.device.type, x.dtype):
        out, wide = x.new_empty(len(x), weight.shape[1]), x.float()
        for part, columns in zip(out.split(_UPCAST_COLUMNS, 1), weight.split(_UPCAST_COLUMNS, 1), strict=True):
            part.copy_(matmul(wide, columns.float()))
        return out
    return _cpu_float32(x, weight) if x.device.type == "cpu" and x.dtype == torch.float32 else x @ weight


def _cpu_float32(x: Tensor, weight: Tensor) -> Tensor:
    gapless = weight.is_contiguous() or weight.T.is_contiguous()  # with gaps, oneDNN is over 100 times slower
    vectors = _onednn_vectors() if gapless else None
    if vectors == "AVX512":
        return _onednn(x, weight)
    if vectors == "AVX2" and len(x) <= _FEW_ROWS:  # it repacks its second operand, so that should be the small one
        return _onednn(x, weight) if weight.is_contiguous() else _onednn(weight.T, x.contiguous().T).T.contiguous()
    if (count := _strips(len(x), weight.shape[1])) > 1:
        strips = torch.unflatten(weight, 1, (count, -1)).transpose(0, 1)
        return torch.bmm(x.expand(count, -1, -1), strips).transpose(0, 1).flatten(1)
    return x @ weight


def _onednn_vectors() -> str | None:
    return torch.backends.cpu.get_cpu_capability() if torch.backends.mkldnn.is_available() else None


def _onednn(a: Tensor, b: Tensor) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(a, b.T, None, "none", [], "")
    return product


def _strips(rows: int, columns: int) -> int:
    """How many equal strips of columns to deal out among the threads.

    MKL shares a flat product out badly: with 100 rows, it is a third slower than when each thread has its own strips.
    """
    threads = torch.get_num_threads()
    if threads == 1 or not torch.backends.mkl.is_available() or (rows > _MANY_ROWS and columns < _MANY_COLUMNS):
        return 1
    widest = _WIDEST if rows <= _MANY_ROWS else _WIDEST_WITH_MANY_ROWS
    counts = range(threads * math.ceil(columns / widest / threads), columns // _NARROWEST + 1, threads)
    return next((count for count in counts if columns % count == 0), 1)


def operand_dtype(weight: Tensor) -> torch.dtype:
    """The dtype for the small per-head products and the edge product: the weight's, if that is fast here."""
    return weight.dtype if is_native(weight.device.type, weight.dtype) else torch.float32
