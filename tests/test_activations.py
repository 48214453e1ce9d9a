"""Named activations, edits and their gradients, against transformers with hooks."""

import random

import pytest
import torch
from hooked import final_norm, hooked_logits
from support import TINY, error, random_tokens, theirs

import cmc
from cmc.models import memory
from cmc.models.named import CachedStream

NAMES = ["input", "resid.0", "a0.h1.pattern", "a0.h1", "m0.neurons", "m0", "resid.1", "a1.h3.pattern", "a1.h0", "a1.h3"]
NAMES += ["resid.2", "a2.h2.pattern", "a2.h2", "m2.neurons", "m2", "resid.3", "logits"]


@pytest.fixture(scope="module")
def model(checkpoint):
    return cmc.load(checkpoint, dtype="float32", device="cpu")


@pytest.fixture(scope="module")
def reference(checkpoint):
    return theirs(checkpoint, attn_implementation="eager")


@pytest.fixture(scope="module")
def prompts():
    """Of mixed lengths. Some share a prefix, one is the start of another, and one comes twice."""
    rng = random.Random(0)
    first = random_tokens(rng, 9)
    return [random_tokens(rng, 30), first, first[:4] + random_tokens(rng, 8), first[:3], first, random_tokens(rng, 3)]


def hooked_activations(reference, tokens):
    seen = {}
    hooked_logits(reference, tokens, {n: lambda x, n=n: seen.setdefault(n, x) for n in NAMES if "pattern" not in n})
    patterns = reference(torch.tensor([tokens]), output_attentions=True).attentions
    return seen | {name: patterns[int(name[1])][0, int(name[4])] for name in NAMES if "pattern" in name}


@pytest.mark.parametrize("budget", [None, 1])
def test_activations_match_hooks(checkpoint, reference, prompts, budget):
    model = cmc.load(checkpoint, dtype="float32", device="cpu", memory=budget)
    together, alone = (
        model.activations(prompts, NAMES),
        {name: model.activations(prompts, name)[name] for name in NAMES},
    )
    for index, tokens in enumerate(prompts):
        for name, expected in hooked_activations(reference, tokens).items():
            assert error(together[name][index], expected) < 1e-4, name
            assert error(alone[name][index], expected) < 1e-4, name


@pytest.mark.parametrize("position", [-1, -3, 0, 2])
def test_one_position_gives_its_rows_stacked(model, prompts, position):
    whole, found = model.activations(prompts, NAMES), model.activations(prompts, NAMES, position=position)
    for name in NAMES:
        rows = torch.nn.utils.rnn.pad_sequence([each[position] for each in whole[name]], batch_first=True)
        assert error(found[name], rows) < 1e-5, name


def test_a_batch_that_takes_several_passes(model):
    rng = random.Random(1)
    prompts = [random_tokens(rng, 300), *(random_tokens(rng, 2) for _ in range(40))]  # too uneven to pad as one
    found = model.activations(prompts, ["a1.h0.pattern", "m1"])
    for name, values in found.items():
        for index in 0, 7, 40:
            assert error(values[index], model.activations([prompts[index]], name)[name][0]) < 1e-5


def test_each_edit_and_its_gradient_match_hooks(model, reference, prompts):
    tokens, generator = prompts[1], torch.Generator().manual_seed(0)
    shapes = {name: values[0].shape for name, values in model.activations([tokens], NAMES).items()}
    plain = model.forward(tokens)
    assert error(plain, reference(torch.tensor([tokens])).logits[0]) < 1e-4
    direction = torch.randn(plain.shape, generator=generator)
    for names in [*([name] for name in NAMES), NAMES]:
        # The shifts have a mean, which LayerNorm must take out.
        shifts = [torch.rand(shapes[name], generator=generator).mul(0.3).requires_grad_() for name in names]
        edits = {name: lambda x, shift=shift: 0.7 * x + shift for name, shift in zip(names, shifts, strict=True)}
        actual, expected = model.forward(tokens, edits=edits), hooked_logits(reference, tokens, edits)
        assert error(actual - plain, expected - plain) < 1e-4, names
        gradients = (torch.autograd.grad((logits * direction).sum(), shifts) for logits in (actual, expected))
        for name, ours, theirs_ in zip(names, *gradients, strict=True):
            assert error(ours, theirs_) < 1e-4, name


