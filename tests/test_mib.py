"""CPR and CMD against MIB's own evaluation code."""

import json

import pytest
from support import PAIRS, TINY, read_lines

import cmc

# From `evaluate_area_under_curve` of hannamw/MIB-circuit-track (commit b759df3) on TransformerLens 2.18, given the
# same scores. For mean ablation it was given the first-token and later-token means of TransformerLens's activations.
EXPECTED_SUMMARIES = {
    ("edge", "corrupt"): {"cpr": 1.337853, "cmd": 0.214323},
    ("edge", "zero"): {"cpr": -3.754759, "cmd": 1.806919},
    ("edge", "mean"): {"cpr": 1.720801, "cmd": 1.554521},
    ("node", "corrupt"): {"cpr": 0.333890, "cmd": 0.682225},
    ("node", "zero"): {"cpr": 1.139498, "cmd": 1.786829},
    ("node", "mean"): {"cpr": 4.157567, "cmd": 3.424751},
}


def attribute_pairs(output_directory, pairs_path, metric):
    study = cmc.new_study(
        out=output_directory, model=str(TINY), pairs=str(pairs_path), metric=metric, dtype="float32", rule="left"
    )
    study.attribute()
    return study


@pytest.fixture(scope="module")
def golden_study(tmp_path_factory):
    return attribute_pairs(tmp_path_factory.mktemp("mib") / "run", PAIRS, "tsld")


@pytest.mark.parametrize(("level", "ablation"), EXPECTED_SUMMARIES)
def test_summaries_match_mib(golden_study, level, ablation):
    validation = golden_study.validate([5], mib=True, level=level, ablation=ablation, random_circuits=0)
    assert validation.mib == pytest.approx(EXPECTED_SUMMARIES[level, ablation], rel=1e-3)


def test_summaries_do_not_depend_on_which_answer_is_correct(tmp_path):
    summaries = []
    for correct, incorrect in ("79", "97"):
        pairs_path = tmp_path / f"{correct}.jsonl"
        rows = [row | {"correct": correct, "incorrect": incorrect} for row in read_lines(PAIRS)]
        pairs_path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        study = attribute_pairs(tmp_path / correct, pairs_path, "logit-diff")
        summaries.append(study.validate([5], mib=True, random_circuits=0).mib)
    assert summaries[0]["cpr"] is not None
    assert summaries[0] == pytest.approx(summaries[1], abs=1e-4)
