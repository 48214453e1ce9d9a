"""The run folder. Every file appears whole or not at all, and one command writes at a time."""

import contextlib
import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator
from importlib import metadata
from pathlib import Path

import filelock
import safetensors.torch
from torch import Tensor

import cmc
from cmc.errors import InputError
from cmc.files import get_file_status, user_path, write_whole
from cmc.results.serial import Json, as_dict
from cmc.study.settings import ElicitSettings, Settings, digest

FORMAT_VERSION = 1
_RESERVED_NAMES: set[str] = set()


def _reserve_name(name: str) -> str:
    """Register a top-level file or directory of a run. `RunFolder.write` rejects any name that is not registered."""
    _RESERVED_NAMES.add(name)
    return name


_RUN_FILE = _reserve_name("run.json")
RECORDS = _reserve_name("records.jsonl")
PAIRS = _reserve_name("pairs.jsonl")
SCORES = _reserve_name("attribution.safetensors")
ATTRIBUTION = _reserve_name("attribution.json")
VALIDATION = _reserve_name("validation.json")
COMPARISON = _reserve_name("comparison.json")
CALIBRATION = _reserve_name("calibration.json")
CONTROL = _reserve_name("control.json")
TRANSFER = _reserve_name("transfer.json")
INTERVENTION = _reserve_name("intervention.safetensors")
REPORT = _reserve_name("report.html")
EXPLANATION = _reserve_name("explanation.json")
EXPLORE = _reserve_name("explore.html")
TUNING = _reserve_name("tuning.json")
ADAPTER = _reserve_name("adapter")  # a directory
STREAMS = _reserve_name("streams")  # a folder, of what recalibration's probe reads
SPLITS = _reserve_name("splits")  # a directory, with a run for each `--split-seed`
PARTIAL = _reserve_name(".partial")  # the finished chunks of unfinished stages
PARTIAL_RECORDS = _reserve_name("records.partial.jsonl")  # where release 0.1 kept them
_RESULTS = _reserve_name("results")
_REPORT_FILES = _reserve_name("report") + "/.written.json"  # tells the report's files from the user's beside them
_LOCK = _reserve_name(".lock")
_SCRATCH = _reserve_name(".writing")

# An invalidated page has this name until it is rebuilt, so that the next command can finish a killed rebuild.
OUTDATED_PAGES = {REPORT: _reserve_name("report.outdated.html"), EXPLORE: _reserve_name("explore.outdated.html")}

# The files that go stale with each one.
_DEPENDENTS = {
    RECORDS: (ATTRIBUTION, TRANSFER),
    ATTRIBUTION: (VALIDATION, EXPLANATION, COMPARISON, CALIBRATION, CONTROL, TUNING, PAIRS, SCORES),
    VALIDATION: (REPORT, EXPLORE),
    EXPLANATION: (REPORT, EXPLORE),
    CALIBRATION: (REPORT, INTERVENTION),
    CONTROL: (REPORT,),
    TUNING: (REPORT,),
    TRANSFER: (REPORT,),
}


def is_run_file(path: Path) -> bool:
    """Return whether any run has, or may later write, a file at `path` or at the target of that link."""
    for candidate in (Path(os.path.abspath(path)), path.resolve()):
        for entry in (candidate, *candidate.parents):
            if entry.name.lower() in _RESERVED_NAMES and _is_run_directory(entry.parent):
                return True
    return False


