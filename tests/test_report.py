"""The report's files, from runs of every kind."""

import base64
import codecs
import csv
import html
import json
import os
import re
import shutil
import subprocess

import matplotlib
import pytest
import safetensors.torch
import torch
from support import PAIRS, TINY, cli, contents, error, read, read_lines

import cmc
from cmc.engine.graph import Graph
from cmc.results.folder import RunFolder
from cmc.study.baselines import BASELINES

HOSTILE = '=1+1 <script>alert(1)</script> {{ 7*7 }} $\\nope{$ 東京 "'


@pytest.fixture(scope="module")
def reported(recalibrated, tmp_path_factory):
    """A run with every stage, and with markup for its name and its questions."""
    out = shutil.copytree(recalibrated, tmp_path_factory.mktemp("report") / "=_$\\nope{$<b>")
    assert cli("validate", out, "--k", "0,10,40,200") is None
    assert cli("recalibrate", out, "--components", "random", "--sweep-size", 6) is None
    assert cli("recalibrate", out, "--apply", recalibrated) is None
    edit_records(out, question=HOSTILE)
    assert cli("report", out) is None
    return out


def edit_records(run, **values):
    records = read_lines(run / "records.jsonl")
    (run / "records.jsonl").write_text("".join(json.dumps(record | values) + "\n" for record in records))


def edit_json(path, change):
    content = read(path)
    change(content)
    path.write_text(json.dumps(content))


def table(run, name):
    with (run / "report" / "tables" / f"{name}.csv").open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def figures(run):
    return {path.stem for path in run.glob("report/figures/*")}


def text(run):
    return html.unescape(re.sub("<[^>]*>", "", (run / "report.html").read_text(encoding="utf-8")))


def report(*runs):
    assert cli("report", *runs) is None
    return text(runs[0])


def test_every_figure_is_in_the_page_and_in_files_for_a_paper(reported):
    page = (reported / "report.html").read_text(encoding="utf-8")
    names = {"confidence", "dtsld", "heatmap", "components", "positions", "circuit", "curves", "ablations"}
    assert figures(reported) == names | {"reliability", "risk", "sweep"}
    for name in figures(reported):
        png, pdf = ((reported / "report" / "figures" / f"{name}.{kind}").read_bytes() for kind in ("png", "pdf"))
        assert base64.b64encode(png).decode() in page
        assert b"/FontFile2" in pdf and b"/Type3" not in pdf
    assert all((reported / link).is_file() for link in re.findall('href="([^#"]+)"', page))
    assert page.index("<h2>") == page.index("<h2>Findings")
    assert matplotlib.rcParams["pdf.fonttype"] == 3


def test_the_tables_hold_the_runs_numbers(reported):
    validation, records = read(reported / "validation.json"), read_lines(reported / "records.jsonl")
    for row, component in zip(table(reported, "components"), validation["components"], strict=True):
        numbers = [float(row[key]) for key in ("score", "effect, discovery", "effect, discovery high")]
        assert [row["component"], *numbers] == [
            *map(component.get, ("name", "score", "effect")),
            component["interval"][1],
        ]
    points = validation["curve"] + validation["held_out"]["curve"]
    assert [float(row["faithfulness"]) for row in table(reported, "curves")] == [p["faithfulness"] for p in points]
    for name, left_out in (("calibration", []), ("transfer", [*BASELINES, "logistic"])):
        methods = [m for m in read(reported / f"{name}.json")["methods"] if m["name"] not in left_out]
        assert [float(row["ECE"]) if row["ECE"] else None for row in table(reported, name)] == [
            m["ece"] for m in methods
        ]
    assert len(table(reported, "control")) == 12
    wrong = [record for record in records if not record["correct"]]
    assert int(table(reported, "buckets")[0]["wrong answers"]) == sum((r["dtsld"] or 0) < 0 for r in wrong)
    assert sum(int(row["expected, wrong"]) for row in table(reported, "confidence")) == len(wrong)
    top_edges = [edge["name"] for edge in read(reported / "attribution.json")["top_edges"]]
    assert [row["edge"] for row in table(reported, "circuit")][:20] == top_edges
    for name, rows in (("components", "components"), ("circuit", "top_edges")):
        bounds = [[float(row["score low"]), float(row["score high"])] for row in table(reported, name)[:20]]
        assert error(bounds, [each["interval"] for each in read(reported / "attribution.json")[rows]]) < 1e-5
    overlap, control = table(reported, "distractor-overlap")[0], validation["control"]
    assert float(overlap["the truth's halves"]) == control["edges"]["halves"]
    assert float(table(reported, "distractor-dtsld")[1]["value"]) == control["dtsld"]["distractor"][0]
    top = validation["components"][0]
    assert sum(float(row[top["name"]]) for row in table(reported, "positions")) == pytest.approx(top["score"], abs=1e-5)


