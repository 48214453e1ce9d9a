"""The documented examples run and show what their pages say, and the pages link to what exists."""

import re
import tempfile

import pytest
import torch
from support import ROOT, error

import cmc
from cmc.api import Model
from cmc.pipeline.study import Study

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
API, RECIPES = ROOT / "docs" / "python.md", ROOT / "docs" / "recipes.md"


def examples(text):
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)


def executed(text, names):
    for example in examples(text):
        exec(example, names)
    return names


@pytest.mark.slow
def test_the_python_examples(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert len(examples(API.read_text())[0].splitlines()) <= 10
    names = executed(API.read_text(), {})
    assert (names["found"].clean > names["found"].corrupt).all()
    assert names["curve"][0].faithfulness < 0.5 < names["curve"][1].faithfulness
    assert names["seen"]["m8.neurons"][0].shape == (len(names["model"].tokens(names["clean"][0])), 1536)
    assert error(names["last"][0], names["seen"]["resid.8"][0][-1]) < 0.05
    assert names["scale"].grad != 0 and names["without"].shape == names["edited"].shape
    mary, john = (names["model"].tokenizer.encode(name)[0] for name in (" Mary", " John"))
    assert names["after"][mary] - names["after"][john] < names["before"][mary] - names["before"][john]
    assert names["at_the_name"].effect < -1 and 0 < names["both"].sum() < 500
    assert torch.equal(names["run"].attribution.scores, names["found"].scores)
    assert names["validation"].curve[0].faithfulness < 0.5 < names["validation"].curve[1].faithfulness
    assert names["explanation"]["m0"].top_neurons.effect.value < 0 and b"Attends" in names["page"].content
    assert names["values"].clean > names["values"].corrupt
    assert names["changes"].shape == (300, 1)


def test_the_api_page_shows_every_public_call():
    calls = [f"cmc.{name}" for name, value in vars(cmc).items() if getattr(value, "__module__", "") == "cmc"]
    calls = [call for call in calls if not call.startswith("cmc._")]
    for prefix, kind in ("model", Model), ("study", Study):
        calls += [f"{prefix}.{name}" for name in dir(kind) if name[0] != "_" and callable(getattr(kind, name))]
    assert [call for call in calls if f"{call}(" not in API.read_text()] == ["model.copy_of", "study.listener"]


@pytest.fixture(scope="module")
def recipe():
    """Runs the recipe under a heading, with nothing but the page's first block before it."""
    first, *sections = RECIPES.read_text().split("\n## ")
    shared, by_heading = executed(first, {}), dict(section.split("\n", 1) for section in sections)
    assert len(by_heading) == 8
    return lambda heading: executed(by_heading[heading], dict(shared))


def test_the_logit_lens(recipe):
    names = recipe("A logit lens")
    assert (names["lens"].argmax(-1) == names["mary"]).tolist() == [False] * 10 + [True] * 3
    assert torch.allclose(names["lens"][-1], names["model"].logits(names["clean"]).softmax(-1), atol=1e-4)


def test_the_attention_pattern(recipe):
    names = recipe("An attention pattern")
    weights, positions = names["pattern"][-1].topk(2)
    assert [names["model"].tokens(names["clean"])[n] for n in positions] == [" Mary", "<|endoftext|>"]
    assert weights.tolist() == pytest.approx([0.66, 0.19], abs=0.01)


def test_the_neurons_top_prompts(recipe):
    names = recipe("A neuron's top prompts")
    tokens = [names["model"].tokens(question)[values.argmax()] for values, question in names["top"]]
    assert tokens == [" Canadian", " Indonesian", " Australia", " Egyptian", " US"]
    assert len(names["questions"]) == 304


@pytest.mark.slow
def test_activation_patching(recipe):
    patched = recipe("Activation patching by layer and position")["patched"]
    assert (patched[:, :10] + 2.31).abs().max() < 0.01
    assert (patched > 2.9).nonzero().tolist() == [[0, 10], [1, 10], [2, 10], [3, 10], [5, 14], [6, 14]]
    assert (patched[4, [10, 14]] - patched[4, 0]).tolist() == pytest.approx([3.6, 1.9], abs=0.05)


def test_the_probe(recipe):
    accuracy = recipe("A probe on the residual stream")["accuracy"]
    assert (accuracy["resid.0"], accuracy["resid.8"]) == (0.5, 1)


def test_the_steering_vector(recipe):
    assert recipe("Your own steering vector")["steered"] == pytest.approx({-1: -0.6, 0: 2.0, 1: 5.4}, abs=0.05)


def test_the_gradient(recipe):
    names = recipe("A gradient with respect to an activation")
    assert names["estimates"][[10, 14]].tolist() == pytest.approx([1.1, 1.7], abs=0.05)
    step = 0.01 * (names["on_clean"] - names["on_corrupt"])
    up, down = (
        names["logit_difference"](names["model"].forward(names["corrupt"], {"resid.8": each.add}))
        for each in (step, -step)
    )
    assert float(names["estimates"].sum()) == pytest.approx(float(up - down) / 0.02, rel=0.01)


@pytest.mark.slow
def test_the_circuit_before_and_after_a_fine_tune(recipe):
    names = recipe("The circuit before and after a fine-tune")
    assert (names["before"].clean > 2).all() and (names["after"].clean < -2).all()
    assert names["shared"][0] < 50 and names["shared"][1] == pytest.approx(75, abs=1)


def test_no_other_page_has_examples_that_go_untested():
    assert {page for page in PAGES if examples(page.read_text())} == {API, RECIPES}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