def _is_run_directory(directory: Path) -> bool:
    """Other tools also write a `run.json`, so its content is checked."""
    run_file = directory / _RUN_FILE
    return run_file.is_file() and b'"format_version"' in run_file.read_bytes()


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = user_path(path)
        self._lock = filelock.FileLock(self.path / _LOCK, blocking=False)
        self._removed_statuses: dict[Path, os.stat_result] = {}  # so that a rewritten file keeps its permissions

    def has(self, name: str) -> bool:
        return (self.path / name).exists()

    def need(self, name: str, command: str) -> None:
        if not self.has(name):
            raise InputError(f"{self.path} has no {name}. Run `{command}` first, or check the folder's name.")

    @property
    def is_empty(self) -> bool:
        return not self.path.exists() or not set(os.listdir(self.path)) - {_LOCK, _SCRATCH}

    @property
    def is_locked(self) -> bool:
        """Whether this thread holds the folder through this object."""
        return self._lock.is_locked

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            with self._lock:
                yield
        except filelock.Timeout:
            raise InputError(f"Another command is writing {self.path}. Wait for it, or use another --out.") from None

    @contextlib.contextmanager
    def claimed(self, settings: Settings, stage: type[ElicitSettings]) -> Iterator[None]:
        """Hold the folder for a run with these settings, unless it has results that were made otherwise."""
        if not self.has("run.json") and not self.is_empty:
            raise InputError(f"{self.path} holds other files and is not a run. Give --out a new or empty folder.")
        if self.has("run.json"):
            self.settings()  # refuses another tool's file of that name
        with self.locked():
            if any(map(self.has, (RECORDS, PARTIAL_RECORDS, ATTRIBUTION))) or any(
                self.path.glob(f"{PARTIAL}/records*/*")
            ):
                self.refuse_mixing(settings, stage if self.has(ATTRIBUTION) else ElicitSettings)
            if not self.has(ATTRIBUTION):
                packages = ("torch", "tokenizers", "safetensors", "numpy")
                versions = {"cmc": cmc.__version__} | {name: metadata.version(name) for name in packages}
                run = {"format_version": FORMAT_VERSION, "settings": settings.stored, "versions": versions}
                self.write_json("run.json", run | {"lines": self._lines()})
            yield

    def refuse_mixing(self, settings: Settings, stage: type[ElicitSettings]) -> None:
        """Raise an error if the run was made with other values of the settings that `stage` depends on."""
        stored = self.settings()
        said = {
            "data_digest": "other questions or pairs",
            "revision": "other model files",
            "prompts": "other prompts",
            "bos": "--bos" if stored.bos else "--no-bos",
        }
        if changed := stored.differences(settings, stage):
            reasons = [said.get(k, f"{k} {getattr(stored, k)}, not {getattr(settings, k)}") for k in changed]
            raise InputError(
                f"{self.path} was made with different settings ({'; '.join(reasons)}). Give --out another folder; "
                f"add --from {self.path} to reuse its records where they still apply."
            )

    def settings(self) -> Settings:
        self.need("run.json", "attribute")
        run = self.read_json("run.json")
        with self.reading("run.json"):
            if run["format_version"] > FORMAT_VERSION:
                raise InputError(f"{self.path} is in run format {run['format_version']}. Upgrade CMC to open it.")
            return Settings.parse(run["settings"])

    @property
    def has_early_records(self) -> bool:
        """Whether the run has records that release 0.2 or an earlier one wrote."""
        return self.has(RECORDS) and RECORDS not in self._lines()

    def provenance(self, options: Json) -> Json:
        """The options, with all else that decides a later stage's result."""
        inputs = hashlib.sha256()
        for name in filter(self.has, (RECORDS, PAIRS, SCORES)):
            inputs.update((self.path / name).read_bytes())
        return options | {"settings": self.settings().identity, "inputs": inputs.hexdigest(), "cmc": cmc.__version__}

    def kept(self, name: str, options: Json, make: Callable[["RunFolder"], object]) -> "RunFolder":
        """The folder that holds the JSON file `name` for these options.

        Each is made once and kept under `results/`, so that trying other options loses nothing. `make` returns the
        file's content, and is given the folder for any files that go with it.
        """
        options = self.provenance(options)
        kept = RunFolder(self.path / _RESULTS / f"{Path(name).stem}-{digest(options)[:8]}")
        if not kept.has(name):
            made = make(kept)
            kept.write_json(name, (made if isinstance(made, dict) else as_dict(made)) | {"options": options})
        return kept

    def publish(self, name: str, kept: "RunFolder") -> None:
        """Copy a kept result to the top of the run."""
        result, before = kept.read_json(name), self.latest(name)
        companion_paths = [path for path in kept.path.glob("[!.]*") if path.is_file() and path.name != name]
        if result["options"] != before.get("options"):
            by_effect = self.latest(CALIBRATION).get("options", {}).get("components") == "effect"
            if name == VALIDATION and by_effect and result["components"] != before.get("components"):
                self.forget(CALIBRATION)
            if companion_paths:  # the previous result must not be read together with the new companion files
                self.forget(name)
            else:  # the previous result stays until it is atomically replaced
                self._invalidate_dependents(name)
        for path in (*companion_paths, kept.path / name):
            self.write(path.name, path.read_bytes())

    def write_report(self, page: bytes, files: dict[str, bytes]) -> None:
        """Replace the report without removing the previous page first. `files` are its figures and tables."""
        self.write_json(_REPORT_FILES, {"files": sorted({*self._read_report_manifest(), *files})})
        for name, content in (files | {REPORT: page}).items():
            self.write(name, content)
        self._remove_report_files(keep=files)
        self.write_json(_REPORT_FILES, {"files": list(files)})

    def forget(self, name: str) -> None:
        """Remove a file that is about to be made anew, after everything that was made from it.

        A page is renamed to its name in `OUTDATED_PAGES` instead.
        """
        self._invalidate_dependents(name)
        if name in OUTDATED_PAGES and self.has(name):
            (self.path / name).replace(self.path / OUTDATED_PAGES[name])
        self.remove_file(self.path / name)
        if name == REPORT:
            self._remove_report_files()
            (self.path / _REPORT_FILES).unlink(missing_ok=True)

    def remove_file(self, path: Path) -> None:
        """Remove `path`. A later `write` to it through this object restores its mode and group."""
        if status := get_file_status(path):
            self._removed_statuses[path] = status
        path.unlink(missing_ok=True)

    def _invalidate_dependents(self, name: str) -> None:
        for dependent in _DEPENDENTS.get(name, ()):
            self.forget(dependent)

    def _read_report_manifest(self) -> list[str]:
        return list(self.read_json(_REPORT_FILES).get("files", [])) if self.has(_REPORT_FILES) else []

    def _remove_report_files(self, keep: Iterable[str] = ()) -> None:
        """Remove the figures and tables that a report wrote, except those in `keep`."""
        obsolete_names = set(self._read_report_manifest()).difference(keep)
        for path in list(self.path.glob("report/*/*")):
            if path.relative_to(self.path).as_posix() in obsolete_names:
                self.remove_file(path)

    def latest(self, name: str) -> Json:
        """The result at the top of the run, or nothing if there is none for the run as it now is."""
        result = self.read_json(name) if self.has(name) else {}
        return result if result.get("options", {}).get("settings") == self.settings().identity else {}

    def read_json(self, name: str) -> Json:
        with self.reading(name):
            return dict(json.loads((self.path / name).read_bytes()))

    def write_json(self, name: str, value: object) -> None:
        self.write(name, json.dumps(value, indent=1, allow_nan=False, default=as_dict).encode() + b"\n")

    def read_tensor(self, name: str, key: str) -> Tensor:
        with self.reading(name):
            return self.read_tensors(name)[key]

    def read_tensors(self, name: str) -> dict[str, Tensor]:
        with self.reading(name):
            return safetensors.torch.load((self.path / name).read_bytes())

    def write_tensors(self, name: str, tensors: dict[str, Tensor]) -> None:
        self.write(name, safetensors.torch.save({key: t.cpu().contiguous() for key, t in tensors.items()}))

    def write(self, name: str, content: bytes) -> None:
        if Path(name).parts[0] not in _RESERVED_NAMES and self.has(_RUN_FILE):
            raise ValueError(f"{name!r} is not a reserved name of a run. Register it with `_reserve_name`.")
        previous_status = self._removed_statuses.pop(self.path / name, None)
        if name in OUTDATED_PAGES:
            previous_status = get_file_status(self.path / OUTDATED_PAGES[name])
        write_whole(self.path / name, content, self.path / _SCRATCH, previous_status)

    def read_lines(self, name: str) -> list[Json]:
        lines = (self.path / name).read_bytes().splitlines()
        if len(lines) != (written := self._lines().get(name, len(lines))):
            raise ValueError(f"it has {len(lines):,} of its {written:,} lines")
        return list(map(json.loads, lines))

    def write_lines(self, name: str, rows: Iterable[Json]) -> None:
        lines = [json.dumps(row, allow_nan=False) + "\n" for row in rows]
        self.write_json("run.json", self.read_json("run.json") | {"lines": self._lines() | {name: len(lines)}})
        self.write(name, "".join(lines).encode())

    def _lines(self) -> dict[str, int]:
        """How many each JSON Lines file was written with, so that one that has lost its end is noticed."""
        return dict(self.read_json("run.json").get("lines", {})) if self.has("run.json") else {}

    @contextlib.contextmanager
    def reading(self, name: str, remedy: str = "Restore it, or make the run again in a new folder") -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except (OSError, ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
            raise InputError(f"{self.path / name} is missing or damaged ({error!r}). {remedy}.") from None
