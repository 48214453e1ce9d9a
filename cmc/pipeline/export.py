"""Write a run's circuit for hannamw/EAP-IG, anywhere but over one of a run's own files."""

from pathlib import Path

from torch import Tensor

from cmc.api import Model
from cmc.errors import InputError
from cmc.files import user_path
from cmc.results.attribution import AttributionResult
from cmc.results.exchange import SUFFIXES, export, write_export


def export_circuit(model: Model, found: AttributionResult, to: str | Path, k: int, force: bool) -> Tensor:
    """Returns the circuit. The model is looked for only if the run lacks its width, as those of release 0.1 do."""
    target, suffix = user_path(to), Path(to).suffix.lower()
    if suffix not in SUFFIXES:
        raise InputError(f"The extension of {to} names no format. End --to in {' or '.join(SUFFIXES)}.")
    if target.is_dir():
        raise InputError(f"{to} is a folder. Give --to the name of a file.")
    circuit, width = found.circuit(k), found.summary.width or model.checkpoint.config.width
    write_export(target, export(found.graph, found.scores, circuit, width, suffix), force)
    return circuit
