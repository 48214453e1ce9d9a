"""Intervals: their coverage by simulation, against SciPy's, and with duplicates."""

import numpy as np
import pytest
import torch
from scipy import stats
from support import TINY, awkward_pairs, cli, error, metric_of, ours, read

from cmc.engine.attribution import attribute
from cmc.engine.graph import Graph
from cmc.engine.intervals import Bootstrap
from cmc.engine.methods import bias
from cmc.results.attribution_summary import stability
from cmc.study.calibration_metrics import calibration_metrics


@pytest.mark.parametrize(("distinct", "copies"), [(60, 1), (8, 1), (12, 5)])
def test_a_mean_is_covered_about_95_times_in_100(distinct, copies):
    bootstrap = Bootstrap(np.arange(distinct).repeat(copies))
    samples = np.random.default_rng(1).normal(size=(600, distinct)).repeat(copies, axis=1)
    assert 0.92 < np.mean([low < 0 < high for _, (low, high) in map(bootstrap.mean, samples)]) < 0.98


def test_two_pairs_repeated_twenty_times_have_no_interval():
    assert Bootstrap("ab" * 20).mean([1, 2] * 20) == (pytest.approx(1.5), None)


def test_correlation_is_pearsons():
    x, noise = np.random.default_rng(0).normal(size=(2, 200))
    (r, bounds), expected = Bootstrap(range(200)).correlation(x, x + noise), stats.pearsonr(x, x + noise)
    assert r == pytest.approx(expected.statistic) and bounds == pytest.approx(expected.confidence_interval(), abs=0.03)
    assert Bootstrap(range(200)).correlation(x, np.full(200, 0.1)) == (None, None)


@pytest.mark.parametrize(("true_ece", "trials"), [(0.0, 200), (0.03, 40), (0.2, 40)])  # 0 is the hardest to cover
def test_the_interval_of_the_ece_holds_its_estimate_and_covers_the_truth(true_ece, trials):
    rng, covered = np.random.default_rng(0), []
    for _ in range(trials):
        confidence = rng.uniform(20, 100, 200)
        found = calibration_metrics(confidence, rng.random(200) < confidence / 100 - true_ece, 0.5)
        assert all(low <= getattr(found, name) <= high for name, (low, high) in found.intervals.items())
        low, high = found.intervals["ece"]
        covered.append(low <= true_ece <= high and high - low < 0.3)
    assert np.mean(covered) >= 0.95


def test_repeated_questions_do_not_narrow_the_calibration_intervals():
    rng = np.random.default_rng(0)
    confidence, correct = rng.uniform(0, 100, 30), rng.random(30) < 0.5
    once = calibration_metrics(confidence, correct, 0.5)
    repeated = calibration_metrics(np.tile(confidence, 9), np.tile(correct, 9), 0.5, [*range(30)] * 9)
    assert error(list(repeated.intervals.values()), list(once.intervals.values())) < 1e-9


def test_score_intervals_are_students_over_the_pairs_own_scores():
    model, pairs = ours(TINY), awkward_pairs()[:8]
    alone = torch.stack([attribute(model, [pair], metric_of(model)).scores for pair in pairs])
    reach = stats.t.ppf(0.975, 7) * torch.from_numpy(stats.sem(alone.numpy()))
    whole, repeated = (attribute(model, pairs * copies, metric_of(model)) for copies in (1, 3))
    joined = attribute(model, pairs[:3], metric_of(model)).join(attribute(model, pairs[3:], metric_of(model)))
    for found in (whole, repeated, joined):
        assert error(found.margins, reach) < 1e-4
        for incident, by_pair in enumerate((found.graph.outgoing(alone), found.graph.incident(alone))):
            expected = np.transpose(stats.ttest_1samp(by_pair.numpy(), 0).confidence_interval())
            assert error(list(found.intervals(bool(incident)).values()), expected) < 1e-4
    few = attribute(model, pairs[:2] * 20, metric_of(model), method="eap")
    assert few.margins is None and set(few.intervals().values()) == {None}


def test_a_runs_intervals_count_duplicates_once(tmp_path, capsys):
    def run(name, copies):
        lines = [f"ab{'c' * n}d,ax{'y' * (n % 2)}d" for n in range(6)] * copies
        (tmp_path / f"{name}.csv").write_text("\n".join(["clean,corrupt", *lines]))
        flags = ["--model", TINY, "--pairs", tmp_path / f"{name}.csv", "--metric", "kl", "--dtype", "float32"]
        assert cli("attribute", *flags, "--out", tmp_path / name) is None
        assert cli("validate", tmp_path / name, "--k", 60) is None
        scored, checked = (read(tmp_path / name / f"{stage}.json") for stage in ("attribution", "validation"))
        assert scored["convergence"]["gaps"] == pytest.approx(scored["convergence"]["gaps"][:6] * copies, abs=1e-5)
        rows = (*scored["components"], *scored["top_edges"], *checked["components"])
        return [*(row["interval"] for row in rows), checked["curve"][0]["intervals"]["faithfulness"]]

    assert error(run("many", 5), run("once", 1)) < 1e-3
    printed = capsys.readouterr().out
    assert "30 pairs (6 distinct)" in printed and "too few pairs to judge" in printed


def test_stability():
    graph, noise = Graph(4, 4), torch.randn(50, 20, generator=torch.Generator().manual_seed(0))
    clear = stability(graph, noise - 9 * (torch.arange(20) < 10), torch.arange(50))
    assert (clear.kept, clear.least, clear.shares) == (10, 10, dict.fromkeys(graph.components[:10], 1))
    assert stability(graph, noise, torch.arange(50)).kept < 7.5
    assert stability(graph, noise, torch.arange(50) % 4) is None


def test_only_a_shortfall_of_the_mean_is_a_failure_to_converge():
    gaps, keys = [1.0] * 40, range(40)
    assert bias([0.5, -0.5] * 20, gaps, keys) is None
    assert bias([2.15, -1.85] * 20, gaps, keys) is None  # which chance explains
    assert bias([0.4, 0.2] * 20, gaps, keys) == pytest.approx(0.3)
    assert bias([0.3], [1.0], [0]) == pytest.approx(0.3) and bias([0.0], [0.0], [0]) is None


def test_a_mean_is_exact_so_that_it_rounds_the_same_everywhere():
    assert Bootstrap(range(2000)).mean([True] * 185 + [False] * 1815).value == 185 / 2000
