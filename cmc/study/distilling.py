"""Teach an activated LoRA adapter to state the predictor's probability, as two digits.

1. Each fit question's confidence prompt is followed by its target number, and run once (`engine.tails`).
2. The adapter trains on the tails alone: the prefill, the number, and the end of the turn.
3. The loss is cross-entropy against a soft target. The greedy number is the distribution's mode, which is too low where
   most answers are wrong. So the expected squared error of the number is added, with a weight that rises.
"""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from cmc.engine.attribution import Attribution
from cmc.engine.tails import Tail, TailStream
from cmc.engine.validation import TOP
from cmc.errors import InputError
from cmc.models.activated import Activated, Factors, projections
from cmc.models.cache import common_prefix
from cmc.models.decoder import Decoder
from cmc.models.isolation import isolated
from cmc.study.elicit import Interview
from cmc.study.questions import Question

RANK, SCALE = 8, 2
_EPOCHS, _LEAST_STEPS = 4, 100  # with fewer steps, the model does not learn to stop after two digits
_BATCH, _RATE, _WARM_UP, _CLIP = 16, 2e-3, 0.15, 1.0
_SPREAD = 2.5  # of the soft target, in points
_SQUARED_ERROR = 3.0, 0.3  # its final weight for the number's first token, in tens, and for its second, in units
_MOST_MLPS = 8

State = dict[str, Tensor]  # each factor by its name in PEFT's file, and AdamW's moments of it


@dataclass(frozen=True)
class Spelling:
    """How the adapted model's reply is written in tokens."""

    invocation: list[int]  # the confidence prefill
    numbers: list[list[int]]  # 00 to 99, which all take equally many
    end: int  # of the turn

    @staticmethod
    def of(interview: Interview) -> "Spelling":
        tokenizer, prompts, question = interview.tokenizer, interview.prompts, Question("?", ())
        turns, prompt = prompts.second_turn(question, "?"), interview.second(question, "?")
        invocation = prompt[len(common_prefix([tokenizer.chat(turns), prompt])) :]
        first = interview.first(question)
        if not prompts.confidence_prefill.strip() or Activated(invocation, {}).start(first) < len(first):
            raise InputError(
                "The adapter is switched on by the confidence prefill, so that must be a text that the first turn "
                'lacks. Make a run whose --prompts have a confidence_prefill such as "Confidence: ".'
            )
        texts, digits = [f"{n:02}" for n in range(100)], tokenizer.digits
        whole = all(text in digits for text in texts)
        numbers = [[digits[text]] if whole else [digits[digit] for digit in text] for text in texts]
        replied = tokenizer.chat([*turns, ("assistant", "0"), ("user", "?")])
        after = replied[max(at for at, token in enumerate(replied) if token == digits["0"]) :]
        if (end := next((token for token in after if token in tokenizer.stop_tokens), None)) is None:
            raise InputError("This model's chat template ends a turn with no stop token, so a reply could not end.")
        return Spelling(invocation, numbers, end)

    @property
    def tail(self) -> int:
        return len(self.invocation) + len(self.numbers[0])

    def of_target(self, probability: float) -> list[int]:
        return self.numbers[min(99, round(100 * probability))]


