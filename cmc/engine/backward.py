"""Attribution's two passes: a forward one that keeps a trace, and a backward one that scores edges on its way.

Steps are summed first and contracted once. A head's projection is y = W (gain * x * r), with r = 1/rms(x).
If g_k is the gradient at y in step k, the gradient at that head's own residual input, summed over steps, is

    gain * W^T (sum_k r_k g_k)  -  sum_k x_k * r_k^2 (g_k . y_k) / width
    `------- direct ---------'           `-------- radial_k --------'

The first term is the gradient if the norm's scale were fixed, and the second takes out its part along x. So no head
ever needs its own copy of the residual stream, and the edge product runs once, not once a step. Secant
attribution is one step, whose x, r and y lie between those of the two ends.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from cmc.engine.graph import Graph
from cmc.engine.methods import Method
from cmc.engine.pairs import Grid, Side
from cmc.engine.path import ENDS, PathStream
from cmc.kernels.edges import edge_scores
from cmc.kernels.heads import reduce_heads
from cmc.kernels.matmul import operand_dtype
from cmc.models.attention import causal_attention
from cmc.models.decoder import Attention, Decoder, Sublayer
from cmc.models.memory import Keeps
from cmc.models.ops import Norm, Normed, rule_of
from cmc.models.rows import Rows


class EndRuns(NamedTuple):
    differences: Tensor  # out(clean) - out(corrupt) of every source: [sources, batch * span, width]
    z: Tensor  # the same of each layer's z: [layers, batch * span, heads * head_dim]
    neurons: Tensor  # and of its neurons: [layers, batch * span, neurons]
    corrupt: Tensor  # the final hidden states, [batch, read * width]
    clean: Tensor

    def only(self, rows: Sequence[int], grid: Grid) -> "EndRuns":
        """Those of some pairs of the batch, on their own grid."""
        by_pair = (torch.unflatten(each, 1, (len(self.clean), -1)) for each in self[:3])
        differences, z, neurons = (each[:, :, -grid.span :][:, rows].flatten(1, 2).contiguous() for each in by_pair)
        read = grid.read * grid.model.config.width
        return EndRuns(differences, z, neurons, self.corrupt[rows, -read:], self.clean[rows, -read:])


class Scored(NamedTuple):
    """Each pair's scores."""

    edges: Tensor  # [batch, sources, destinations], where entries that are not edges mean nothing
    positions: Tensor  # each component's outgoing score at each slot, [batch, components, span]
    neurons: Tensor  # each MLP's outgoing score, split among its neurons: [batch, layers, neurons]


def with_ends(alphas: Sequence[float]) -> list[float]:
    return [*alphas, *(end for end in ENDS if end not in alphas)]


