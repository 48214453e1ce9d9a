"""The report's files: unique names, and recovery from a kill at any point of a rewrite."""

import base64
import itertools
import os
import re
import shutil
from pathlib import Path

import pytest
from support import ROOT, cli, contents

from cmc.pipeline import reports
from cmc.report import page
from cmc.report.blocks import Chart, Note, Table
from cmc.results.folder import EXPLANATION, EXPLORE, REPORT, VALIDATION, RunFolder

STORED_STUDY = ROOT / "tests" / "stored" / "0.6.0" / "study"


def test_each_figure_of_a_report_on_several_runs_has_its_own_image(tmp_path, monkeypatch):
    monkeypatch.setattr(page, "images", lambda figure: {"png": figure.axes[0].get_xlabel().encode(), "pdf": b""})
    runs = [shutil.copytree(STORED_STUDY, tmp_path / name / "study") for name in ("first", "second")]
    assert cli("report", *runs) is None
    html = (runs[0] / REPORT).read_text(encoding="utf-8")
    anchors = re.findall(' id="([^"]+)"', html)
    assert len(anchors) == len(set(anchors))
    images = dict(re.findall('<img alt="([^"]+)" src="data:image/png;base64,([^"]*)"', html))
    assert base64.b64decode(images["Where each circuit lies"]) == b"Layer that the edges leave"
    assert len(images) == len(list(runs[0].glob("report/figures/*.png")))
    assert "second/study" in html and tmp_path.name not in html


def test_blocks_with_the_same_name_are_renamed():
    charts = [Chart(name, "", "", None) for name in ("layers", "layers-2", "Layers")]
    table = Table("layers", "", "", {}, [])
    sections = page.assign_unique_names({"first": [*charts[:2], table], "second": [charts[2], table, Note("")]})
    assert [block.name for block in sections["first"]] == ["layers", "layers-2", "layers"]
    assert [block.name for block in sections["second"][:2]] == ["Layers-3", "layers-2"]


class Killed(BaseException):
    """Raised by every file operation after the kill, so that no cleanup code can change the run."""


def run_until_killed(command, directory, operation_count):
    """Run `command` with only its first `operation_count` renames and removals. Return whether it was killed."""
    counter = itertools.count()

    def limit_calls(operation):
        def call_unless_killed(*args, **kwargs):
            if next(counter) >= operation_count:
                raise Killed
            return operation(*args, **kwargs)

        return call_unless_killed

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Path, "replace", limit_calls(Path.replace))
        patch.setattr(Path, "unlink", limit_calls(Path.unlink))
        try:
            run_command(command, directory)
        except Killed:
            return True
    return False


def run_command(command, directory):
    folder = RunFolder(directory)
    with reports.keeping_up(folder, lambda message: None):
        command(folder)


def publish_validation(folder, version="new"):
    folder.publish(VALIDATION, folder.kept(VALIDATION, {"version": version}, lambda _: {}))


def write_report(folder):
    reports.write_report([folder])


def read_version(folder):
    return folder.read_json(VALIDATION)["options"]["version"].encode()


@pytest.fixture
def reported_run(tmp_path, monkeypatch):
    """A run whose pages and table hold the version of its validation, which is much faster than drawing them."""

    def write_versioned_report(folders):
        version = read_version(folders[0])
        folders[0].write_report(version, {f"report/tables/{version.decode()}.csv": version})

    monkeypatch.setattr(reports, "write_report", write_versioned_report)
    monkeypatch.setattr(reports, "write_page", lambda folder: folder.write(EXPLORE, read_version(folder)))
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    folder = RunFolder(tmp_path / "original")
    folder.write("run.json", (STORED_STUDY / "run.json").read_bytes())
    folder.write_json(EXPLANATION, {})
    publish_validation(folder, "old")
    write_report(folder)
    reports.write_page(folder)
    return folder.path


def read_files(directory):
    return {path.relative_to(directory): content for path, content in contents(directory).items()}


@pytest.mark.parametrize("command", [publish_validation, write_report])
def test_a_kill_at_any_point_loses_no_page_and_leaves_no_stale_one(command, reported_run, tmp_path):
    expected_directory = shutil.copytree(reported_run, tmp_path / "expected")
    run_command(command, expected_directory)
    for operation_count in itertools.count():
        directory = shutil.copytree(reported_run, tmp_path / str(operation_count))
        if not run_until_killed(command, directory, operation_count):
            break
        version = read_version(RunFolder(directory))
        for path in [directory / REPORT, directory / EXPLORE, *directory.glob("report/tables/*")]:
            assert not path.exists() or path.read_bytes() == version
        assert list(directory.glob("report*.html")) and list(directory.glob("explore*.html"))

        run_command(lambda folder: None, directory)  # any later command rebuilds the pages
        assert (directory / REPORT).read_bytes() == (directory / EXPLORE).read_bytes() == version
        run_command(command, directory)
        assert read_files(directory) == read_files(expected_directory)
    assert operation_count > 4
