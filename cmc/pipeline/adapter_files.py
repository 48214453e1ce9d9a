"""`RUN/adapter/`: the adapter in PEFT's format, with its model card."""

import contextlib
import json
from collections.abc import Callable, Iterator

from cmc.api import Model
from cmc.errors import InputError
from cmc.files import get_display_name
from cmc.models.adapters import CONFIG_FILE, WEIGHTS_FILE
from cmc.models.checkpoint import RUN_BASE_MODEL_KEY
from cmc.pipeline.model_card import render_model_card
from cmc.results.folder import ADAPTER, TUNING, RunFolder
from cmc.results.tuning import Tuning
from cmc.study.distilling import RANK, SCALE, Spelling, modules_of
from cmc.study.settings import Settings

ADAPTER_WEIGHTS = f"{ADAPTER}/{WEIGHTS_FILE}"
_CARD = f"{ADAPTER}/README.md"
_CONFIG = f"{ADAPTER}/{CONFIG_FILE}"
_FILES = [ADAPTER_WEIGHTS, _CARD, _CONFIG]  # in writing order: the adapter does not load without the last one


def build_adapter_metadata(model: Model, settings: Settings, spelling: Spelling, result: Tuning) -> dict[str, bytes]:
    """Return the card and the configuration by file name. A local base model is named without its path."""
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": get_display_name(model.name),
        "revision": model.checkpoint.revision,  # of a local model, a fingerprint that CMC checks and PEFT ignores
        "r": RANK,
        "lora_alpha": SCALE * RANK,
        "target_modules": modules_of(result.places["adapter"]),
        "alora_invocation_tokens": spelling.invocation,
        "inference_mode": True,
    }
    card = render_model_card(model, settings, result)
    return {_CARD: card.encode(errors="backslashreplace"), _CONFIG: json.dumps(config, indent=1).encode()}


def refuse_overwriting(folder: RunFolder) -> None:
    for name in filter(folder.has, _FILES):
        if not _is_unedited(folder, name):
            raise InputError(f"{folder.path / name} is not as `tune` left it. Move it away, and run `tune` again.")


def publish_adapter(folder: RunFolder, kept: RunFolder, metadata: dict[str, bytes], model_name: str) -> None:
    """Copy the adapter in `kept` to the top of the run. `metadata` is rewritten, because the model may have moved."""
    refuse_overwriting(folder)
    _remove_unedited_files(folder)
    for name, content in metadata.items():
        kept.write(name, content)
    run = folder.read_json("run.json")
    if model_name != run.get(RUN_BASE_MODEL_KEY, run["settings"]["model"]):
        folder.write_json("run.json", run | {RUN_BASE_MODEL_KEY: model_name})
    for name in _FILES:
        folder.write(name, (kept.path / name).read_bytes())


@contextlib.contextmanager
def remove_stale_adapter(folder: RunFolder, notify: Callable[[str], object]) -> Iterator[None]:
    """Around a stage: remove `adapter/` once the run has no tuning for its current circuit. Edited files stay."""

    def remove_if_stale() -> None:
        if folder.has(ADAPTER) and not folder.latest(TUNING) and _remove_unedited_files(folder):
            _remove_default_directory(folder)
            notify(f"Removed the adapter in {folder.path / ADAPTER}, which was out of date. `tune` makes it again.")

    remove_if_stale()  # a killed command may have left one
    try:
        yield
    finally:
        remove_if_stale()


def _is_unedited(folder: RunFolder, name: str) -> bool:
    """Return whether `results/` holds a copy of the file."""
    copies = (path.read_bytes() for path in folder.path.glob(f"results/tuning-*/{name}"))
    return (folder.path / name).read_bytes() in copies


def _remove_unedited_files(folder: RunFolder) -> bool:
    """Return whether any file was removed."""
    names = [name for name in reversed(_FILES) if folder.has(name) and _is_unedited(folder, name)]
    for name in names:
        folder.remove_file(folder.path / name)
    return bool(names)


def _remove_default_directory(folder: RunFolder) -> None:
    """Remove an empty `adapter/`, unless its mode or group differs from that of `results/`: the user set those."""
    adapter_status = (folder.path / ADAPTER).stat()
    default_status = (folder.path / "results").stat()
    if (adapter_status.st_mode, adapter_status.st_gid) == (default_status.st_mode, default_status.st_gid):
        with contextlib.suppress(OSError):
            (folder.path / ADAPTER).rmdir()
