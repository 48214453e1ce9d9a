"""What attribution explains: a number read from the final hidden state at a prompt's last position, or its last few."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from cmc.errors import InputError
from cmc.models.decoder import Decoder
from cmc.models.isolation import isolated

_LOGIT_ROWS = 128  # bounds the [rows, vocabulary] tensors
_NODES = (1, 8, 64)  # of the quadrature for a secant, tried in turn. One is exact for a linear metric.
_MOST_MISSED = 0.02  # of how far the metric moves along the line, up and down together

# From a run's logits and the clean run's, both [rows, vocabulary], and each row's pair index, to [rows].
LogitFunction = Callable[[Tensor, Tensor, Tensor], Tensor]


class Metric(Protocol):
    def __call__(self, hidden: Tensor, pairs: Tensor, clean: Tensor) -> Tensor:
        """From hidden states [..., batch, width] to [..., batch].

        `pairs` [batch] are the pairs' indices, and `clean` [batch, width] their clean runs' hidden states. If pairs
        `read` several positions, the states of as many last slots as any of the batch reads lie side by side.
        """


def gradient_of(metric: Metric, hidden: Tensor, pairs: Tensor, clean: Tensor) -> Tensor:
    """The metric's gradient at hidden states [points, batch, width]."""
    hidden = hidden.clone().requires_grad_()
    return torch.autograd.grad(metric(hidden, pairs, clean).sum(), hidden)[0]


