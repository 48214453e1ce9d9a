"""MIB's pair layouts, numbers that are not token ids, and the size limit of the built-in tasks."""

import re
from pathlib import Path

import pytest
from data_files import encode
from support import SMOLLM2

import cmc
from cmc.errors import InputError
from cmc.models.checkpoint import Checkpoint
from cmc.models.tokenizer import Tokenizer
from cmc.study import built_in
from cmc.study.own_pairs import OwnPair, load_pairs, naming_advice

CASES = Path(__file__).parent / "cases"
GPT2 = "openai-community/gpt2"
PROMPT_COLUMNS = ["clean=prompt", "corrupt=other.prompt"]


@pytest.fixture(scope="module")
def checkpoints():
    """The tokenizer and the config of each model, without its weights."""
    checkpoints = {name: Checkpoint.find(name) for name in (GPT2, SMOLLM2)}
    return {name: (Tokenizer(checkpoint.folder), checkpoint.config) for name, checkpoint in checkpoints.items()}


def decode_example(pair, tokenizer, config):
    example = pair.example(tokenizer, config, "logit-diff")
    return [tokenizer.decode(tokens) for tokens in (example.pair.clean, example.high, example.low)]


def write_records(directory, records, suffix=".jsonl"):
    path = directory / f"pairs{suffix}"
    path.write_bytes(encode(records, suffix))
    return path


@pytest.mark.parametrize(
    ("name", "answer_column", "expected"),
    [("pairs-number-labels.jsonl", "label", [" 27", " 53"]), ("pairs-option-keys.jsonl", "answerKey", [" A", " 1"])],
)
def test_mib_layouts_load_with_and_without_flags(checkpoints, name, answer_column, expected):
    answer_columns = [f"correct={answer_column}", f"incorrect=other.{answer_column}"]
    for columns in ([], PROMPT_COLUMNS[1:], PROMPT_COLUMNS, PROMPT_COLUMNS + answer_columns):
        assert decode_example(load_pairs(CASES / name, columns)[0], *checkpoints[GPT2])[1:] == expected


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_mib_default_counterfactual_and_unpaired_rows(tmp_path, caplog, suffix):
    counterfactuals = [None, {"prompt": "2 + 1 is ", "label": 3}, {"prompt": "4 + 4 is ", "label": 8}]
    record = {"prompt": "1 + 2 is ", "label": 3, "ones_op1_counterfactual": {"prompt": "5 + 2 is ", "label": 7}}
    path = write_records(tmp_path, [record | {"random_counterfactual": value} for value in counterfactuals], suffix)
    (pair,) = load_pairs(path)
    assert (pair.clean, pair.corrupt, pair.correct, pair.incorrect) == ("1 + 2 is", "4 + 4 is", (" 3",), (" 8",))
    assert [entry.args for entry in caplog.records] == [(2, 3, "random_counterfactual", 1, 1)]
    assert load_pairs(path, limit=1) == [pair]
    assert [pair.incorrect for pair in load_pairs(path, ["corrupt=ones_op1_counterfactual.prompt"])] == [(" 7",)] * 3


def test_mib_indirect_object_layout(tmp_path):
    record = {
        "prompt": "When Ann and Bob met, Bob gave it to",
        "metadata": {"indirect_object": "Ann", "subject": "Bob"},
        "abc_counterfactual": {"prompt": "When Ann and Bob met, Tom gave it to"},
        "s2_io_flip_counterfactual": {"prompt": "When Ann and Bob met, Ann gave it to"},
    }
    (pair,) = load_pairs(write_records(tmp_path, [record]))
    assert pair.corrupt == record["s2_io_flip_counterfactual"]["prompt"]
    assert (pair.correct, pair.incorrect) == ((" Ann",), (" Bob",))


@pytest.mark.parametrize(
    "fields",
    [
        {"label": 1, "first": {"prompt": "b", "label": 2}, "second": {"prompt": "c", "label": 3}},
        {"answerKey": 2, "choices": {"label": ["A", "B"]}, "other": {"prompt": "b"}},
        {"label": 1, "other": {"prompt": "b", "label": 1}},
    ],
)
def test_ambiguous_or_broken_mib_record_is_refused(tmp_path, fields):
    with pytest.raises(InputError, match="line 1"):
        load_pairs(write_records(tmp_path, [{"prompt": "a"} | fields]))


