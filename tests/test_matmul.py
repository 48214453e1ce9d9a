"""Every route of a float32 product on a CPU gives the product."""

import random

import pytest
import torch

from cmc.kernels.matmul import matmul

LAYOUTS = {
    "plain": lambda a, b: torch.randn(a, b),
    "transposed": lambda a, b: torch.randn(b, a).T,
    "with gaps": lambda a, b: torch.randn(b, 2 * a)[:, :a].T,
}


@pytest.mark.parametrize("vectors", [None, *["AVX2", "AVX512"] * torch.backends.mkldnn.is_available()])
@pytest.mark.parametrize("threads", [1, 2, 3, 16])
def test_any_shape_and_layout(vectors, threads, monkeypatch):
    monkeypatch.setattr("cmc.kernels.matmul._onednn_vectors", lambda: vectors)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    rng = random.Random(threads)
    torch.manual_seed(0)
    for _ in range(60):
        rows, inner, columns = rng.choice([1, 5, 33, 600]), rng.choice([1, 24]), rng.choice([1, 97, 960, 1031, 8192])
        x, weight = (rng.choice(list(LAYOUTS.values()))(*shape) for shape in ((rows, inner), (inner, columns)))
        product = matmul(x, weight)
        assert product.is_contiguous()
        rounding = inner * torch.finfo().eps * (x.abs() @ weight.abs())  # the bound on any order of summing
        assert ((product - x.double() @ weight.double()).abs() <= rounding).all()