@pytest.mark.parametrize("name", ["resid.1", "a1.h3", "a1.h3.pattern", "m1.neurons", "m1"])
def test_an_edit_may_write_to_its_argument_or_detach_it(model, reference, prompts, name):
    def in_place(x):
        x[2] = 0
        return x

    for edit in in_place, torch.Tensor.detach:
        shift = torch.zeros(model.decoder.config.width, requires_grad=True)
        edits = {"input": lambda x, shift=shift: x + shift, name: edit}
        both = model.forward(prompts[1], edits), hooked_logits(reference, prompts[1], edits)
        assert error(*both) < 1e-4
        ours, expected = (
            torch.autograd.grad(x[-1, 5], shift, materialize_grads=True)[0] if x.requires_grad else 0 * shift
            for x in both
        )
        assert (ours - expected).norm() <= 1e-4 * max(expected.norm(), 0.1)


def test_unembed_is_the_final_norm_and_the_unembedding(model, reference, prompts):
    stream = model.activations(prompts, "resid.1", position=-1)["resid.1"].view(2, 3, -1)
    assert error(model.unembed(stream), reference.lm_head(final_norm(reference)(stream))) < 1e-4


def test_half_precision_is_close_with_gradients(checkpoint, model, prompts, native_half):
    def run(each):
        shift = torch.zeros(each.decoder.config.width, requires_grad=True)
        logits = each.forward(prompts[1], {"resid.1": lambda x: x + shift})
        return logits, torch.autograd.grad(logits[-1, 5], shift)[0], each.activations(prompts, "m1")["m1"][0]

    for half, exact in zip(run(cmc.load(checkpoint, dtype="float16", device="cpu")), run(model), strict=True):
        assert half.dtype == torch.float32 and 0 < error(half, exact) < 0.01


def test_later_layers_do_not_run(monkeypatch):
    model, ran, read = cmc.load(TINY), [], CachedStream.read
    monkeypatch.setattr(CachedStream, "read", lambda self, sublayer: ran.append(sublayer) or read(self, sublayer))
    model.activations(["ab", "cd"], ["a1.h0.pattern", "input"])
    assert ran == [*model.decoder.layers[0], model.decoder.layers[1].attention]


def test_forward_follows_the_callers_grad_mode():
    model, scale = cmc.load(TINY), torch.ones((), requires_grad=True)
    edits = {"m0": lambda x: scale * x}
    with torch.no_grad():
        assert not model.forward("ab", edits).requires_grad
    assert model.forward("ab", edits).requires_grad


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.activations(["a"], ["m3"]), "no activation 'm3'.*m2.neurons"),
        (lambda m: m.activations("text", ["m0"]), "`prompts`"),
        (lambda m: m.activations([1, 2, 3], ["m0"]), "`prompts`"),
        (lambda m: m.activations([], ["m0"]), "at least one"),
        (lambda m: m.activations(["a"], []), "at least one"),
        (lambda m: m.activations(["a", ""], ["m0"]), "Prompt 1.*no tokens"),
        (lambda m: m.activations(["abc", "a"], ["m0"], position=-2), "Prompt 1 has 1 tokens"),
        (lambda m: m.forward("a", {"resid.9": abs}), "no activation"),
        (lambda m: m.forward("a", {"m0": 0}), "`edits`"),
        (lambda m: m.forward("ab", {"m0": lambda x: None}), "not NoneType"),
        (lambda m: m.forward("ab", {"m0": lambda x: x[0]}), r"shape \[2, "),
        (lambda m: m.unembed(torch.ones(3)), "width"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(cmc.load(TINY))


def test_more_than_fits_in_memory_is_refused_at_once(monkeypatch, tmp_path):
    model = cmc.load(TINY, device="cpu")
    (tmp_path / "proc").mkdir()
    (tmp_path / "proc/meminfo").write_text("MemTotal: 100 kB\n")
    monkeypatch.setattr(memory, "_ROOT", tmp_path)
    assert model.activations(["a" * 200], "logits", position=-1)["logits"].shape == (1, 264)
    with pytest.raises(ValueError, match="more memory than is free"):
        model.activations(["a" * 200], "logits")
