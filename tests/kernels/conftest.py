"""This folder needs CUDA or Triton's interpreter. With neither, tests/test_triton.py runs it."""

import pytest
import torch

from cmc.kernels.dispatch import uses_triton

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")

collect_ignore_glob = [] if uses_triton(DEVICE) else ["test_*.py"]


@pytest.fixture
def device() -> torch.device:
    """A device on which every twin is sent to its kernel."""
    if not uses_triton(DEVICE):  # a file named on the command line is collected regardless
        pytest.skip("needs CUDA or TRITON_INTERPRET=1")
    return DEVICE
