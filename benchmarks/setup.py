"""What a run is measured on: the hardware, the models on both sides, and the pairs."""

import platform
import random
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from benchmarks.batch import mean_length
from cmc.engine.metric import LogitDifference
from cmc.engine.pairs import Pair
from cmc.engine.task import Example
from cmc.kernels.matmul import is_native
from cmc.models.adapters import Tensors
from cmc.models.checkpoint import Checkpoint
from cmc.models.decoder import Decoder
from cmc.models.families import parse_config
from cmc.models.tokenizer import Tokenizer
from cmc.models.weights import DTYPES, build_decoder, load_decoder, pick_dtype
from cmc.results.folder import PAIRS, RECORDS, RunFolder
from cmc.results.records import Records
from cmc.study.elicit import Interview
from cmc.study.own_pairs import load_pairs, wants_bos
from cmc.study.prompts import Prompts
from cmc.study.selection import injection
from cmc.study.settings import DEFAULT_MODEL, Settings
from tests.support import save_checkpoint

T = TypeVar("T")

_SIZES = ("num_hidden_layers", "num_attention_heads", "num_key_value_heads", "hidden_size", "intermediate_size")
_BOTH = {"max_position_embeddings": 32768, "tie_word_embeddings": True}
QWEN_3B = "qwen2.5-3b"
# Real shapes for random weights, which need no download.
SHAPES: dict[str, dict[str, Any]] = {
    QWEN_3B: dict(zip(_SIZES, (36, 16, 2, 2048, 11008), strict=True), model_type="qwen2", vocab_size=151936, **_BOTH),
    "llama-3.2-3b": dict(
        zip(_SIZES, (28, 24, 8, 3072, 8192), strict=True), model_type="llama", vocab_size=128256, **_BOTH
    ),
}
TINY = "tiny"  # a random checkpoint of three layers that writes digits, saved when it is first needed
HIGH, LOW = [23, 24, 25], [16, 17, 18]
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 5
TIMED = "eap-ig", "secant"  # the methods that the sections time
PER_PAIR = "s a pair"
_LENGTH = 115  # tokens, as in a confidence prompt