class Trace(PathStream):
    """Runs the points `alphas`, and then the two ends unless they are known. It keeps what `score_edges` reads."""

    def __init__(self, grid: Grid, alphas: Sequence[float], ends: EndRuns | None = None) -> None:
        super().__init__(grid, alphas if ends else with_ends(alphas))
        self.reads: dict[Sublayer, tuple[Normed, Rows]] = {}
        self.layout_changes: dict[Sublayer, Tensor] = {}  # z in the clean layout less z in the corrupt one, at `alphas`
        self.taped, self._graph, self._runs_ends = len(alphas), Graph.of(self.model), ends is None
        self._other_layouts = Side.joined([grid.sides[-(alpha != 1)] for alpha in alphas])
        if ends is None:
            config, dtype = self.model.config, operand_dtype(self.model.embedding)
            self._differences = self.alphas.new_empty(self._graph.shape[0], grid.tokens, config.width, dtype=dtype)
            self._z = self._differences.new_empty(config.layers, grid.tokens, config.heads * config.head_dim)
            self._neurons = self._differences.new_empty(config.layers, grid.tokens, config.inner)
            self._differences[0] = self.change(Rows(self.residual()))
        self.hidden = self.model.forward(self)
        self.end_runs = ends or EndRuns(self._differences, self._z, self._neurons, *self.ends(self.hidden))

    @staticmethod
    def keeps(model: Decoder, points: int) -> Keeps:
        (sources, destinations), config = Graph.of(model).shape, model.config
        differences = sources * config.width * operand_dtype(model.embedding).itemsize
        edge_product = 4 * (3 * config.heads + 1) * (config.width + sources)
        inner = (1 + points) * config.heads * config.head_dim + config.inner
        per_token = differences + edge_product + config.layers * inner * operand_dtype(model.embedding).itemsize
        per_prompt = 8 * (sources * destinations + config.layers * config.inner)
        return Keeps(points, points, per_token=per_token, per_prompt=per_prompt)

    def read(self, sublayer: Sublayer) -> Rows:
        projected = super().read(sublayer)
        self.reads[sublayer] = self.normed, projected
        return projected

    def attend(self, attention: Attention, qkv: Rows) -> Tensor:
        """Between the ends, a head blends its outputs in the two sides' layouts."""
        z, grid = super().attend(attention, qkv), self.grid
        if len(grid.sides) == 2:
            inputs = self._other_layouts.inputs(
                attention.heads, qkv.first_blocks(self.taped, grid.tokens), grid.past(attention)
            )
            own, alphas = z[: self.taped * grid.tokens].view(self.taped, -1), self.alphas[: self.taped, None]
            change = (causal_attention(*inputs).reshape_as(own) - own).mul_(torch.where(alphas == 1, -1, 1))
            own.addcmul_(change, alphas % 1)  # the clean end is in its layout already
            self.layout_changes[attention] = change.to(operand_dtype(self.model.embedding))
        return z

    def write(self, sublayer: Sublayer, inner: Rows) -> Rows:
        out = super().write(sublayer, inner)
        if self._runs_ends:
            written = self._differences[self._graph.sources_of(sublayer)]
            if isinstance(sublayer, Attention):
                sublayer.outputs(self._z[sublayer.layer].copy_(self.change(inner)), out=written)
            else:
                written[0], self._neurons[sublayer.layer] = self.change(out), self.change(inner)
        return out


