"""Where a component acts, on a model in which that is known."""

import pytest
import torch
from support import PAIRS, TINY, cli, read, theirs

import cmc
from cmc.results.attribution_summary import Position
from cmc.results.sites import Region, find_site


@pytest.mark.parametrize(
    ("scores", "region", "fraction"),
    [
        ([1.0, 2.0, 0.0, 1.0], Region.DIFFERING, 0.75),
        ([1.0, -1.0, -3.0, 1.0], Region.FOLLOWING, 0.75),
        ([0.0, 1.0, 1.0, -2.0], Region.LAST, 0.5),
    ],
)
def test_the_site_is_the_region_with_the_largest_score(scores, region, fraction):
    positions = [Position(index - 4, 8, "x", 1.0, differs) for index, differs in enumerate([1.0, 0.25, 0.0, 0.0])]
    site = find_site(torch.tensor(scores), positions)
    assert (site.region, site.fraction) == (region, fraction)


def test_an_mlp_that_acts_on_the_differing_tokens_is_not_a_relay(tmp_path):
    """Without layer 0's attention, m0 differs only where the tokens do, so its effect at the last position is zero."""
    reference_model = theirs(TINY)
    reference_model.model.layers[0].self_attn.o_proj.weight.zero_()
    reference_model.save_pretrained(tmp_path / "model")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (tmp_path / "model" / name).write_bytes((TINY / name).read_bytes())
    flags = ["--model", tmp_path / "model", "--pairs", PAIRS, "--metric", "tsld", "--dtype", "float32"]
    assert cli("attribute", *flags, "--out", tmp_path / "run") is None
    assert cli("validate", tmp_path / "run", "--k", 10) is None

    (effect,) = (row for row in read(tmp_path / "run" / "validation.json")["components"] if row["name"] == "m0")
    study = cmc.open_study(tmp_path / "run")
    task = study.model.read_task(tmp_path / "run" / "pairs.jsonl")
    assert effect["effect"] == pytest.approx(0, abs=1e-5)
    assert effect["all_positions_effect"] == pytest.approx(study.model.patch(task, "m0").effect, abs=1e-4)
    assert abs(effect["all_positions_effect"]) > 0.01
    assert not effect["relay"]
    site = study.results().attribution.locate_component("m0")
    assert (site.region, site.fraction) == (Region.DIFFERING, pytest.approx(1, abs=1e-4))
