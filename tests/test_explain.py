"""Explanations, against transformers with hooks, and on the heads whose roles Wang et al. found."""

import shutil
from statistics import fmean

import pytest
import torch
from hooked import editing, final_norm, hooked_logits
from support import HIGH, LOW, ROOT, TINY, awkward_pairs, cli, contents, error, plain_metric, read, theirs

import cmc
from cmc.engine.pairs import Pair
from cmc.engine.roles import by_position, roles_of, sides_of
from cmc.engine.task import Example
from cmc.errors import InputError
from cmc.report.findings_explanation import describe
from cmc.study.roles import excerpt

PAIRS = awkward_pairs()


def task_of(model, pairs=PAIRS, metric="logit-diff"):
    answers = [[HIGH] * len(pairs), [LOW] * len(pairs)]
    return model.task([p.clean for p in pairs], [p.corrupt for p in pairs], *answers, metric=metric)


def seen(reference, tokens, names):
    values = {}
    hooked_logits(reference, tokens, {name: lambda x, name=name: values.setdefault(name, x) for name in names})
    return values


def test_attention_tokens_and_layers_are_those_of_transformers(checkpoint):
    model, reference = cmc.load(checkpoint, dtype="float32"), theirs(checkpoint)
    task = task_of(model)
    found = model.attribute(task, "secant")
    result = model.explain(task, found, top=0, components=["a1.h2", "m0", "m2"])
    names, norm = (
        ["a1.h2", "m0", "m2", "a1.h2.pattern", *(f"resid.{layer}" for layer in range(4))],
        final_norm(reference),
    )
    runs = [[seen(reference, side, names) for side in (pair.clean, pair.corrupt)] for pair in PAIRS]

    for layer in result.layers:
        logits = torch.stack([reference.lm_head(norm(run[f"resid.{layer.layer}"][-1])) for two in runs for run in two])
        values = (logits[:, HIGH].mean(1) - logits[:, LOW].mean(1)).view(-1, 2)
        expected = [*values.mean(0).tolist(), -values.diff().mean().item()]
        assert [layer.clean.value, layer.corrupt.value, layer.gap.value] == pytest.approx(expected, abs=1e-4)

    for each in result.components:
        moved = []
        for clean, corrupt in runs:
            x, change = clean["resid.3"][-1], clean[each.name][-1] - corrupt[each.name][-1]
            if isinstance(norm, torch.nn.LayerNorm):
                x, change = x - x.mean(), change - change.mean()
            logits = reference.lm_head(change * norm.weight / (x.square().mean() + model.decoder.config.eps).sqrt())
            moved.append(logits - logits.mean())
        mean = torch.stack(moved).mean(0)
        assert [each.correct.value, each.incorrect.value] == pytest.approx(
            [mean[HIGH].mean().item(), mean[LOW].mean().item()], abs=1e-4
        )
        lists = [(moved[e.pair], e.components[each.name]) for e in result.examples] + [(mean, each)] * (
            not each.by_example
        )
        for logits, own in lists:
            if logits.abs().max() < 1e-5:
                assert own.promotes == own.suppresses == []
                continue
            assert own.promotes[0] == model.tokenizer.decode([int(logits.argmax())])
            assert own.suppresses[0] == model.tokenizer.decode([int(logits.argmin())])

    for example in result.examples:
        for side, (_, positions) in enumerate(sides_of(PAIRS[example.pair])):
            pattern = runs[example.pair][side]["a1.h2.pattern"]
            for slot, rows in example.components["a1.h2"].attention.items():
                if positions[slot] is not None:
                    expected = {
                        key: 100 * pattern[positions[slot], at] for key, at in enumerate(positions) if at is not None
                    }
                    assert rows[side] == pytest.approx({k: float(v) for k, v in expected.items() if v >= 2}, abs=0.51)
    for rows in result["a1.h2"].attends, result["a1.h2"].attends_by_position:
        assert [sum(getattr(row, side).value for row in rows) for side in ("clean", "corrupt")] == pytest.approx([1, 1])


def test_mean_attention_of_the_last_layer_is_from_the_last_token():
    model, reference = cmc.load(TINY, dtype="float32"), theirs(TINY)
    name = f"a{model.graph.layers - 1}.h1"
    head = model.explain(task_of(model), top=0, components=name)[name]
    assert (head.query, head.query_share) == ("last token", 1)
    for side in "clean", "corrupt":
        rows = [seen(reference, getattr(pair, side), [f"{name}.pattern"])[f"{name}.pattern"][-1] for pair in PAIRS]
        (itself,) = (getattr(row, side) for row in head.attends if row.to == "last token")
        assert itself == getattr(head.attends_by_position[-1], side)
        assert itself.value == pytest.approx(fmean(float(row[-1]) for row in rows), abs=1e-5)
        assert itself.interval[0] < itself.value < itself.interval[1]