def test_no_report_file_holds_a_local_path(reported, tmp_path_factory):
    """The run, its model, its dataset and the source of its transfer all have absolute paths in the base directory."""
    base_directory_name = tmp_path_factory.getbasetemp().name.encode()
    report_files = contents(reported / "report") | {"page": (reported / "report.html").read_bytes()}
    assert base_directory_name in (reported / "transfer.json").read_bytes()
    assert [path for path, content in report_files.items() if base_directory_name in content] == []


def test_the_users_text_stays_text(reported):
    assert HOSTILE in text(reported) and "<script" not in (reported / "report.html").read_text(encoding="utf-8")
    assert (reported / "report" / "tables" / "examples.csv").read_bytes().startswith(codecs.BOM_UTF8)  # for Excel
    fall = table(reported, "examples")[0]
    assert fall["question"] == "'" + HOSTILE
    assert float(fall["dTSLD"]) == min(record["dtsld"] or 0 for record in read_lines(reported / "records.jsonl")) < 0


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_the_page_alone_in_a_browser(reported, tmp_path):
    shutil.copy(reported / "report.html", tmp_path)
    (tmp_path / "phone.html").write_text(
        """<iframe src="report.html" width="380" onload="
        const page = this.contentDocument, root = page.documentElement;
        document.body.textContent = JSON.stringify({
            first: page.querySelector('h2').innerText,
            images: [...page.images].filter(image => image.naturalWidth > 1000).length,
            scripts: page.scripts.length,
            requests: this.contentWindow.performance.getEntriesByType('resource').length,
            overflow: root.scrollWidth - root.clientWidth,
            question: page.querySelector('#table-examples td:nth-child(2)').innerText,
        })"></iframe>"""
    )
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --allow-file-access-from-files --dump-dom"
    flags += " --no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [
        "chromium",
        *flags.split(),
        f"--user-data-dir={tmp_path / 'profile'}",
        (tmp_path / "phone.html").as_uri(),
    ]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=120).stdout
    seen = json.loads(html.unescape(re.search("<body>(.*)</body>", dom)[1]))
    assert seen == {"first": "Findings", "images": 11, "scripts": 0, "requests": 0, "overflow": 0, "question": HOSTILE}


def test_a_new_report_replaces_only_its_own_files(reported, tmp_path):
    run = shutil.copytree(reported, tmp_path / "run")
    (run / "report" / "figures" / "mine.png").write_text("mine")
    for name in ("attribution.json", "validation.json", "calibration.json", "control.json", "transfer.json"):
        (run / name).unlink()
    edit_records(run, confidence=99, corrupt_confidence=99)
    page = report(run)
    assert figures(run) == {"confidence", "dtsld", "mine"} and not (run / "report" / "tables" / "curves.csv").exists()
    assert "it is always 99" in page and "cmc attribute --from run --out run" in page
    before = contents(run)
    report(run)
    assert contents(run) == before


def test_a_run_of_release_0_1_with_unreadable_confidences(run):
    edit_json(run / "attribution.json", lambda found: [found.pop(key) for key in ("positions", "metric", "mask")])
    edit_records(run, confidence=None, confidence_text="high\ud800")
    page = report(run)
    assert figures(run) == {"confidence", "dtsld", "heatmap", "components", "circuit"}
    assert "70 of 70 stated confidences are unreadable" in page and "before scores were kept by token" in page
    assert "cmc validate run" in page and "cmc recalibrate run" in page


