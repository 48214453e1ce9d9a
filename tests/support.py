"""Small checkpoints made by transformers, and helpers that several test files use."""

import json
import random
import shutil
import sys
from pathlib import Path

import pytest
import torch

from cmc.commands.main import main
from cmc.engine.metric import LogitDifference
from cmc.engine.pairs import Pair
from cmc.models.checkpoint import Checkpoint
from cmc.models.tokenizer import Tokenizer
from cmc.models.weights import load_decoder
from cmc.study.confidence import target_tokens
from cmc.study.settings import Settings

ROOT = Path(__file__).parent.parent
GOLDEN = ROOT / "tests" / "golden"
TINY, PAIRS = GOLDEN / "tiny-qwen2", GOLDEN / "tiny-pairs.jsonl"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
HIGH, LOW = [3, 5, 5], [7, 11]

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
SHAPES = {
    "qwen-16-2": {"family": "qwen2", "heads": 16, "kv_heads": 2, "tie_word_embeddings": True},
    "llama-24-8": {"family": "llama", "heads": 24, "kv_heads": 8, "head_dim": 12, "rope_parameters": LLAMA3_ROPE},
    "qwen-14-2": {"family": "qwen2", "heads": 14, "kv_heads": 2, "rope_parameters": {"rope_theta": 321.0}},
    "llama-4-4": {"family": "llama", "heads": 4, "kv_heads": 4, "head_dim": 16, "tie_word_embeddings": True},
    "qwen3-6-2": {"family": "qwen3", "heads": 6, "kv_heads": 2, "head_dim": 16},
    "mistral-8-2": {"family": "mistral", "heads": 8, "kv_heads": 2},
    "gpt2-5": {"family": "gpt2", "heads": 5, "kv_heads": 5, "n_inner": 52},
}


def save_checkpoint(folder, family, heads, kv_heads, digits=False, **more):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(heads)
    sizes = {"hidden_size": 6 * heads + 24 * digits, "intermediate_size": 52, "num_hidden_layers": 3, "vocab_size": 264}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "max_position_embeddings": 2048}
    config = AutoConfig.for_model(family, initializer_range=0.12, bos_token_id=256, eos_token_id=257, **sizes, **more)
    model = AutoModelForCausalLM.from_config(config).requires_grad_(False)
    for weight in model.parameters():
        if weight.ndim == 1:  # gains start at one and biases at zero, which would hide mistakes
            weight += 0.3 * torch.randn_like(weight)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copy(GOLDEN / "tiny-qwen2" / name, folder)
    if digits:  # one large constant coordinate favours digits, the closing quote and the end of a turn
        model.model.embed_tokens.weight[:, 0] = 5
        model.lm_head.weight[:, 0] = 0
        model.lm_head.weight[Tokenizer(folder).encode('0123456789"<|im_end|>'), 0] = 2
        # The answer is "4" and its closing quote. Otherwise it would repeat "1" until it is truncated.
        quote, four, one = Tokenizer(folder).encode('"41')
        for token, next_token in ((quote, four), (four, quote)):
            direction = model.lm_head.weight[next_token] - model.lm_head.weight[one]
            model.model.embed_tokens.weight[token] += 4 * direction
    model.save_pretrained(folder)
    return folder


def ours(name, dtype="float32", device="cpu"):
    return load_decoder(Checkpoint.find(name), device, dtype)


def theirs(name, **options):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **options).requires_grad_(False)


def error(actual, expected):
    """Relative L2 error."""
    actual, expected = (torch.as_tensor(each).cpu().double() for each in (actual, expected))
    assert actual.shape == expected.shape
    return ((actual - expected).norm() / expected.norm()).item()


def metric_of(model):
    return LogitDifference(model, [(HIGH, LOW)])


def tsld_of(model, name):
    tokenizer = Tokenizer(Checkpoint.find(name).folder)
    return LogitDifference(model, [target_tokens(tokenizer, "Confidence: ", Settings.high, Settings.low)])


def read_pairs(path, name):
    encode = Tokenizer(Checkpoint.find(name).folder).encode
    return [Pair(encode(row["clean"]), encode(row["corrupt"])) for row in read_lines(path)]


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def random_tokens(rng, count):
    return [rng.randrange(256) for _ in range(count)]


def awkward_pairs():
    """Every way for two prompts to differ, then some seeded random ones."""
    shapes = [
        ([1, 2, 3, 9, 4, 5], [1, 2, 3, 8, 4, 5]),
        ([1, 2, 9, 4, 5], [1, 2, 6, 7, 8, 4, 5]),  # one token against three
        ([1, 2, 6, 7, 8, 4, 5], [1, 2, 9, 4, 5]),
        ([9, 2, 3, 4], [8, 2, 3, 4]),  # the first token
        ([9, 3, 4], [7, 8, 6, 3, 4]),
        ([1, 2, 3, 9], [1, 2, 3, 8]),  # the last token
        ([1, 2, 9], [1, 2, 6, 7, 8]),
        ([1, 2, 3], [1, 2, 3, 4, 5]),  # one is the start of the other
        ([4, 4, 4, 4, 4], [4, 4, 4]),  # prefix and suffix could overlap
        ([9], [8]),
        ([9], [6, 7, 9]),
    ]
    rng = random.Random(0)
    for _ in range(4):
        before, after = random_tokens(rng, rng.randrange(9)), random_tokens(rng, rng.randrange(1, 9))
        shapes.append(tuple(before + random_tokens(rng, rng.randrange(5)) + after for _ in range(2)))
    return [Pair(clean, corrupt) for clean, corrupt in shapes]


def plain_metric(reference, tokens):
    logits = reference(torch.tensor([tokens])).logits[0, -1]
    return (logits[HIGH].mean() - logits[LOW].mean()).item()


def cli(*arguments):
    """Run a command in this process. Returns its error message, or None."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as stopped:
        patch.setattr(sys, "argv", ["cmc", *map(str, arguments)])
        main()
    return stopped.value.code or None


def read(path):
    return json.loads(path.read_text())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}