def places(found: Attribution) -> tuple[list[str], list[str]]:
    """The components to adapt, and those of the control.

    The adapter acts on the last tokens only, so these are the MLPs among the top components there, and the top head.
    The control takes the nearest layer to each that has no top component of its kind, if the model has one.
    """
    graph = found.graph
    ranked = [graph.components[n] for n in found.positions[:, -1].abs().argsort(descending=True, stable=True).tolist()]
    mlps = [name for name in ranked if name.startswith("m")]
    count = min(max(1, len(set(mlps) & set(ranked[:TOP]))), _MOST_MLPS, max(1, graph.layers // 2))
    head = next(name for name in ranked if name.startswith("a"))

    def nearest(name: str, taken: set[int]) -> int:
        own = graph.locate(name)[0]
        taken.add(layer := min(range(graph.layers), key=lambda n: (n == own, n in taken, abs(n - own), -n)))
        return layer

    top = [*mlps[:count], head, *ranked[:TOP], *found.top_components(TOP)]
    taken, with_heads = ({graph.locate(name)[0] for name in top if name[0] == kind} for kind in "ma")
    others = [f"m{nearest(name, taken)}" for name in mlps[:count]]
    return [*mlps[:count], f"a{graph.locate(head)[0]}"], [*others, f"a{nearest(head, with_heads)}"]


def modules_of(places: Sequence[str]) -> list[str]:
    """`m3` is an MLP's three projections, and `a3` a layer's q and o."""
    parts = {"m": ("mlp.gate", "mlp.up", "mlp.down"), "a": ("self_attn.q", "self_attn.o")}
    return [f"model.layers.{name[1:]}.{part}_proj" for name in places for part in parts[name[0]]]


def activated(model: Decoder, spelling: Spelling, state: State) -> Decoder:
    """The model with the adapter of this state."""
    factors = {
        name: Factors(where, state[_key(name, "A")].to(model.device), SCALE * state[_key(name, "B")].to(model.device))
        for name, where in projections(model.config).items()
        if _key(name, "A") in state
    }
    return replace(model, activated=Activated(spelling.invocation, factors))


def weights_of(state: State) -> State:
    return {name: tensor for name, tensor in state.items() if name.endswith(".weight")}


def _key(module: str, factor: str) -> str:
    return f"base_model.model.{module}.lora_{factor}.weight"


@dataclass(frozen=True)
class Training:
    """A state and a step's number decide the next state, so training resumes exactly."""

    model: Decoder
    spelling: Spelling
    tails: Sequence[Tail]
    targets: Sequence[float]
    seed: int

    @cached_property
    def batches(self) -> list[list[int]]:
        rng, count = random.Random(self.seed), len(self.tails)
        epochs = max(_EPOCHS, math.ceil(_LEAST_STEPS / math.ceil(count / _BATCH)))
        orders = [rng.sample(range(count), count) for _ in range(epochs)]
        return [order[at : at + _BATCH] for order in orders for at in range(0, count, _BATCH)]

    def start(self, modules: Sequence[str]) -> State:
        """As in PEFT, A is random and B is zero."""
        generator, known, state = torch.Generator().manual_seed(self.seed), projections(self.model.config), State()
        for name in modules:
            outputs, inputs = known[name].outputs, known[name].inputs
            state[_key(name, "A")] = (2 * torch.rand(RANK, inputs, generator=generator) - 1) / inputs**0.5
            state[_key(name, "B")] = torch.zeros(outputs.stop - outputs.start, RANK)
        return state

    @isolated
    def run(self, state: State, steps: range) -> State:
        weights = {
            name: each.clone().to(self.model.device).requires_grad_() for name, each in weights_of(state).items()
        }
        optimizer, moments = torch.optim.AdamW(weights.values()), ("exp_avg", "exp_avg_sq")
        for name, weight in weights.items() if steps.start else ():
            optimizer.state[weight] = {kind: state[f"{name}.{kind}"].clone().to(weight.device) for kind in moments}
            optimizer.state[weight]["step"] = torch.tensor(float(steps.start))
        for step in steps:
            done = (step + 0.5) / len(self.batches)
            falling = (1 + math.cos(math.pi * (done - _WARM_UP) / (1 - _WARM_UP))) / 2
            optimizer.param_groups[0]["lr"] = _RATE * (done / _WARM_UP if done < _WARM_UP else falling)
            optimizer.zero_grad()
            self.loss(weights, self.batches[step], done).backward()
            if not torch.nn.utils.clip_grad_norm_(weights.values(), _CLIP).isfinite():
                raise InputError("The adapter's gradient is not finite. Make the run in bfloat16 or float32.")
            optimizer.step()
        kept = {f"{name}.{kind}": optimizer.state[weight][kind] for name, weight in weights.items() for kind in moments}
        return {name: each.detach().cpu() for name, each in (weights | kept).items()}

    def loss(self, weights: State, batch: Sequence[int], done: float) -> Tensor:
        model, written = activated(self.model, self.spelling, weights), len(self.spelling.numbers[0]) + 1
        hidden = model.forward(TailStream(model, [self.tails[n] for n in batch]))
        hidden = torch.unflatten(hidden, 0, (len(batch), -1))[:, -written:]
        log_p = torch.unflatten(model.logits(hidden.flatten(0, 1)).log_softmax(-1), 0, hidden.shape[:2])
        return sum(self._digit_losses(log_p, batch, done), -log_p[:, -1, self.spelling.end].mean())

    def _digit_losses(self, log_p: Tensor, batch: Sequence[int], done: float) -> Iterator[Tensor]:
        """Each of the number's tokens chooses among the numbers that the earlier ones leave."""
        device, targets = log_p.device, [self.targets[n] for n in batch]
        numbers, values = torch.tensor(self.spelling.numbers, device=device), torch.arange(100.0, device=device)
        said = torch.tensor(list(map(self.spelling.of_target, targets)), device=device)
        aim = 100 * torch.tensor(targets, device=device)[:, None]
        for at in range(numbers.shape[1]):
            left = (numbers[:, :at] == said[:, None, :at]).all(2)  # [batch, numbers]
            soft = (-(((values - aim) / _SPREAD) ** 2) / 2).masked_fill(~left, -torch.inf).softmax(1)
            own = log_p[:, at, numbers[:, at]]  # a first digit's is spread evenly over its numbers
            squared = own.masked_fill(~left, -torch.inf).softmax(1) * ((values - aim) / (1 if at else 10)) ** 2
            yield (done * _SQUARED_ERROR[at] * squared - soft * own).sum(1).mean()