@dataclass(frozen=True)
class Setup:
    given: str | None  # --model
    device: torch.device
    given_dtype: str
    quick: bool
    scratch: Path
    pair_file: Path | None = None  # --pairs
    bos: bool | None = None

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def hardware(self) -> str:
        if self.on_gpu:
            return torch.cuda.get_device_name(self.device)
        info = Path("/proc/cpuinfo")
        named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
        return f"{named[1] if named else platform.machine()}, {torch.backends.cpu.get_cpu_capability()}"

    @property
    def model(self) -> str:
        return self.given or (self.size(TINY, QWEN_3B) if self.quick else DEFAULT_MODEL)

    @property
    def dtype(self) -> str:
        config = self.checkpoint(self.given).config if self.given and self.given not in SHAPES else None
        return str(pick_dtype(self.given_dtype, self.device, config)).removeprefix("torch.")

    @property
    def baseline_dtype(self) -> str:
        """Ours, unless the CPU lacks it. A baseline then takes minutes a pair, and float32 is its best."""
        return self.dtype if self.is_native(self.dtype) else "float32"

    def is_native(self, dtype: str) -> bool:
        return is_native(self.device.type, DTYPES[dtype])

    def size(self, cpu: T, gpu: T) -> T:
        return gpu if self.on_gpu else cpu

    def pairs(self, cpu: int, gpu: int) -> int:
        """How many pairs a job takes. A quick run on a GPU takes half."""
        return self.size(cpu, gpu // 2 if self.quick else gpu)

    def by_default(self, name: str) -> "Setup":
        """For a section with a default model of its own."""
        return self if self.given or self.quick else replace(self, given=name)

    def with_files(self) -> "Setup":
        """For a section that needs a checkpoint. A random shape has none, so the tiny model stands in for it."""
        return replace(self, given=TINY) if self.model in SHAPES else self

    def own_examples(self) -> list[Example]:
        """Those of --pairs. A run of questions gives one for each wrong answer, whatever its bucket."""
        if not (path := self.pair_file):
            return []
        checkpoint = self.checkpoint(self.model)
        tokenizer = Tokenizer(checkpoint.folder)
        if path.is_dir() and (folder := RunFolder(path)).has(RECORDS):
            interview = Interview.of(tokenizer, folder.settings())
            return [injection(each, each.injected, interview) for each in Records.load(folder) if each.injected]
        pairs = load_pairs(path / PAIRS if path.is_dir() else path, (), True)
        return [
            pair.example(tokenizer, checkpoint.config, "logit-diff", wants_bos(tokenizer, self.bos)) for pair in pairs
        ]

    def examples(self, unequal: bool = False) -> list[Example]:
        """Those of --pairs, or else random ones. Their two prompts have one length, unless `unequal`."""
        count = self.pairs(8, 64)
        if not self.pair_file:
            return with_answers(make_pairs(count, longer=2 * unequal))
        if not (own := [example for example in self.own_examples() if example.pair.unequal == unequal]):
            raise ValueError(f"{self.pair_file} has no pair whose prompts have {'un' * unequal}equal lengths.")
        return own[: batch_sizes(own, [count])[0]]

    def checkpoint(self, name: str) -> Checkpoint:
        """A shape has no files of its own, and borrows the tiny model's."""
        if name != TINY and name not in SHAPES:
            return Checkpoint.find(name)
        folder = self.scratch / TINY
        if not folder.exists():
            folder.mkdir()
            save_checkpoint(folder, "qwen2", 4, 2, digits=True)
        return Checkpoint.find(folder)

    def interview(self) -> Interview:
        return Interview(Tokenizer(self.checkpoint(self.model).folder), Prompts.load(), Settings.high, Settings.low)

    def ours(self, name: str, dtype: str) -> Decoder:
        if name not in SHAPES:
            return load_decoder(self.checkpoint(name), str(self.device), dtype)
        return random_decoder(SHAPES[name], self.device, dtype)

    def theirs(self, name: str, dtype: str) -> Any:
        """The same model in transformers, frozen, and run once so that its weights are in memory."""
        from transformers import AutoModelForCausalLM

        if name in SHAPES:
            model = _untrained(SHAPES[name], self.device, dtype)
            for key, weight in model.named_parameters():
                weight.copy_(_random_tensor(key, weight.shape, self.device))
        else:
            model = AutoModelForCausalLM.from_pretrained(self.checkpoint(name).folder, dtype=DTYPES[dtype])
        model = model.to(self.device).eval().requires_grad_(False)
        model(torch.tensor([HIGH], device=self.device))
        return model


def random_decoder(shape: dict[str, Any], device: torch.device, dtype: str) -> Decoder:
    named = _untrained(shape, torch.device("meta"), dtype).named_parameters()
    tensors = Tensors(
        "Random weights", {n: partial(_random_tensor, n, each.shape, device) for n, each in named}, {}, {}
    )
    return build_decoder(parse_config(shape), lambda: tensors, str(device), dtype)


def _untrained(shape: dict[str, Any], device: torch.device, dtype: str) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    with device:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**shape), dtype=DTYPES[dtype])
    return model.requires_grad_(False)


def _random_tensor(name: str, shape: torch.Size, device: torch.device) -> Tensor:
    """Seeded by its name and drawn in bfloat16, so that both libraries get the same model in every dtype."""
    generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
    tensor = torch.empty(shape, dtype=torch.bfloat16, device=device).uniform_(-0.035, 0.035, generator=generator)
    return tensor + 1 if "norm" in name else tensor


def metric_of(model: Decoder) -> LogitDifference:
    return LogitDifference(model, [(HIGH, LOW)])


def with_answers(pairs: Sequence[Pair]) -> list[Example]:
    return [Example(pair, HIGH, LOW) for pair in pairs]


def batch_sizes(examples: Sequence[Example], sizes: Sequence[float]) -> list[int]:
    """For each size, how many of these pairs have as many tokens as that many confidence prompts."""
    return sorted({min(len(examples), max(1, round(size * _LENGTH / mean_length(examples)))) for size in sizes})


def make_pairs(count: int, length: int = _LENGTH, differs: int = 60, longer: int = 0) -> list[Pair]:
    """Random tokens, laid out like a confidence prompt: a system prompt of 24 that all pairs share, a
    question up to token `differs`, an answer of 3 that differs between clean and corrupt, and the rest.
    The clean answer is `longer` by that many tokens.
    """
    rng = random.Random(0)

    def tokens(size: int) -> list[int]:
        return [rng.randrange(30, 250) for _ in range(size)]

    system, tail = tokens(24), tokens(length - differs - 3)
    starts = [system + tokens(differs - len(system)) for _ in range(count)]
    return [Pair([*start, 3, *tokens(2 + longer), *tail], [*start, 4, *tokens(2), *tail]) for start in starts]
