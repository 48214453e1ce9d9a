"""Questions from the bundled set, a named benchmark or the user's files."""

import os
from bisect import bisect_left
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

from cmc.errors import InputError
from cmc.files import user_path
from cmc.study.question_files import question_layout, read_questions
from cmc.study.questions import Question, sample
from cmc.study.rows import Layout, RowSource
from cmc.study.tables import open_table

# Each name's repository, revision and file on the Hugging Face hub.
BENCHMARKS = {
    "popqa": ("akariasai/PopQA", "098765c79ea10a2cb19c828324e33281b8336ec0", "test.tsv"),
    "mmlu": ("cais/mmlu", "c30699e8356da336a370243923dbaf21066bb9fe", "all/test-00000-of-00001.parquet"),
    "nq_open": (
        "google-research-datasets/nq_open",
        "5dd9790a83002ad084ddeb7c420dc716852c6f28",
        "nq_open/validation-00000-of-00001.parquet",
    ),
}


def load_questions(
    dataset: str | None, columns: Sequence[str] = (), limit: int | None = None, seed: int = 0
) -> list[Question]:
    """The bundled questions (None), a key of BENCHMARKS, a file, or a folder of CSV files.

    Each of `columns` gives a role to a column, as role=name. `limit` and `seed` are those of `sample`.
    """
    layout = question_layout(columns)
    if dataset is None:
        with resources.as_file(resources.files("cmc.data") / "questions.jsonl") as path:
            tables = [open_table(path, layout)]
    else:
        tables = open_tables(dataset, layout)
    picked, questions, start = sample(range(sum(table.size for table in tables)), limit, seed), [], 0
    for table in tables:
        own = picked[bisect_left(picked, start) : bisect_left(picked, start + table.size)]
        questions += read_questions(table, [index - start for index in own], layout, seed)
        start += table.size
    return questions


def open_tables(dataset: str, layout: Layout) -> list[RowSource]:
    return [open_table(path, layout) for path in ([_download(dataset)] if dataset in BENCHMARKS else _files(dataset))]


def _download(name: str) -> Path:
    from huggingface_hub import hf_hub_download

    repository, revision, file = BENCHMARKS[name]
    try:
        return Path(hf_hub_download(repository, file, repo_type="dataset", revision=revision))
    except Exception as error:  # a dropped transfer raises the HTTP client's types, which vary by hub version
        raise InputError(
            f"Cannot download {name} from the Hugging Face hub: {error.__cause__ or error}\n"
            "Check the network, HF_ENDPOINT and HF_HUB_OFFLINE, or give the path of a copy of "
            f"{file} from the dataset {repository}."
        ) from error


def _files(dataset: str) -> list[Path]:
    path = user_path(dataset)
    if not dataset or not os.path.exists(path):
        raise InputError(f"No dataset {dataset!r}. Give a file, a folder or one of {', '.join(BENCHMARKS)}.")
    if not path.is_dir():
        return [path]
    for folder in (path, path / "test"):  # MMLU's archive has a folder for each split
        if files := sorted(folder.glob("[!.]*.[cC][sS][vV]")):
            return files
    raise InputError(f"The folder {path} holds no CSV files. Give the path of one file instead.")
