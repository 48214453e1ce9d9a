import gc
import json
import os
import random
import shutil

import pytest
from support import PAIRS, ROOT, SHAPES, TINY, cli, save_checkpoint


def pytest_configure(config):
    """Give each xdist worker one thread. Workers inherit the environment before they import NumPy or PyTorch."""
    if config.getoption("numprocesses", None):
        os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")


def pytest_collection_finish():
    """Exclude the imported modules' objects from garbage collection, which would otherwise scan them repeatedly."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Keeps the hashes of files out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CMC_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module", autouse=True)
def few_pdfs(request):
    """A figure's PDF takes longer than the rest of it, so only the report's own tests write real ones."""
    from matplotlib.figure import Figure

    with pytest.MonkeyPatch.context() as patch:
        if request.module.__name__ != "test_report":
            save = Figure.savefig
            patch.setattr(
                Figure, "savefig", lambda *args, **more: more["format"] == "pdf" or save(*args, **more, dpi=40)
            )
        yield


@pytest.fixture(scope="session")
def reference_data():
    """The folder of large files that the extra tests read: benchmarks, real tokenizers and golden scores."""
    for scores in ROOT.parent.glob("*/golden/smollm2-135m.scores.safetensors"):
        return scores.parent.parent
    return pytest.skip("no folder of reference data lies beside the checkout")


@pytest.fixture
def native_half(monkeypatch):
    """Take the path of hardware with half-precision units. Only tiny models can afford it without them."""
    monkeypatch.setattr("cmc.kernels.matmul.is_native", lambda device_type, dtype: True)


@pytest.fixture(scope="session", params=SHAPES)
def checkpoint(request, tmp_path_factory):
    """The folder of a small random model, for each shape."""
    return save_checkpoint(tmp_path_factory.mktemp(request.param), **SHAPES[request.param])


@pytest.fixture(scope="session")
def digit_model(tmp_path_factory):
    """A small random model that writes digits, so that the whole study runs on it."""
    return save_checkpoint(tmp_path_factory.mktemp("digit_model"), "qwen2", 4, 2, digits=True)


@pytest.fixture(scope="session")
def study(digit_model, tmp_path_factory):
    """The flags of a small study. One alias in three questions is any digit, so that some answers are right."""
    rng, path = random.Random(0), tmp_path_factory.mktemp("data") / "questions.jsonl"
    truths = [f"x{n}" if n % 4 == 1 else chr(ord("b") + n % 24) for n in range(70)]  # the model's answers have 1 token
    rows = [
        {"question": f"{rng.random():.{n % 7}f} {n}?", "answer": [truth, *("0123456789" if n % 3 == 0 else "")]}
        for n, truth in enumerate(truths)
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return ["--model", digit_model, "--dataset", path, "--grader", "substring", "--dtype", "float32", "--tau", 0]


@pytest.fixture(scope="session")
def attributed(study, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    assert cli("attribute", *study, "--max-pairs", 6, "--out", out) is None
    return out


@pytest.fixture(scope="session")
def recalibrated(attributed, tmp_path_factory):
    out = shutil.copytree(attributed, tmp_path_factory.mktemp("copy") / "run")
    assert cli("recalibrate", out, "--sweep-size", 6) is None
    return out


@pytest.fixture
def run(attributed, tmp_path):
    return shutil.copytree(attributed, tmp_path / "run")


@pytest.fixture
def own_pairs(tmp_path):
    flags = ["--model", TINY, "--pairs", PAIRS, "--metric", "tsld", "--rule", "left", "--dtype", "float32"]
    assert cli("attribute", *flags, "--out", tmp_path / "own") is None
    return tmp_path / "own"
