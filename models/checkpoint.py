"""Find a checkpoint, in a folder or on the Hugging Face hub, and read its small files."""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from cmc.models.adapters import CONFIG_FILE, WEIGHTS_FILE, check_adapter, check_adapter_shapes, get_vocab_size
from cmc.models.config import Config
from cmc.models.errors import ModelError
from cmc.models.families import parse_config
from cmc.models.fingerprint import fingerprint, sampled_fingerprint
from cmc.models.memory import is_out_of_memory

_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "model.safetensors.index.json",
]
_PATTERNS = [*_SMALL_FILES, "model*.safetensors"]
FINGERPRINT_PREFIXES = ("sha256-", "files-")  # of a local model's revision
_HUB_ADAPTER_REVISION = re.compile(r"([0-9a-f]{40})\+(.+)")
_MAX_TIMEOUT_SECONDS = 2**31 // 1000  # 24 days. The hub's HTTP client raises OverflowError for a longer timeout.
RUN_BASE_MODEL_KEY = "adapter_base_model"  # in run.json: the base model's directory, if it moved after the run began


def read_json(path: Path, *, required: bool = True) -> dict[str, Any]:
    if not required and not path.exists():
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise ModelError(f"Cannot read {path}: {error}. Is this a whole transformers checkpoint?") from None


def weight_files(folder: Path) -> list[str]:
    """The one file of weights, or else the shards that the index lists."""
    if (folder / "model.safetensors").exists():
        return ["model.safetensors"]
    index = read_json(folder / "model.safetensors.index.json", required=False)
    return sorted(set(index.get("weight_map", {}).values()))


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    config: Config
    revision: str  # the hub's commit, or a fingerprint of a folder's files
    adapter: Path | None = None  # the folder of a LoRA adapter, which is merged into the weights in `folder`

    @staticmethod
    def find(name: str | Path, revision: str | None = None) -> "Checkpoint":
        """`name` is a folder or a hub id. A hub model is downloaded once, and then works offline.

        `revision` picks a hub model's commit. A folder is taken as it is now, so check it with `matches`.
        """
        folder = Path(os.path.expanduser(name))
        if os.path.isdir(folder):
            return _with_adapter(folder) if (folder / CONFIG_FILE).exists() else _in_folder(folder)
        with _explained(str(name)):
            return _download_checkpoint(str(name), revision)

    @property
    def is_local(self) -> bool:
        """Whether `revision` is the fingerprint of a directory, and not a hub commit."""
        return self.revision.startswith(FINGERPRINT_PREFIXES)

    @property
    def is_activated(self) -> bool:
        return bool(self.adapter and read_json(self.adapter / CONFIG_FILE).get("alora_invocation_tokens"))

    @property
    def sampled_revision(self) -> str:
        """The revision that CMC 0.2.2 and earlier gave this folder."""
        return sampled_fingerprint(path for each in _PATTERNS for path in self.folder.glob(each) if path.is_file())

    def edited_since(self, when: float) -> bool:
        """Whether weights were written later than this, which `sampled_revision` may not show."""
        return any((self.folder / name).stat().st_mtime > when for name in weight_files(self.folder))

    def matches(self, revision: str | None) -> bool:
        """Whether a run that holds this revision was made with these files."""
        return revision == (self.sampled_revision if str(revision).startswith("files-") else self.revision)


def _in_folder(folder: Path) -> Checkpoint:
    config = parse_config(read_json(folder / "config.json"))
    return Checkpoint(folder, config, _fingerprint(folder, *weight_files(folder)))


def _download_checkpoint(repo_id: str, revision: str | None, is_base_model: bool = False) -> Checkpoint:
    """An adapter's revision is `<its commit>+<the base model's revision>`, and `revision` may be such a value."""
    import huggingface_hub as hub
    from huggingface_hub import constants

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    base_revision = None
    if revision and (joined := _HUB_ADAPTER_REVISION.fullmatch(revision)):
        revision, base_revision = joined.groups()
    commit = _resolve_commit(repo_id, revision)
    patterns = [*_SMALL_FILES, CONFIG_FILE, WEIGHTS_FILE]
    directory = Path(hub.snapshot_download(repo_id, revision=commit, allow_patterns=patterns))
    if not (directory / CONFIG_FILE).exists():
        return _download_model(repo_id, directory)

    # As in transformers, the adapter's base model is the one that it names. The repo's own weights may be merged ones.
    settings, shapes = _read_adapter(directory)
    if settings.get("base_model_name_or_path") in (repo_id, None, "") and (directory / "config.json").exists():
        base = _download_model(repo_id, directory)
    elif is_base_model:  # adapters that name each other would recurse without end
        raise ModelError(f"{repo_id} is an adapter. base_model_name_or_path must name a whole model.")
    else:
        base = _find_base_model(directory, settings, base_revision)
    return _attach_adapter(base, directory, shapes, commit)


def _resolve_commit(repo_id: str, revision: str | None) -> str:
    """Return the commit of `revision`. A repo has a model's configuration file, an adapter's, or both."""
    import huggingface_hub as hub
    from huggingface_hub.errors import EntryNotFoundError

    try:
        path = hub.hf_hub_download(repo_id, "config.json", revision=revision)
    except EntryNotFoundError as model_error:
        try:
            path = hub.hf_hub_download(repo_id, CONFIG_FILE, revision=revision)
        except EntryNotFoundError:
            raise model_error from model_error.__cause__
    return Path(path).parent.name


