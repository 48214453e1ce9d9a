"""The figures and sentences of an explanation agree with its stored values."""

import re
from dataclasses import replace

import pytest
from support import HIGH, LOW, TINY, awkward_pairs

import cmc
from cmc.report.explanation import _neurons
from cmc.report.findings_explanation import describe


@pytest.fixture(scope="module")
def explanation():
    model = cmc.load(TINY, dtype="float32")
    pairs = awkward_pairs()
    answers = [[HIGH] * len(pairs), [LOW] * len(pairs)]
    task = model.task([pair.clean for pair in pairs], [pair.corrupt for pair in pairs], *answers)
    return model.explain(task, top=0, components=["m0", "m1", "m2"])


def test_neuron_curves_reach_half_at_the_counts_in_the_table(explanation):
    mlps = explanation.components
    score_axes, magnitude_axes = _neurons(mlps).figure.axes
    for axes, field in (score_axes, "count"), (magnitude_axes, "by_magnitude"):
        for mlp, line in zip(mlps, axes.lines[: len(mlps)], strict=True):
            expected_count = getattr(mlp.top_neurons, field)
            counts, fractions = line.get_data()
            assert counts[fractions >= 0.5][0] == expected_count
            assert counts[line.get_markevery()].tolist() == [expected_count]
            assert fractions[-1] == pytest.approx(1)


@pytest.mark.parametrize(
    ("direct_score", "expected_percentages", "expected_scores"),
    [
        (1.5, ["75%"], ["+1.5"]),
        (-0.001, ["0%"], ["-0.001"]),
        (-0.26, [], ["+2", "-0.26", "+2.26"]),
        (8.3, [], ["+2", "+8.3", "-6.3"]),
    ],
)
def test_direct_score_is_a_percentage_only_between_0_and_100(
    explanation, direct_score, expected_percentages, expected_scores
):
    component = replace(explanation["m0"], score=2.0, direct=direct_score)
    first_sentence = describe(component, explanation)["Writes"].partition(". ")[0]
    assert re.findall(r"-?\d+%", first_sentence) == expected_percentages
    assert re.findall(r"[+-][\d.]+", first_sentence) == expected_scores
