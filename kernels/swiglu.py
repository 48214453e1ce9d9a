"""SwiGLU, forward and backward. `gate_up` is contiguous [rows, 2 * inner], in difference form."""

import torch
from torch import Tensor
from torch.nn.functional import silu

from cmc.kernels.differences import add_base, subtract_base
from cmc.kernels.dispatch import twin


@twin
def swiglu(gate_up: Tensor, base: Tensor | None) -> Tensor:
    """silu(gate) * up: [rows, inner], in the same form and dtype as the input."""
    gate, up = add_base(gate_up, base).chunk(2, dim=-1)
    return subtract_base(silu(gate).mul_(up), base, gate_up.dtype)


@twin
def swiglu_backward(d_out: Tensor, gate_up: Tensor, base: Tensor | None) -> Tensor:
    """d_gate = d_out * up * silu'(gate);  d_up = d_out * silu(gate). Gradients are never differences."""
    gate, up = add_base(gate_up, base).chunk(2, dim=-1)
    d_gate_up = torch.empty_like(gate_up, dtype=torch.float32)
    d_gate, d_up = d_gate_up.chunk(2, dim=-1)
    torch.ops.aten.silu_backward.grad_input(torch.mul(d_out, up, out=d_gate), gate, grad_input=d_gate)
    torch.ops.aten.silu.out(gate, out=d_up).mul_(d_out)
    return d_gate_up.to(d_out.dtype)
