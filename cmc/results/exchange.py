"""A scored circuit in the two file formats of hannamw/EAP-IG, which MIB submissions use.

That library's matrices have our layout, and its scores, for MIB's negated metric, have our sign. Its readers ignore
the extra key `cmc`, a checksum that tells an untouched export from a file that somebody made or edited.
"""

import hashlib
import io
import json
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from cmc.engine.graph import Graph
from cmc.errors import InputError
from cmc.files import write_whole
from cmc.results.folder import is_run_file

SUFFIXES = (".json", ".pt")


def export(graph: Graph, scores: Tensor, circuit: Tensor, width: int, suffix: str) -> bytes:
    """The file's content: every edge's score, and whether the bool matrix `circuit` keeps it.

    A node is in the graph if a kept edge touches it. Edges on no path from `input` to `logits` stay in, so
    the circuit reads back whole. The library prunes them before it evaluates, which changes no value.
    """
    if suffix not in SUFFIXES:
        raise InputError(f"Cannot export a circuit as {suffix!r}. Use {' or '.join(SUFFIXES)}.")
    if scores.shape != graph.shape or circuit.shape != graph.shape:
        raise InputError(
            f"The scores are {list(scores.shape)} and the circuit is {list(circuit.shape)}, but this graph's "
            f"matrices are {list(graph.shape)}. Give those of one model."
        )
    scores, kept = scores.detach().cpu().float().where(graph.mask, 0), circuit.cpu().bool() & graph.mask
    nodes = torch.cat([kept.any(1), torch.tensor([True])])  # the sources, then `logits`
    nodes[graph.owners[kept.any(0)]] = True
    cfg = {"n_layers": graph.layers, "n_heads": graph.heads, "parallel_attn_mlp": False, "d_model": width}
    return (_as_json if suffix == ".json" else _as_pt)(graph, cfg, scores, kept, nodes)


def _as_json(graph: Graph, cfg: dict[str, int], scores: Tensor, kept: Tensor, nodes: Tensor) -> bytes:
    sources, destinations = graph.sources, graph.destinations
    edges = zip(*graph.mask.nonzero().T.tolist(), scores[graph.mask].tolist(), kept[graph.mask].tolist(), strict=True)
    content = {
        "cfg": cfg,
        "nodes": {name: {"in_graph": on} for name, on in zip([*sources, "logits"], nodes.tolist(), strict=True)},
        "edges": {f"{sources[u]}->{destinations[v]}": {"score": score, "in_graph": on} for u, v, score, on in edges},
    }
    return _signed(json.dumps(content).encode().removesuffix(b"}"))


def _as_pt(graph: Graph, cfg: dict[str, int], scores: Tensor, kept: Tensor, nodes: Tensor) -> bytes:
    content = {
        "cfg": cfg,
        "src_nodes": graph.sources,
        "dst_nodes": graph.destinations,
        "edges_scores": scores,
        "edges_in_graph": kept,
        "nodes_in_graph": nodes[:-1],
    }
    file = io.BytesIO()
    torch.save(content | {"cmc": _checksum(content)}, file)
    return file.getvalue()


def write_export(path: Path, content: bytes, force: bool) -> None:
    if is_run_file(path):
        raise InputError(
            f"{path} is reserved for a run's own files. Choose another name, such as circuit{path.suffix} at the top "
            "of the run."
        )
    if path.exists() and not force and not _is_untouched_export(path):
        raise InputError(
            f"{path} exists, and is not an export as CMC left it. Choose another name, or "
            "replace it with --force (force=True in Python)."
        )
    write_whole(path.resolve(), content)


def _is_untouched_export(path: Path) -> bool:
    if path.suffix.lower() == ".json":
        content = path.read_bytes()
        return content == _signed(content.rpartition(b', "cmc"')[0])
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
        return bool(saved.pop("cmc") == _checksum(saved))
    except Exception:  # another program's archive raises almost anything
        return False


def _signed(unclosed: bytes) -> bytes:
    return unclosed + f', "cmc": "{hashlib.sha256(unclosed).hexdigest()}"}}'.encode()


def _checksum(content: Mapping[str, object]) -> str:
    values = (v.numpy().tobytes() if isinstance(v, Tensor) else repr(v).encode() for v in content.values())
    return hashlib.sha256(b"".join(values)).hexdigest()
