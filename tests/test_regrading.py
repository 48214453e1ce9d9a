"""A new run does not inherit grades that the current grader would not give."""

import json

from support import read_lines

import cmc


def test_changed_grades_are_not_reused(digit_model, tmp_path):
    dataset_path = tmp_path / "questions.jsonl"
    rows = [{"question": f"Q{index}?", "answer": "3", "reply": rf"\boxed{{{3 + index}}}"} for index in range(2)]
    dataset_path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    stored_run = tmp_path / "stored"
    cmc.new_study(model=digit_model, dataset=dataset_path, columns=["model_answer=reply"], out=stored_run).elicit()
    records_path = stored_run / "records.jsonl"
    # A record of release 0.6.0 has no `truncated` value.
    stale_records = [record | {"correct": True, "truncated": None} for record in read_lines(records_path)]
    records_path.write_text("".join(json.dumps(record) + "\n" for record in stale_records))

    new_records = cmc.new_study(earlier=stored_run, out=tmp_path / "new").elicit()

    assert [record.correct for record in new_records] == [True, False]
    assert [record.correct for record in cmc.load_run(stored_run).records] == [True, True]