def secant_of(metric: Metric, ends: Tensor, pairs: Tensor, clean: Tensor) -> Tensor:
    """The mean gradient on the line between the two `ends` [2, batch, width], by Gauss-Legendre: [1, batch, width].

    Its product with their difference is the metric's. A metric with a kink converges slowly, so the little that the
    last rule still misses of that is added along the line.
    """
    values = metric(ends, pairs, clean).detach()
    change, gap = ends[1] - ends[0], values[1] - values[0]
    for count in _NODES:
        rule = torch.tensor(np.stack(np.polynomial.legendre.leggauss(count), 1) / 2).to(ends)
        mean, travelled = torch.zeros_like(change), torch.zeros_like(gap)
        for part in rule.split(max(1, _LOGIT_ROWS // len(pairs))):
            nodes, weights = part.T[:, :, None, None]
            terms = weights * gradient_of(metric, ends[0] + (nodes + 0.5) * change, pairs, clean)
            mean += terms.sum(0)
            travelled += (terms * change).sum(-1).abs().sum(0)
        missed, rounding = gap - (mean * change).sum(-1), 1e-6 * (mean * ends).abs().sum((0, 2))
        if not (unconverged := missed.abs() > 1e-4 * gap.abs() + rounding).any():
            break
    if (missed.abs() > _MOST_MISSED * travelled + rounding + 1e-5 * (1 + values.abs().amax(0))).any():
        raise InputError(
            "The metric's gradient does not add up to its change from corrupt to clean, so it has a jump, a detached "
            "part, or a step too steep to integrate. Use a smoother metric, such as a logit difference."
        )
    along = torch.where(unconverged, missed / change.square().sum(-1), 0.0)
    return (mean + along[:, None] * change)[None]


class LogitDifference:
    """The mean logit of the `high` tokens less that of the `low` tokens. A repeated token counts again.

    Give one (high, low) for all pairs, or one for each pair. It is linear in the hidden state, so it is one
    vector and needs no product with the vocabulary.
    """

    @isolated
    def __init__(self, model: Decoder, targets: Sequence[tuple[Sequence[int], Sequence[int]]]) -> None:
        def mean(tokens: Sequence[int]) -> Tensor:
            return model.unembedding[list(tokens)].float().mean(0)

        self.directions = torch.stack([mean(high) - mean(low) for high, low in targets])

    def __call__(self, hidden: Tensor, pairs: Tensor | None = None, clean: Tensor | None = None) -> Tensor:
        shared = pairs is None or len(self.directions) == 1
        return (hidden * (self.directions if shared else self.directions[pairs])).sum(-1)


class _CopyInferenceTensors(TorchFunctionMode):
    """A metric may use tensors that its author made in inference mode, which autograd cannot keep."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def usable(value: Any) -> Any:
            if type(value) in (list, tuple):
                return type(value)(map(usable, value))
            return value.clone() if isinstance(value, Tensor) and value.is_inference() else value

        return func(*usable(args), **{name: usable(value) for name, value in (kwargs or {}).items()})


class OfLogits:
    """Any differentiable function of the logits. They are float32, whatever the model's dtype."""

    @isolated
    def __init__(self, model: Decoder, function: LogitFunction) -> None:
        self._unembedding, self.function = model.unembedding.float().T, function

    def __call__(self, hidden: Tensor, pairs: Tensor, clean: Tensor) -> Tensor:
        rows, clean_logits, values = hidden.flatten(0, -2), clean @ self._unembedding, []
        for at in torch.arange(len(rows), device=rows.device).split(_LOGIT_ROWS):
            column = at % len(pairs)
            logits = rows[at] @ self._unembedding
            with _CopyInferenceTensors():
                value = self.function(logits, clean_logits[column], pairs[column])
            if not isinstance(value, Tensor) or value.shape != at.shape or value.requires_grad < logits.requires_grad:
                raise InputError(
                    "The metric must return a tensor with one value for each row of the logits, and be "
                    "differentiable. Do not average over rows, or use .item(), .detach() or argmax."
                )
            values.append(value.float())
        return torch.cat(values).view(hidden.shape[:-1])


class LogProbability:
    """Of each pair's whole answer. The pair ends with all of the answer's tokens but the last, and reads as many."""

    @isolated
    def __init__(self, model: Decoder, answers: Sequence[Sequence[int]]) -> None:
        self._width, self._longest = model.config.width, max(map(len, answers))
        padded = [[-1] * (self._longest - len(answer)) + list(answer) for answer in answers]
        tokens = torch.tensor(padded).flatten().to(model.device)

        def of_token(logits: Tensor, clean: Tensor, places: Tensor) -> Tensor:
            own = tokens[places]
            return logits.log_softmax(-1).gather(1, own.clamp(min=0)[:, None])[:, 0] * (own >= 0)

        self._by_token = OfLogits(model, of_token)

    def __call__(self, hidden: Tensor, pairs: Tensor, clean: Tensor) -> Tensor:
        read = hidden.shape[-1] // self._width
        places = (pairs[:, None] + 1) * self._longest + torch.arange(-read, 0, device=pairs.device)
        rows = hidden.reshape(*hidden.shape[:-2], -1, self._width)
        values = self._by_token(rows, places.flatten(), clean.reshape(-1, self._width))
        return torch.unflatten(values, -1, (-1, read)).sum(-1)


def probability_difference(
    targets: Sequence[tuple[Sequence[int], Sequence[int]]], device: torch.device
) -> LogitFunction:
    """The total probability of each pair's `high` tokens less that of its `low` tokens. A repeated one counts once."""
    signed = [dict.fromkeys(high, 1) | dict.fromkeys(low, -1) for high, low in targets]
    most = max(map(len, signed))
    tokens, signs = (
        torch.tensor([[*each.items(), *[(0, 0)] * (most - len(each))] for each in signed]).to(device).unbind(2)
    )
    return lambda logits, clean, pairs: (logits.softmax(-1).gather(1, tokens[pairs]) * signs[pairs]).sum(-1)


def minus_kl(logits: Tensor, clean: Tensor, pairs: Tensor) -> Tensor:
    """-KL(clean || run). The sign makes the clean run the highest, as in the other metrics."""
    log_p, clean_log_p = logits.log_softmax(-1), clean.log_softmax(-1)
    return (clean_log_p.exp() * (log_p - clean_log_p)).sum(-1)