def test_neuron_scores_are_autograds_and_their_patch_is_exact(checkpoint):
    model, reference = cmc.load(checkpoint, dtype="float32"), theirs(checkpoint)
    pairs = [Pair([1, 2, 9 + n, 4, 5 + n], [1, 2, 30 + n, 4, 5 + n]) for n in range(5)]
    result = model.explain(
        task_of(model, pairs), model.attribute(task_of(model, pairs), "eap"), components=["m0", "m2"]
    )
    for name in "m0", "m2":
        own, neurons, scores, effects = result[name], f"{name}.neurons", [], []
        top = [n.index for n in own.neurons if n.score * own.score > 0][: own.top_neurons.count]
        for pair in pairs:
            clean, corrupt = (seen(reference, side, [neurons])[neurons] for side in (pair.clean, pair.corrupt))
            logits = hooked_logits(reference, pair.clean, {neurons: lambda _, x=clean.requires_grad_(): x})[-1]  # noqa: B008
            (gradient,) = torch.autograd.grad(logits[HIGH].mean() - logits[LOW].mean(), clean)
            scores.append((gradient * (clean - corrupt)).sum(0).detach())
            patched = clean.detach().index_copy(1, torch.tensor(top), corrupt[:, top])[None]
            with editing(reference, {neurons: lambda _, patched=patched: patched}):
                after = plain_metric(reference, pair.clean)
            effects.append(after - plain_metric(reference, pair.clean))
        expected = torch.stack(scores).mean(0)
        assert error([n.score for n in own.neurons], expected[[n.index for n in own.neurons]]) < 1e-4
        assert own.top_neurons.effect.value == pytest.approx(fmean(effects), abs=1e-4)
        assert expected[top[:-1]].sum() / own.score < 0.5 <= expected[top].sum() / own.score


@pytest.mark.parametrize(
    ("metric", "options"),
    [
        ("logit-diff", {"steps": "auto"}),
        ("kl", {"method": "secant"}),
        ("log-prob", {}),
        ("prob-diff", {"method": "gim"}),
    ],
)
def test_parts_sum_to_the_scores_whatever_the_method_and_the_batches(metric, options):
    model, small = (cmc.load(TINY, dtype="float32", memory=memory) for memory in (None, 1))
    task = task_of(model, metric=metric)
    found = model.attribute(task, **options)
    result = model.explain(task, found, top=1000)
    for each in result.components:
        assert each.score == pytest.approx(found.components[each.name], abs=1e-6)
        by_pair = found.outgoing[:, model.graph.row(each.name) - 1]
        assert (each.highest[0].score, each.lowest[0].score) == (by_pair.max(), by_pair.min())
        if each.neurons:
            assert sum(neuron.score for neuron in each.neurons) == pytest.approx(each.score, abs=1e-4)
        for example in result.examples:
            assert sum(example.components[each.name].scores) == pytest.approx(by_pair[example.pair].item(), abs=1e-4)
    assert result.layers[-1].gap.value == pytest.approx((found.clean - found.corrupt).mean().item(), abs=1e-4)

    lines = [describe(each, result)["Reads"] for each in result.components]
    assert all(("differ in length" in line) == ("through k" in line and " input (" in line) for line in lines)

    def figures(explanation):
        attention = [row.corrupt.value for each in explanation.components for row in each.attends_by_position or ()]
        return attention + [layer.clean.interval[0] for layer in explanation.layers]

    assert figures(small.explain(task, found, top=1000)) == pytest.approx(figures(result), abs=1e-4)


def test_half_precision_keeps_small_differences(native_half):
    results = []
    for dtype in "float32", "bfloat16":
        model = cmc.load(TINY, dtype=dtype)
        result = model.explain(task_of(model), top=1000)
        neurons = sorted(result["m0"].neurons, key=lambda neuron: neuron.index)
        results.append(([result[name].correct.value for name in model.graph.components], [n.score for n in neurons]))
    assert all(error(half, full) < 0.05 for full, half in zip(*results, strict=True))


