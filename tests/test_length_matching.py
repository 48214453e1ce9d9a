"""The default pairs cancel the response to the answers' lengths."""

import json
import random

import pytest
from support import cli, read, read_lines

from cmc.engine.pairs import Pair
from cmc.engine.task import Example
from cmc.study.discovery import halves_of
from cmc.study.length_matching import select_length_matched


def get_difference(example):
    return len(example.pair.corrupt) - len(example.pair.clean)


@pytest.mark.parametrize("max_count", [None, 1, 8, 31, 1000])
@pytest.mark.parametrize("seed", range(3))
def test_a_score_that_follows_length_cancels(seed, max_count):
    rng = random.Random(seed)
    examples = [Example(Pair([index] * 20, [0] * (20 + round(rng.gauss(-2, 3))))) for index in range(1, 150)]
    selected = select_length_matched(examples, max_count)
    differences = list(map(get_difference, selected))
    assert sum(map(get_difference, examples)) < -150
    assert sorted(differences) == sorted(-difference for difference in differences)
    assert list(map(abs, differences)) == sorted(map(abs, differences))
    assert 0 < len(selected) <= (max_count or len(examples))
    half_sum = sum(difference for difference, half in zip(differences, halves_of(selected), strict=True) if half)
    assert abs(half_sum) <= max(differences)


def test_every_pair_with_a_match_is_used():
    differences = [-5, 1, 0, -1, -1, 2, 0, -2, 3]
    examples = [Example(Pair([1] * 9, [2] * (9 + difference))) for difference in differences]
    assert list(map(get_difference, select_length_matched(examples, None))) == [0, 0, 1, -1, -2, 2]


def run_attribute(digit_model, directory, truths, *flags):
    """Return the error message, if any. The model's own answers are one token long. Each question is asked twice."""
    rows = [{"question": f"q{index}{end}", "answer": truth} for index, truth in enumerate(truths) for end in "?."]
    dataset_path = directory / "questions.jsonl"
    dataset_path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = ["--model", digit_model, "--dataset", dataset_path, "--dtype", "float32", "--method", "secant"]
    return cli("attribute", *settings, "--tau", 1e6, "--bucket", 3, *flags)


def read_differences(run_directory):
    return [len(row["corrupt"]) - len(row["clean"]) for row in read_lines(run_directory / "pairs.jsonl")]


def test_only_the_default_matches_lengths(digit_model, tmp_path):
    truths = ["xyz", "x"] * 6
    assert run_attribute(digit_model, tmp_path, truths, "--out", tmp_path / "default") is None
    assert read_differences(tmp_path / "default") == [0] * 6
    summary = read(tmp_path / "default" / "attribution.json")
    assert summary["equal_length_pair_count"] == summary["pairs"]
    for flags, copy_count in ((["--lengths", "any"], 1), (["--protocol", "paper"], 2)):
        run_directory = tmp_path / flags[1]
        assert cli("attribute", "--from", tmp_path / "default", *flags, "--out", run_directory) is None
        assert sorted(read_differences(run_directory)) == sorted([0, 2] * 6 * copy_count)


def test_pairs_that_all_differ_one_way_are_refused(digit_model, tmp_path):
    assert "--lengths any" in run_attribute(digit_model, tmp_path, ["xyz"] * 6, "--out", tmp_path / "run")
    assert len(read_lines(tmp_path / "run" / "records.jsonl")) == 12