def test_numbers_are_compared_at_their_first_different_digit(checkpoints):
    pair = OwnPair("12 + 15 =", "12 + 11 =", "pair 1", (" 27",), (" 23",))
    assert decode_example(pair, *checkpoints[SMOLLM2]) == ["12 + 15 = 2", "7", "3"]
    with pytest.raises(InputError):
        decode_example(OwnPair("It is", "It was", "pair 1", (" New York",), (" New Delhi",)), *checkpoints[SMOLLM2])


def test_years_are_not_token_ids():
    with pytest.raises(InputError, match="1423"):
        load_pairs(CASES / "pairs-year-as-id.csv")
    assert [pair.label for pair in load_pairs(CASES / "pairs-year-as-id.csv", labelled=True)[:2]] == ["23", "47"]


@pytest.mark.parametrize("labels", [(0, 1), (1, 5)])
def test_class_labels_are_not_token_ids(tmp_path, labels):
    records = [{"clean": "It was great", "corrupt": "It was awful", "correct_idx": label} for label in labels]
    with pytest.raises(InputError, match="line 1"):
        load_pairs(write_records(tmp_path, records, ".jsonl"))
    tokenized_records = [record | {"clean": [7, 8], "corrupt": [7, 9]} for record in records]
    assert [pair.correct[0] for pair in load_pairs(write_records(tmp_path, tokenized_records))] == list(labels)


@pytest.mark.slow
def test_sums_are_not_token_ids():
    model = cmc.load(GPT2)
    with pytest.raises(InputError, match="line 1"):
        model.read_task(CASES / "pairs-number-labels.jsonl", "log-prob", [*PROMPT_COLUMNS, "correct_idx=label"])
    digit_id = model.tokenizer.digits["4"]
    assert len(model.task(["2+2="], ["2+3="], [digit_id], metric="log-prob")) == 1


def test_advice_for_named_id_columns_gives_their_tokens(checkpoints):
    path = CASES / "pairs-named-ids.csv"
    columns = re.findall(r"--column (\w+=\w+)", naming_advice(load_pairs(path)[0].unknown))
    assert columns == ["correct_idx=verb_idx", "incorrect_idx=other_verb_idx"]
    assert decode_example(load_pairs(path, columns)[0], *checkpoints[GPT2])[1:] == [" are", " is"]
    with pytest.raises(InputError, match="--column correct_idx=verb_idx"):
        load_pairs(path, ["correct=verb_idx"])


@pytest.mark.parametrize("task", ["ioi", "greater-than"])
def test_excessive_limit_is_refused_before_any_pair_is_drawn(checkpoints, monkeypatch, task):
    monkeypatch.setattr(built_in, "OwnPair", None)
    with pytest.raises(InputError, match="--limit"):
        built_in.task_pairs(task, checkpoints[GPT2][0], [], 100_000, seed=0)


@pytest.mark.parametrize(("task", "distinct_count"), [("ioi", 2 * 10 * 9), ("greater-than", 618)])
def test_limit_may_equal_the_number_of_distinct_pairs(checkpoints, monkeypatch, task, distinct_count):
    for name, word_count in {"_NAMES": 10, "_PLACES": 1, "_THINGS": 1, "_EVENTS": 1}.items():
        monkeypatch.setattr(built_in, name, " ".join(getattr(built_in, name).split()[:word_count]))
    for name in ("_MEETINGS", "_SPANS"):
        monkeypatch.setattr(built_in, name, getattr(built_in, name)[:1])
    tokenizer = checkpoints[GPT2][0]
    assert len({pair.clean for pair in built_in.task_pairs(task, tokenizer, [], distinct_count, 0)}) == distinct_count
    with pytest.raises(InputError):
        built_in.task_pairs(task, tokenizer, [], distinct_count + 1, 0)
