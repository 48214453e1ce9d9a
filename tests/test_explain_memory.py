"""`explain` keeps to its memory budget on long prompts, and the budget does not change its results."""

import random
from itertools import accumulate

import pytest
import torch
from support import HIGH, LOW, TINY, error, random_tokens, theirs
from torch.profiler import ProfilerActivity, profile

import cmc
from cmc.engine.pairs import Pair
from cmc.engine.reading import Guide, read

HEADS = [f"a{layer}.h{head}" for layer in range(3) for head in range(4)]


def build_pair(prefix_length, suffix_length, clean_tokens=(9,), corrupt_tokens=(8,)):
    rng = random.Random(prefix_length + suffix_length)
    prefix = random_tokens(rng, prefix_length)
    suffix = random_tokens(rng, suffix_length)
    return Pair([*prefix, *clean_tokens, *suffix], [*prefix, *corrupt_tokens, *suffix])


def read_pairs(model, pairs, memory, query_offset=0):
    """Read every head from the slot `query_offset` after the prefix, with one attention group per slot."""
    answers = [[HIGH] * len(pairs), [LOW] * len(pairs)]
    task = model.task([pair.clean for pair in pairs], [pair.corrupt for pair in pairs], *answers)
    slot_counts = [pair.prefix + pair.span for pair in pairs]
    guides = [
        Guide(HIGH, LOW, [list(range(slot_counts[index]))], [pair.prefix + query_offset] * len(HEADS), 1.0, index)
        for index, pair in enumerate(pairs)
    ]
    return read(model.decoder, task, guides, [*HEADS, "m1"], max(slot_counts), memory)


def measure_peak_bytes(function):
    """Return the peak size of the tensors that `function` allocates, from the allocator's own events."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        function()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events))


def test_peak_memory_is_within_the_budget_for_2000_tokens():
    budget = 200 * 10**6  # the 12 heads' full attention patterns take 768 MB
    model = cmc.load(TINY, device="cpu", dtype="float32", memory=budget)
    pair = build_pair(2, 1997)
    task = model.task([pair.clean], [pair.corrupt], [HIGH], [LOW])
    attribution = model.attribute(task, "eap")
    peak_bytes = measure_peak_bytes(lambda: model.explain(task, attribution, top=0, components=[*HEADS, "m1"]))
    assert 2000 * model.decoder.config.kv_bytes < peak_bytes < budget


@pytest.mark.parametrize("query_offset", [0, 20, 45])
def test_chunked_prompts_give_the_results_of_one_pass(query_offset):
    model = cmc.load(TINY, device="cpu", dtype="float32")
    long_answer = range(30, 70)  # spans whole chunks in which the other prompt has no token
    pairs = [
        build_pair(40, 60),
        build_pair(0, 50, clean_tokens=long_answer),
        build_pair(3, 47, corrupt_tokens=long_answer),
    ]
    expected = read_pairs(model, pairs, 2**30, query_offset)
    actual = read_pairs(model, pairs, 1, query_offset)
    for field in "written", "answers", "attention", "lens":
        assert error(getattr(actual, field), getattr(expected, field)) < 1e-4
    assert [sample.attention for sample in actual.samples] == [sample.attention for sample in expected.samples]


def test_attention_from_a_middle_chunk_matches_transformers():
    model = cmc.load(TINY, device="cpu", dtype="float32")
    reference_model = theirs(TINY, attn_implementation="eager")
    pair = build_pair(40, 60)
    actual = read_pairs(model, [pair], 1, query_offset=20).attention[0]
    for side, tokens in enumerate((pair.clean, pair.corrupt)):
        patterns = reference_model(torch.tensor([tokens]), output_attentions=True).attentions
        assert error(actual[:, side], torch.cat(patterns, dim=1)[0, :, 60]) < 1e-4
