"""Installed from a wheel or a git URL, CMC has one import name and runs outside the checkout."""

import os
import shutil
import subprocess
import sys

import pytest
from support import ROOT


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_runs_the_study_and_leaves_transformers_working(origin, study, tmp_path):
    ignored = shutil.ignore_patterns(".*", "runs", "build", "tests", "*.egg-info", "__pycache__")
    source, site = shutil.copytree(ROOT, tmp_path / "source", ignore=ignored), tmp_path / "site"

    def call(*command, cwd=source, **environment):
        done = subprocess.run(
            list(map(str, command)), cwd=cwd, env=os.environ | environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    if origin == "wheel":
        call(sys.executable, "-c", "from setuptools.build_meta import build_wheel; build_wheel('..')")
        (package,) = tmp_path.glob("*.whl")
    else:
        identity = "-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"
        for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "all"]):
            call("git", *arguments)
        package = f"git+{source.as_uri()}"
    alone = "--no-deps", "--no-index", "--no-build-isolation"
    call(sys.executable, "-m", "pip", "install", *alone, "--target", site, package, cwd=tmp_path)
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"cmc", "bin"}
    packaged = "kernels/rope_triton.py", "data/questions.jsonl", "data/prompts.toml", "data/model_card.md"
    assert all((site / "cmc" / name).exists() for name in packaged)

    outside = {"cwd": tmp_path, "PYTHONPATH": str(site)}
    imports = "import cmc.models.decoder as ours; from transformers import LlamaForCausalLM; print(ours.__file__)"
    assert call(sys.executable, "-c", imports, **outside).startswith(str(site))
    if origin == "git":  # it builds the same wheel
        assert "Top components" in call(site / "bin" / "cmc", "attribute", *study, "--limit", 20, **outside)
        return
    call(site / "bin" / "cmc", "run", *study, "--limit", 40, "--max-pairs", 3, "--k", 20, "--sweep-size", 5, **outside)
    (page,) = tmp_path.glob("runs/*/report.html")
    assert "adaptive" in page.read_text() and list(page.parent.glob("report/figures/*.pdf"))