@pytest.mark.slow
def test_a_mask_run_draws_the_learned_circuit_with_its_own_scores(tmp_path, monkeypatch):
    monkeypatch.setattr("cmc.engine.mask.STEPS", 12)
    assert (
        cli(
            "attribute",
            "--model",
            TINY,
            "--pairs",
            PAIRS,
            "--metric",
            "tsld",
            "--method",
            "mask",
            "--edges",
            30,
            "--out",
            tmp_path,
        )
        is None
    )
    edit_json(tmp_path / "attribution.json", lambda found: found["positions"][-1].update(token=HOSTILE, share=1))
    assert "of the learned 30 edges" in report(tmp_path)
    folder = RunFolder(tmp_path)
    stored, scores = (
        cmc.load_run(tmp_path).attribution,
        folder.read_tensor("attribution.safetensors", "eap_ig").flatten(),
    )
    learned = {stored.graph.edge_name(e): scores[e].item() for e in stored.scores.abs().flatten().topk(30)[1].tolist()}
    assert {row["edge"]: float(row["score"]) for row in table(tmp_path, "circuit")} == learned
    assert table(tmp_path, "positions")[0]["token"] == "'" + HOSTILE


@pytest.mark.slow
def test_the_papers_protocol_holds_nothing_out(study, tmp_path):
    assert cli("attribute", *study, "--limit", 12, "--protocol", "paper", "--out", tmp_path) is None
    assert cli("validate", tmp_path, "--k", 20, "--mib", "--random-circuits", 0) is None
    assert "tested on the pairs that it was found on" in report(tmp_path)
    assert [row["pairs"] for row in table(tmp_path, "curves")] == ["discovery"]
    assert float(table(tmp_path, "mib")[0]["CPR"]) == read(tmp_path / "validation.json")["mib"]["cpr"]


def test_own_pairs_that_move_nothing(tmp_path, digit_model):
    (tmp_path / "same.jsonl").write_text('{"clean": "ab", "corrupt": "ab"}\n')
    run = tmp_path / "run"
    assert cli("attribute", "--model", digit_model, "--pairs", tmp_path / "same.jsonl", "--out", run) is None
    assert cli("validate", run, "--k", 5) is None
    page = report(run)
    assert "Every edge scores zero" in page and "The circuit cannot be judged" in page and "has no questions" in page
    assert table(run, "curves")[0]["faithfulness"] == ""


@pytest.mark.slow
def test_several_runs_are_compared_where_they_share_a_graph(run, reported, tmp_path):
    deeper = shutil.copytree(run, tmp_path / "other" / "run")
    graph = Graph(4, 4)
    components = [{"name": name, "score": 1.0, "outgoing": 1.0, "incident": 1.0} for name in graph.components]
    edit_json(deeper / "attribution.json", lambda found: found.update(layers=4, components=components))
    edit_json(deeper / "run.json", lambda found: found["settings"].update(model="Qwen/Qwen2.5-3B-Instruct"))
    edit_json(deeper / "run.json", lambda found: found["settings"].update(dataset="data/mmlu/test"))
    tensors = {"edges": graph.mask.float(), "positions": torch.zeros(len(components), 1)}
    safetensors.torch.save_file(tensors, deeper / "attribution.safetensors")

    page = report(run, reported, deeper, run)
    assert [row["run"] for row in table(run, "runs")] == [f"{tmp_path.name}/run", "'" + reported.name, "other/run"]
    (overlap,) = table(run, "overlap")
    assert (overlap["shared of top 10"], overlap["shared edges"]) == ("10", "1.0")
    assert "their circuits are not compared" in page and "runs-layers" in figures(run)
    published = {row["measure"]: row for row in table(run, "published-3")}
    accuracy = sum(record["correct"] for record in read_lines(run / "records.jsonl")) / 70
    assert (published["accuracy"]["paper"], float(published["accuracy"]["ours"])) == ("0.625", accuracy)
    assert (published["ECE, steering"]["paper"], published["ECE, steering"]["ours"]) == ("0.188", "")


def test_mistakes(run, tmp_path):
    assert "has no run.json" in cli("report", tmp_path / "missing") and not (tmp_path / "missing").exists()
    assert "has no run.json" in cli("report", run, tmp_path / "missing")
    with RunFolder(run).locked():
        assert "Another command" in cli("report", run)
    for name in ("records.jsonl", "attribution.json"):
        (run / name).unlink()
    assert "no results yet" in cli("report", run) and not (run / "report").exists()