def _download_model(repo_id: str, directory: Path) -> Checkpoint:
    """Add the weights to the snapshot in `directory`, unless its configuration is unsupported."""
    import huggingface_hub as hub

    config = parse_config(read_json(directory / "config.json"))
    commit = directory.name
    shards = weight_files(directory) or ["model.safetensors"]
    if not all((directory / shard).exists() for shard in shards):
        hub.snapshot_download(repo_id, revision=commit, allow_patterns=shards)
    return Checkpoint(directory, config, commit)


def _with_adapter(folder: Path) -> Checkpoint:
    """As in transformers, the base model is the one in the same folder, or else the one that the adapter names."""
    settings, shapes = _read_adapter(folder)
    base = _in_folder(folder) if weight_files(folder) else _find_base_model(folder, settings)
    return _attach_adapter(base, folder, shapes, _fingerprint(folder, CONFIG_FILE, WEIGHTS_FILE))


def _read_adapter(directory: Path) -> tuple[dict[str, Any], dict[str, list[int]]]:
    """Return the adapter's checked settings, and the shape of each of its tensors."""
    settings = read_json(directory / CONFIG_FILE)
    check_adapter(settings, saved=True)
    path = directory / WEIGHTS_FILE
    if not path.exists():
        raise ModelError(
            f"{directory} has no {WEIGHTS_FILE}. CMC does not read adapter_model.bin, which is a pickle. Load the "
            "adapter with PEFT, and call save_pretrained(directory, safe_serialization=True)."
        )
    file = open_safetensors(path)
    shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
    check_adapter_shapes(shapes, path)
    return settings, shapes


def _attach_adapter(base: Checkpoint, directory: Path, shapes: dict[str, list[int]], revision: str) -> Checkpoint:
    config = replace(base.config, vocabulary=get_vocab_size(shapes, base.config.vocabulary))
    return Checkpoint(base.folder, config, f"{revision}+{base.revision}", directory)


def _find_base_model(adapter_directory: Path, settings: dict[str, Any], revision: str | None = None) -> Checkpoint:
    """Return the model that the adapter's `settings` name. `revision` overrides the one in `settings`."""
    name = settings.get("base_model_name_or_path")
    problem = f"{adapter_directory / CONFIG_FILE} must name a whole model in base_model_name_or_path."
    if not name or Path(name, CONFIG_FILE).exists():
        raise ModelError(problem)

    run = read_json(adapter_directory.resolve().parent / "run.json", required=False)
    run_settings = run.get("settings", {}) if "format_version" in run else {}
    revision = revision or settings.get("revision")
    if not revision and name == run_settings.get("model"):
        revision = run_settings.get("revision")
    if revision and revision.startswith(FINGERPRINT_PREFIXES):
        paths = [name, run.get(RUN_BASE_MODEL_KEY), run_settings.get("model")]
        return _find_local_base_model(adapter_directory, list(filter(None, paths)), revision)

    if os.path.isdir(os.path.expanduser(name)):
        base = Checkpoint.find(name)
    else:
        with _explained(name):
            base = _download_checkpoint(name, revision, is_base_model=True)
    if base.adapter:
        raise ModelError(problem)
    return base


def _find_local_base_model(adapter_directory: Path, paths: list[str], expected_fingerprint: str) -> Checkpoint:
    """Return the first model in `paths` whose files are those that the adapter was trained on."""
    directories = [Path(os.path.expanduser(path)) for path in paths]
    directories = [directory for directory in directories if (directory / "config.json").is_file()]
    for directory in directories:
        base = _in_folder(directory)
        if base.matches(expected_fingerprint):
            return base
    if directories:
        raise ModelError(
            f"The files in {directories[0]} have changed since the adapter in {adapter_directory} was trained on them "
            f"({expected_fingerprint}). Restore them, or make a new run and tune that."
        )
    raise ModelError(
        f"The adapter in {adapter_directory} was trained on the local model {paths[0]}, which was not found. Run "
        f"`tune RUN --model DIRECTORY`, or set base_model_name_or_path in {CONFIG_FILE} to the model's directory."
    )


def open_safetensors(path: Path) -> safe_open:
    try:
        return safe_open(path, "pt")
    except (OSError, SafetensorError) as error:
        if is_out_of_memory(error):
            raise MemoryError(error) from None
        raise ModelError(f"{path} is missing, truncated or damaged ({error}). Download or save it again.") from None


def _fingerprint(folder: Path, *more: str) -> str:
    return fingerprint(folder, [name for name in (*_SMALL_FILES, *more) if (folder / name).is_file()])


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
    """Turns the hub's errors into a cause and a remedy."""
    from huggingface_hub import errors

    try:
        yield
        return
    except ModelError:
        raise
    except errors.HFValidationError:
        problem = "it is neither a folder nor a hub id such as HuggingFaceTB/SmolLM2-360M-Instruct"
    except errors.GatedRepoError:
        problem = f"it is gated. Accept its licence at https://huggingface.co/{name}, then run `hf auth login`"
    except errors.RepositoryNotFoundError:
        problem = "there is no such folder or hub model. Check the spelling; if it is private, run `hf auth login`"
    except errors.LocalEntryNotFoundError as error:
        problem = (
            f"it is not cached, and the hub did not serve it ({error.__cause__ or error}). "
            "Check the name and the network, or give a folder"
        )
    except Exception as error:  # a dropped connection raises the HTTP client's own errors, or Xet's RuntimeError
        problem = (
            f"the download failed ({error}). Check the name, your access to it, the network and the free disk space, "
            "then try again: finished files are kept"
        )
    raise ModelError(f"Cannot get the model {name}: {problem}.")