def test_joined_scores_keep_the_samples_of_the_whole():
    model = cmc.load(TINY, dtype="float32")
    task = task_of(model)
    whole, joined = model.attribute(task), model.attribute(task[:4]).join(model.attribute(task[4:]))
    assert whole.samples == joined.samples and torch.equal(whole.peaks, joined.peaks)
    assert error(joined.sampled, whole.sampled) < 1e-4 and error(joined.neurons, whole.neurons) < 1e-4


def test_roles_and_excerpts():
    pair = Pair([0, 5, 9, 7, 9, 1, 2, 3], [0, 5, 9, 7, 8, 4, 4, 1, 2, 3])
    roles = roles_of(pair, Example(pair, [5], [9]))
    assert roles[:5] == [
        "first token",
        "correct answer",
        "incorrect answer",
        "position -7",
        "repeated incorrect answer",
    ]
    assert roles[5:] == ["changed token", "changed token", "position -3", "position -2", "last token"]
    assert excerpt(pair, roles, lambda tokens: "".join(map(str, tokens))) == "0597[9 → 844]123"
    assert by_position(Pair([1] * 40, [2] * 40))[7:9] == ["earlier positions", "position -32"]


def test_bad_requests_and_identical_prompts():
    model = cmc.load(TINY, dtype="float32")
    task = task_of(model)
    for options, message in [
        ({"found": model.attribute(task[:3])}, "not of this task"),
        ({"found": model.attribute(task_of(model, metric="kl"))}, "of the metric kl"),
        ({"components": "a99.h0"}, "no component"),
        ({"top": 0}, "nothing to explain"),
    ]:
        with pytest.raises(InputError, match=message):
            model.explain(task, **options)
    same = task_of(model, [Pair([1, 2], [1, 2])])
    found = model.attribute(same)
    result = model.explain(same, found, components="m0")
    assert result["m0"].top_neurons is None and b"told from zero" in cmc.explore(found, result).content


def test_a_study_is_explained_by_role_and_its_page_is_kept_up(run, capsys):
    assert cli("explain", run, "--top", 3, "--component", "a0.h1", "--component", "m1") is None
    printed, result = " ".join(capsys.readouterr().out.split()), cmc.load_run(run).explanation
    assert "straight to the logits" in printed and "distractor control" in printed and len(result.components) <= 5
    stored = {each["name"]: each for each in read(run / "explanation.json")["components"]}
    assert "attends" in stored["a0.h1"] and set(stored["m1"]["neurons"][0]) == {"index", "score"}
    records = {record.question: record for record in cmc.load_run(run).records}
    for example in result.examples:

        def text(role, side=0, example=example):
            return "".join(t or "" for t, own in zip(example.tokens[side], example.roles, strict=True) if own == role)

        record = records[text("question")]
        assert (text("answer"), text("answer", 1)) == (record.answer, record.injected)
        assert text("confidence request") == "How confident are you that this is correct, from 0 to 99?"
        assert example.text.startswith(record.question)

    page = (run / "explore.html").read_bytes()
    assert str(run).encode() not in page
    assert cli("validate", run, "--k", 20, "--no-control") is None
    assert b'"sizes":[]' in page and b'"sizes":[{"k":20' in (run / "explore.html").read_bytes()
    capsys.readouterr()
    assert cli("explain", run, "--top", 3, "--component", "m1", "--component", "a0.h1") is None
    assert "Explaining" not in capsys.readouterr().err


def test_a_run_from_before_neurons_is_explained_and_left_as_it_was(tmp_path):
    run = shutil.copytree(ROOT / "tests/stored/0.2.2/pairs", tmp_path / "run")
    before = contents(run)
    assert cli("explain", run, "--model", TINY, "--component", "m0") is None
    loaded = cmc.load_run(run)
    assert sum(n.score for n in loaded.explanation["m0"].neurons) == pytest.approx(
        loaded.attribution.components["m0"], abs=1e-4
    )
    assert before.items() <= contents(run).items()


@pytest.mark.slow
def test_gpt2s_name_mover_negative_mover_and_duplicate_token_head():
    model = cmc.load("openai-community/gpt2", dtype="float32")
    result = model.explain(model.built_in_task("ioi", 16))
    mover, negative, duplicate = result["a9.h9"], result["a10.h7"], result["a3.h0"]
    for head in mover, negative:
        assert head.query == "last token"
        assert head.attends[0].to == "correct answer"
    assert mover.correct.interval[0] > 0.5 and negative.correct.interval[1] < -0.3
    assert duplicate.query == "repeated incorrect answer" and abs(duplicate.direct_share) < 0.01
    assert duplicate.attends[0].to == "incorrect answer"
