"""A replaced file keeps its permissions, and the intervention holds no local path."""

import os
import shutil
import stat

import pytest
from support import cli, read_lines

import cmc
from cmc.files import get_display_name, write_whole
from cmc.results.folder import CALIBRATION, INTERVENTION, REPORT, RunFolder
from cmc.study.intervention import Intervention


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666, 0o400], ids=oct)
def test_a_replaced_file_and_its_temporary_copy_have_the_original_mode(tmp_path, mode):
    path = tmp_path / "file"
    path.touch()
    path.chmod(mode)
    scratch = tmp_path / "scratch"
    scratch.write_bytes(b"left by a killed process")

    def generate_content():
        assert get_mode(scratch) == mode
        yield b"new"

    write_whole(path, generate_content(), scratch)
    assert (path.read_bytes(), get_mode(path)) == (b"new", mode)


def test_a_new_file_has_the_default_mode(tmp_path):
    (tmp_path / "reference").touch()
    write_whole(tmp_path / "file", b"")
    assert get_mode(tmp_path / "file") == get_mode(tmp_path / "reference")


def test_group_access_does_not_pass_to_another_group(tmp_path, monkeypatch):
    def refuse_chown(*arguments):
        raise PermissionError

    status = list(tmp_path.stat())
    status[stat.ST_MODE] = stat.S_IFREG | 0o640
    status[stat.ST_GID] += 1
    monkeypatch.setattr(os, "chown", refuse_chown)
    write_whole(tmp_path / "file", b"", replaced=os.stat_result(status))
    assert get_mode(tmp_path / "file") == 0o600


def test_asking_again_keeps_the_mode_of_the_replies(recalibrated, tmp_path):
    (tmp_path / "questions.jsonl").write_text('{"question": "Why?"}')
    replies = tmp_path / "replies.jsonl"
    cmc.ask_file(recalibrated, tmp_path / "questions.jsonl", replies)
    replies.chmod(0o600)
    cmc.ask_file(recalibrated, tmp_path / "questions.jsonl", replies, steer=True)
    assert "raw" in read_lines(replies)[0]
    assert get_mode(replies) == 0o600
    assert get_mode(tmp_path / ".replies.jsonl.cmc") == 0o700


def test_a_result_that_is_invalidated_and_rewritten_keeps_its_mode(tmp_path):
    run_directory = RunFolder(tmp_path)
    names = [CALIBRATION, INTERVENTION, REPORT]
    for name in names:
        run_directory.write(name, b"old")
        (tmp_path / name).chmod(0o600)
    run_directory.forget(CALIBRATION)
    assert not any(map(run_directory.has, names))
    for name in names:
        run_directory.write(name, b"new")
    assert [get_mode(tmp_path / name) for name in names] == [0o600] * 3


def test_a_display_name_keeps_a_hub_id_and_drops_directories():
    names = ["gpt2", "Qwen/Qwen2.5-3B", "/home/ann/model/", "./model", "~/models/model", "C:\\Users\\ann\\model"]
    assert list(map(get_display_name, names)) == ["gpt2", "Qwen/Qwen2.5-3B", *["model"] * 4]


def test_the_intervention_holds_no_path_and_the_run_finds_its_model(recalibrated, digit_model, tmp_path):
    path = shutil.copy(recalibrated / "intervention.safetensors", tmp_path / "copy.safetensors")
    assert os.fsencode(digit_model.parent) not in path.read_bytes()
    assert Intervention.load(path).settings.model == digit_model.name
    assert Intervention.load(recalibrated).settings == cmc.load_run(recalibrated).settings
    assert "--model" in cli("ask", path, "Why?")
    assert cli("ask", path, "Why?", "--model", digit_model) is None