def score_edges(trace: Trace, d_hidden: Tensor, method: Method) -> Scored:
    """sum over steps and positions of (out_u(clean) - out_u(corrupt)) . d metric / d in_v.

    `d_hidden` [steps, batch, read * width] is the metric's gradient at the trace's `alphas`, or its one secant.
    Uses up the trace.
    """
    grid, model, steps, differences = trace.grid, trace.model, len(d_hidden), trace.end_runs.differences
    graph, heads, width, tokens = Graph.of(model), model.config.heads, model.config.width, grid.tokens
    scores, positions = d_hidden.new_zeros(grid.batch, *graph.shape), d_hidden.new_empty(graph.shape[0], tokens)
    neurons = d_hidden.new_empty(grid.batch, model.config.layers, model.config.inner)

    def at_steps(norm: Norm, read: Normed) -> Normed:
        """Without the ends, where no gradient is taken."""
        rows = len(read.r) // len(trace.points) * trace.taped
        chosen: Normed = rule_of(norm, method.norm)(Normed(read.x[:rows], read.r[:rows]))
        return chosen

    def by_head(products: Tensor) -> Tensor:
        """Sums over steps and head_dim, to [tokens, heads]."""
        return products.view(-1, tokens, heads, model.config.head_dim).sum(-1).sum(0, dtype=torch.float32)

    def recall(sublayer: Sublayer) -> tuple[Normed, Rows]:
        read, projected = trace.reads.pop(sublayer)
        return at_steps(sublayer.norm, read), projected.first_blocks(trace.taped, len(read.r) // len(trace.points))

    d_x, final = d_hidden.new_zeros(steps * grid.batch * grid.read, width), model.final_norm
    d_out, d_logits = final.backward(d_hidden.view(-1, width), d_x, at_steps(final, trace.normed), steps)
    d_out = d_out.to(model.dtype)
    d_later = grid.whole_span(d_logits)  # the gradient of all later destinations, over all steps
    at_logits = torch.unflatten(differences, 1, (grid.batch, -1))[:, :, -grid.read :]
    scores[:, :, -1] = (at_logits.flatten(2) * d_logits.view(grid.batch, -1)).sum(-1).T

    direct = differences.new_empty(3 * heads + 1, tokens, width)
    for attention, mlp in reversed(model.layers):
        read, projected = recall(mlp)
        d_neurons = mlp.writer.gradient(d_out)
        summed = d_neurons.view(steps, grid.batch, -1, model.config.inner).sum(0, dtype=torch.float32)
        changed = torch.unflatten(trace.end_runs.neurons[mlp.layer], 0, (grid.batch, -1))[:, -summed.shape[1] :]
        neurons[:, mlp.layer] = summed.mul_(changed).sum(1)
        d_projected = rule_of(mlp.activation, method.mlp)(d_neurons, projected)
        d_out, d_mlp = mlp.norm.backward(mlp.reader.gradient(d_projected), d_x, read, steps)
        if mlp is model.layers[-1].mlp:
            d_x, d_out, d_mlp = map(grid.whole_span, (d_x, d_out, d_mlp))
        own, mlp_own = graph.sources_of(attention), graph.sources_of(mlp)
        positions[mlp_own] = (differences[mlp_own] * d_later).sum(-1)
        d_later += d_mlp

        read, qkv = recall(attention)
        # Within attention, gradients are too small for float16.
        d_z = attention.writer.gradient(d_out).to(torch.bfloat16 if direct.dtype == torch.bfloat16 else torch.float32)
        positions[own] = by_head(trace.end_runs.z[attention.layer] * d_z.view(steps, tokens, -1)).T
        d_heads = _through_heads(trace, attention, qkv, d_z, method)
        stored, base, _ = attention.heads.by_head(qkv if read.between is None else qkv.between(read.between))
        summed, dots, d_qkv = reduce_heads(d_heads, stored, base, read.r, steps, direct.dtype)
        _direct_gradients(attention, summed, out=direct[:-1])
        direct[-1] = d_mlp  # the MLP's gradient is already whole, so it has no radial term
        radial = pad(dots.mul_(read.r.square()[:, None] / width), (0, 1)).view(steps, tokens, -1)
        first = graph.first_destination(attention.layer)
        scores[:, : own.stop, first : first + 3 * heads + 1] = edge_scores(
            differences[: own.stop], direct, radial, read.x.view(steps, tokens, width), grid.batch
        )
        if attention in trace.layout_changes:  # a head's layout goes with input -> head<k>
            layouts = trace.layout_changes.pop(attention).view(-1, *d_z.shape)  # a secant has two, and takes their mean
            by_pair = by_head(layouts * d_z).view(grid.batch, grid.span, heads).sum(1)
            scores[:, 0, first + heads : first + 2 * heads] += by_pair / len(layouts)

        if attention.layer > 0:
            d_out, d_own = attention.norm.backward(attention.reader.gradient(d_qkv.flatten(1)), d_x, read, steps)
            d_later += d_own
    return Scored(scores, positions[1:].view(-1, grid.batch, grid.span).transpose(0, 1), neurons)


def _through_heads(trace: Trace, attention: Attention, qkv: Rows, d_z: Tensor, method: Method) -> Tensor:
    """The gradient at each query head's q, k and v as projected: [rows, 3 * heads, head_dim]."""
    grid, heads, rule = trace.grid, attention.heads, rule_of(attention.heads, method.attention)
    d_z, past = d_z.view(-1, grid.span, heads.queries, heads.head_dim), grid.past(attention)
    d_heads: list[Tensor] = [rule(d_z, qkv, side.inputs(heads, qkv, past), side.angles) for side in grid.sides]
    if len(d_heads) == 2:  # a secant takes the mean of the two layouts
        blend = trace.alphas[: trace.taped].view(len(d_z) // grid.batch, -1).mean(1, keepdim=True)
        d_heads[0].view(len(blend), -1).lerp_(d_heads[1].view(len(blend), -1), blend)
    return d_heads[0]


def _direct_gradients(attention: Attention, summed: Tensor, out: Tensor) -> None:
    """gain * W^T summed, for each query head's q, k and v: from [3 * heads, tokens, head_dim] to [..., width]."""
    heads, head_dim, width = len(summed) // 3, summed.shape[-1], out.shape[-1]
    weights = (attention.reader.weight.to(out.dtype) * attention.norm.gain.to(out.dtype)).view(-1, head_dim, width)
    groups = len(weights) - heads  # the heads of a group share their K and V weights
    torch.bmm(summed[:heads], weights[:heads], out=out[:heads])
    torch.bmm(summed[heads:].view(groups, -1, head_dim), weights[heads:], out=out[heads:].view(groups, -1, width))
