"""A fitted intervention, and its form as a safetensors file."""

import hashlib
import json
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

from cmc.engine.steering import MEAN_ABLATION, Dose, References
from cmc.files import get_display_name, user_path
from cmc.results.folder import CALIBRATION, INTERVENTION, RunFolder
from cmc.results.serial import Json, parse
from cmc.study.abstention import Promise
from cmc.study.dose import DoseCurve
from cmc.study.familiarity import Familiarity
from cmc.study.probability import Probability
from cmc.study.records import Record
from cmc.study.settings import Settings, digest
from cmc.study.signals import Predictor

READOUTS = ("stated", "expected")
_PATH_SETTINGS = ("model", "dataset", "pairs")  # those that can hold a local path


def fingerprint(record: Record) -> int:
    """Of its question."""
    return hash_key(record.asked.key)


def hash_key(key: str) -> int:
    return int(digest(key)[:15], 16)


@dataclass(frozen=True)
class Intervention:
    settings: Settings  # of the run that it was fitted on, which name its model and prompts
    references: References  # for mean ablation and steering
    alphas: dict[str, float]  # steering's, for each readout
    adaptive: References  # each direction is already scaled by its gain
    curve: DoseCurve  # of `adaptive`
    predictor: Predictor  # that adaptive steering aims at
    probability: Probability
    seen: frozenset[int] | None = None  # the `fingerprint` of each fit question; release 0.2 kept none
    file_digest: str | None = field(default=None, compare=False)  # the SHA-256 of the file that it was loaded from

    def fixed_settings(self, readout: str) -> dict[str, Dose]:
        return {"mean_ablation": MEAN_ABLATION, "steering": Dose(self.alphas[readout])}

    @property
    def fixed_doses(self) -> list[Dose]:
        """Those of either readout."""
        return sorted({dose for readout in READOUTS for dose in self.fixed_settings(readout).values()})

    def adaptive_doses(self, predicted: np.ndarray) -> list[Dose]:
        """For each question, the alpha at which the model expects to be as sure as the predictor is."""
        return [Dose(alpha) for alpha in self.curve.alpha_for(100 * predicted).tolist()]

    @property
    def digest(self) -> str:
        return self.file_digest or hashlib.sha256(self.to_bytes()).hexdigest()

    def to_bytes(self) -> bytes:
        facts = {"settings": _remove_paths(self.settings).stored, "alphas": self.alphas, "bias": self.predictor.bias}
        arrays = {"weights": self.predictor.weights, "curve": np.stack([self.curve.alphas, self.curve.expected])}
        if familiarity := (own := self.probability).familiarity:
            facts["probability"] = {"method": own.method, "bias": own.predictor.bias, "limit": familiarity.limit}
            arrays["probability"] = own.predictor.weights
            arrays["familiarity"] = np.vstack([familiarity.mean, familiarity.spread, familiarity.directions])
        tensors = {name: torch.from_numpy(array.copy()) for name, array in arrays.items()}
        if self.seen is not None:
            tensors["seen"] = torch.tensor(sorted(self.seen), dtype=torch.int64)
        for name, references in (("references", self.references), ("adaptive", self.adaptive)):
            facts[name] = list(references.components)
            tensors[name] = torch.stack([references.corrupt, references.direction])
        return safetensors.torch.save(tensors, {"cmc": json.dumps(facts)})

    @staticmethod
    def load(run: str | Path) -> "Intervention":
        """From a run's folder, or from the file itself, which needs nothing else of its run.

        The file never depends on the test labels. So the promises and `beats_base_rate`, which do, come from the
        calibration beside it. It holds no local paths either, and those come from the `run.json` beside it.
        """
        path = user_path(run)
        folder, name = (RunFolder(path.parent), path.name) if path.is_file() else (RunFolder(path), INTERVENTION)
        folder.need(name, "recalibrate")
        with folder.reading(name):
            own = Intervention._read(str(folder.path / name))
        file_digest = hashlib.sha256((folder.path / name).read_bytes()).hexdigest()
        calibration = folder.read_json(CALIBRATION) if folder.has(CALIBRATION) else {}
        probability = own.probability
        if calibration.get("selective", {}).get("guarantees") == file_digest:
            with folder.reading(CALIBRATION):
                promises = parse(list[Promise], calibration["selective"]["thresholds"])
                probability = replace(probability, promises=promises, beats_base_rate=_has_test_skill(calibration))
        if probability.method == "constant":  # it is the base rate
            probability = replace(probability, beats_base_rate=False)
        settings = _restore_paths(own.settings, folder)
        return replace(own, settings=settings, probability=probability, file_digest=file_digest)

    @staticmethod
    def _read(path: str) -> "Intervention":
        with safetensors.safe_open(path, "pt") as file:
            facts = json.loads(file.metadata()["cmc"])
        tensors = {name: tensor.clone() for name, tensor in safetensors.torch.load_file(path).items()}
        references, adaptive = (References(facts[name], *tensors[name]) for name in ("references", "adaptive"))
        curve, predictor = DoseCurve(*tensors["curve"].numpy()), Predictor(tensors["weights"].numpy(), facts["bias"])
        settings, seen = Settings.parse(facts["settings"]), tensors.get("seen")
        probability = Probability("logistic", predictor)
        if own := facts.get("probability"):
            rows = tensors["familiarity"].numpy()
            familiarity = Familiarity(rows[0], rows[1], rows[2:], own["limit"])
            chosen = Predictor(tensors["probability"].numpy(), own["bias"])
            probability = Probability(own["method"], chosen, familiarity)
        fitted = references, facts["alphas"], adaptive, curve, predictor, probability
        return Intervention(settings, *fitted, None if seen is None else frozenset(seen.tolist()))


def _has_test_skill(calibration: Json) -> bool | None:
    """Whether the probability's Brier skill has an interval above 0. None if that is unknown."""
    metrics = {(row["name"], row["readout"]): row for row in calibration["methods"]}["probability", "expected"]
    if interval := metrics["intervals"].get("brier_skill"):
        if interval[0] <= 0:
            return False
        has_leaky_split = calibration["options"]["cmc"] == "0.6.0"  # near duplicates could be on both sides
        return None if has_leaky_split else True
    if metrics["brier_skill"] is not None and metrics["brier_skill"] <= 0:
        return False
    return None


def _remove_paths(settings: Settings) -> Settings:
    names: Json = {key: get_display_name(path) for key in _PATH_SETTINGS if (path := getattr(settings, key))}
    return replace(settings, **names)


def _restore_paths(settings: Settings, run_directory: RunFolder) -> Settings:
    """Take the paths from the run in `run_directory`, if it has the same model files and questions."""
    if not run_directory.has("run.json"):
        return settings
    run_settings = run_directory.settings()
    if (run_settings.revision, run_settings.data_digest) != (settings.revision, settings.data_digest):
        return settings
    return replace(settings, **{key: getattr(run_settings, key) for key in _PATH_SETTINGS})
