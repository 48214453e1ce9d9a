"""The method as it is defined, with no shortcut, in float64 on a transformers model's weights.

Whole prompts run, every destination has its own copy of the residual stream, and autograd does the rest.
"""

import functools

import torch
from hooked import blocks, final_norm
from support import HIGH, LOW
from torch.nn.functional import linear, silu
from transformers.models.llama.modeling_llama import rotate_half


def lay_out(pair):
    """(tokens, positions, visible) for the corrupt side and the clean side."""
    sides = list(pair.corrupt), list(pair.clean)
    short, long = sorted(sides, key=len)
    prefix = 0
    while prefix < len(short) - pair.read and short[prefix] == long[prefix]:
        prefix += 1
    suffix = 0
    while suffix < len(short) - prefix and short[-1 - suffix] == long[-1 - suffix]:
        suffix += 1
    laid = []
    for side in sides:
        cut = len(side) - max(suffix, pair.read)
        spare = list(range(cut, cut + len(long) - len(side)))
        is_spare = torch.tensor([slot in spare for slot in range(len(long))])
        visible = (is_spare[:, None] | ~is_spare).tril()
        tokens = side[:cut] + [long[slot] for slot in spare] + side[cut:]
        laid.append((torch.tensor(tokens), torch.tensor([*range(cut), *spare, *range(cut, len(side))]), visible))
    return laid


def difference(logits, clean):
    return logits[HIGH].mean() - logits[LOW].mean()


def with_gradient_of(value, stand_in):
    return value.detach() + stand_in - stand_in.detach()


class Literal:
    def __init__(self, reference, pair, metric=difference, gim=False):
        self.model, self.sides, self.metric, self.gim = reference.double(), lay_out(pair), metric, gim
        self.layers, self.heads = reference.config.num_hidden_layers, reference.config.num_attention_heads
        self.read = -1 if pair.read == 1 else slice(-pair.read, None)
        self.gpt2, self.angles = reference.config.model_type == "gpt2", {}
        self.ends = [
            reference.get_input_embeddings()(tokens) + (reference.transformer.wpe(positions) if self.gpt2 else 0)
            for tokens, positions, _ in self.sides
        ]
        (_, self.corrupt, _), (self.clean_logits, self.clean, _) = (
            self.run(self.ends[side], self.blend(side)) for side in (0, 1)
        )

    def norm(self, x, module):
        x = x - x.mean(-1, keepdim=True) if self.gpt2 else x
        scale = (x.square().mean(-1, keepdim=True) + (module.eps if self.gpt2 else module.variance_epsilon)).rsqrt()
        return module.weight * x * (scale.detach() if self.gim else scale) + (module.bias if self.gpt2 else 0)

    def share(self, x, part):
        return with_gradient_of(x, x * part) if self.gim else x

    def blend(self, value):
        return torch.full((self.layers, self.heads), float(value), dtype=torch.float64)

    def run(self, embeddings, blend, kept=None):
        """The last logits, every source's output and every destination's input."""
        outputs, inputs, biases = [embeddings], [], []
        stacked = functools.cache(lambda count: torch.stack(outputs[:count]))

        def read(norm):
            values = stacked(len(outputs))
            if kept is not None:
                weights = kept[: len(values), len(inputs)].view(len(values), -1, 1)  # for all slots, or for each
                values = self.corrupt[: len(values)].lerp(values, weights)
            inputs.append(x := values.sum(0) + sum(biases))
            return self.norm(x, norm)

        for block, weights in zip(blocks(self.model), blend, strict=True):
            layer, attn, size = block.module, block.attention, block.attention.head_dim
            norms = (layer.ln_1, layer.ln_2) if self.gpt2 else (layer.input_layernorm, layer.post_attention_layernorm)
            q, k, v = ([self.project(attn, read(norms[0]), part, head) for head in range(self.heads)] for part in "qkv")
            if hasattr(attn, "q_norm"):
                q, k = [self.norm(x, attn.q_norm) for x in q], [self.norm(x, attn.k_norm) for x in k]
            for head, weight in enumerate(weights):
                corrupt, clean = (self.attend(q[head], k[head], v[head], side) for side in self.sides)
                outputs.append(linear((1 - weight) * corrupt + weight * clean, block.out_weight.split(size, 1)[head]))
            biases += [block.out.bias] if self.gpt2 else []
            outputs.append(self.mlp(layer.mlp, read(norms[1])))
        return self.model.lm_head(read(final_norm(self.model))[self.read]), torch.stack(outputs), inputs

    def project(self, attn, x, part, head):
        if self.gpt2:
            return attn.c_attn(x).split(attn.head_dim, -1)["qkv".index(part) * self.heads + head]
        head //= 1 if part == "q" else attn.num_key_value_groups
        return getattr(attn, f"{part}_proj")(x).split(attn.head_dim, -1)[head]

    def mlp(self, mlp, x):
        if self.gpt2:
            return mlp(x)
        return mlp.down_proj(silu(self.share(mlp.gate_proj(x), 1 / 2)) * self.share(mlp.up_proj(x), 1 / 2))

    def rotate(self, x, positions):
        if self.gpt2:
            return x
        if positions not in self.angles:
            self.angles[positions] = [each[0] for each in self.model.model.rotary_emb(x, positions[None])]
        cos, sin = self.angles[positions]
        return x * cos + rotate_half(x) * sin

    def attend(self, q, k, v, side):
        _, positions, visible = side
        q, k = (self.share(self.rotate(x, positions), 1 / 4) for x in (q, k))
        scores = (q @ k.T / q.shape[-1] ** 0.5).masked_fill(~visible, -torch.inf)
        p = scores.softmax(-1)
        return (with_gradient_of(p, 2 * (scores / 2).softmax(-1)) if self.gim else p) @ self.share(v, 1 / 2)

    def key_columns(self):
        return torch.arange(self.layers)[:, None] * (3 * self.heads + 1) + self.heads + torch.arange(self.heads)

    def by_slot(self, alphas):
        """[slots, sources, destinations], whether an edge joins the two or not."""
        total = 0
        for alpha in alphas:
            blend = self.blend(alpha).requires_grad_()
            logits, _, inputs = self.run(torch.lerp(*self.ends, alpha).requires_grad_(), blend)
            *gradients, d_blend = torch.autograd.grad(self.metric(logits, self.clean_logits), [*inputs, blend])
            scores = torch.einsum("utd,vtd->tuv", self.clean - self.corrupt, torch.stack(gradients))
            scores[-1, 0, self.key_columns()] += d_blend
            total += scores / len(alphas)
        return total

    def scores(self, alphas):
        return self.by_slot(alphas).sum(0)

    def soft_circuit(self, weights):
        """The metric and the final hidden state."""
        logits, _, inputs = self.run(self.ends[1], weights[0, self.key_columns()], weights)
        return self.metric(logits, self.clean_logits), self.norm(inputs[-1][-1], final_norm(self.model))

    def circuit(self, kept):
        return self.soft_circuit(kept.double())[0].item()


class LiteralSecant(Literal):
    """The two ends note each operation's inputs. In the run after them, each operation is its secant, a linear map."""

    def __init__(self, reference, pair):
        self.noted, self.ends_noted = [], None
        super().__init__(reference, pair)
        half = len(self.noted) // 2
        self.ends_noted = zip(self.noted[:half], self.noted[half:], strict=True)

    def at_ends(self, *inputs):
        """Each input at both ends, stacked, or nothing while the ends run."""
        if self.ends_noted is None:
            return self.noted.append(inputs)
        return [torch.stack(both) for both in zip(*next(self.ends_noted), strict=True)]

    def norm(self, x, module):
        if not (ends := self.at_ends(x)):
            return super().norm(x, module)
        x, both = (each - each.mean(-1, keepdim=True) * self.gpt2 for each in (x, *ends))
        r0, r1 = (both.square().mean(-1, keepdim=True) + (module.eps if self.gpt2 else module.variance_epsilon)).rsqrt()
        along = both.mean(0) * (x * both.mean(0)).mean(-1, keepdim=True)
        return module.weight * (x * (r0 + r1) / 2 - along * 2 * (r0 * r1) ** 2 / (r0 + r1))

    def mlp(self, mlp, x):
        if not (ends := self.at_ends(x)):
            return super().mlp(mlp, x)
        first, f = (mlp.c_fc, mlp.act) if self.gpt2 else (mlp.gate_proj, silu)
        low, high = gates = first(*ends)
        activated = first(x) * (f(high + 1e-7) - f(low - 1e-7)) / (high - low + 2e-7)
        if self.gpt2:
            return mlp.c_proj(activated)
        return mlp.down_proj(activated * mlp.up_proj(*ends).mean(0) + f(gates).mean(0) * mlp.up_proj(x))

    def attend(self, q, k, v, side):
        if not (ends := self.at_ends(q, k, v)):
            return super().attend(q, k, v, side)
        (_, positions, visible), scale, values = side, q.shape[-1] ** -0.5, ends[2]
        q, k, queries, keys = (self.rotate(x, positions) for x in (q, k, *ends[:2]))
        log_p0, log_p1 = log_p = (queries @ keys.mT * scale).masked_fill(~visible, -1e9).log_softmax(-1)
        p, apart = log_p.exp(), log_p1 - log_p0
        weights = torch.where(apart.abs() < 1e-8, p[0], (p[1] - p[0]) / apart)
        scores = (q @ keys.mean(0).T + queries.mean(0) @ k.T) * scale
        d_p = weights * (scores - (weights * scores).sum(-1, keepdim=True) / weights.sum(-1, keepdim=True))
        return with_gradient_of((p @ values).mean(0), d_p @ values.mean(0) + p.mean(0) @ v)
