"""Build a decoder from a checkpoint's tensors."""

import functools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from cmc.kernels.matmul import is_native
from cmc.models.activated import Activated, Factors, projections
from cmc.models.adapters import WEIGHTS_FILE, Tensors, with_saved_adapter
from cmc.models.checkpoint import Checkpoint, open_safetensors, weight_files
from cmc.models.config import Config
from cmc.models.decoder import Decoder
from cmc.models.errors import ModelError
from cmc.models.families import family
from cmc.models.isolation import isolated
from cmc.models.memory import host_room, is_out_of_memory
from cmc.models.ops import Linear

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def pick_device(name: str = "auto") -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if name not in ["cpu", *(f"cuda:{i}" for i in range(torch.cuda.device_count()))] and not (
        name == "cuda" and torch.cuda.is_available()
    ):
        raise ModelError(
            f"The device {name!r} is not available: PyTorch sees the CPU and {torch.cuda.device_count()} CUDA "
            "device(s). Use auto, cpu, cuda or cuda:N."
        )
    return torch.device(name)


def pick_dtype(name: str, device: torch.device, config: Config | None = None) -> torch.dtype:
    """`auto` is bfloat16 where the hardware multiplies in it and the model is accurate in it, and else float32."""
    if name in DTYPES:
        return DTYPES[name]
    if name != "auto":
        raise ModelError(f"Unknown dtype {name!r}. Use auto, {', '.join(DTYPES)}.")
    on_gpu = device.type == "cuda"
    fast = torch.cuda.get_device_capability(device)[0] >= 8 if on_gpu else is_native("cpu", torch.bfloat16)
    return torch.bfloat16 if fast and not (config and config.needs_float32) else torch.float32


class Weights:
    """What a family's `build` takes its tensors from. Each is checked, and a tensor that is left over is an error."""

    def __init__(self, config: Config, tensors: Tensors, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self._config, self._tensors, self._dtype = device, config, tensors, dtype
        self._size = self._unfilled = (config.flops // 2 + config.vocabulary * config.width) * dtype.itemsize

    def read(self, name: str, *shape: int, transposed: bool = False) -> Tensor:
        """A tensor, with any adapter merged in. `transposed` is for a matrix that is stored as [inputs, outputs]."""
        stored, replaced = self._tensors.stored.pop(name, None), self._tensors.replaced.pop(name, None)
        if (load := replaced or stored) is None:
            raise ModelError(f"The tensor {name} is missing from {self._tensors.source}. Download or save it again.")
        tensor = load()
        if tensor.dtype not in (*DTYPES.values(), torch.float64):
            raise ModelError(f"The tensor {name} is quantized ({tensor.dtype}). Use the unquantized checkpoint.")
        if tensor.shape != (implied := shape[::-1] if transposed else shape):
            raise ModelError(
                f"The tensor {name} has shape {list(tensor.shape)}, but config.json implies {list(implied)}. "
                "Download or save the model again."
            )
        tensor = tensor.T if transposed else tensor
        for left, right in self._tensors.updates.pop(name, []):
            if (len(left), right.shape[1]) != shape:
                raise ModelError(f"The adapter does not fit the tensor {name}. It was made for another model.")
            tensor = torch.addmm(tensor.to(self.device).float(), left.to(self.device), right.to(self.device))
        return tensor

    def vector(self, name: str, *shape: int) -> Tensor:
        """A gain, a bias or a small table, which stays in float32."""
        return self.read(name, *shape).to(self.device, torch.float32, copy=True)

    def linear(self, *parts: Tensor, bias: Tensor | None = None, by_input: bool = False) -> Linear:
        """Matrices [outputs, inputs], one below the other. `by_input` lays each head's columns together in memory."""
        if self.device.type == "cpu" and (short := self._unfilled - host_room()) > 0:  # others may be loading too
            size = self._size / 2**30
            raise MemoryError(f"its weights take {size:.3g} GiB, and only {size - short / 2**30:.3g} is free")
        shape = sum(map(len, parts)), parts[0].shape[1]
        weight = torch.empty(shape[::-1] if by_input else shape, dtype=self._dtype, device=self.device)
        weight = weight.T if by_input else weight
        for rows, part in zip(weight.split(list(map(len, parts))), parts, strict=True):
            rows.copy_(part)
        self._unfilled -= weight.nbytes
        return Linear(weight, bias)

    def embeddings(self, *names: str) -> tuple[Tensor, Tensor]:
        """The embedding and the unembedding. A tied model may store either or both, and two that differ are untied."""
        stored, shape = self._tensors.stored, (self._config.vocabulary, self._config.width)
        if self._config.tied and (present := [stored[name] for name in names if name in stored]):
            stored |= {name: present[0] for name in names if name not in stored}
        first, second = (self.read(name, *shape) for name in names)
        if self._config.tied and (first.is_set_to(second) or torch.equal(first, second.to(first.device))):
            return (table := self.linear(first).weight), table
        self._size = self._unfilled = self._size + first.numel() * self._dtype.itemsize
        return self.linear(first).weight, self.linear(second).weight

    def drop_prefix(self, prefix: str) -> None:
        self._tensors = self._tensors.without_prefix(prefix)

    def ignore(self, *endings: str) -> None:
        for name in [name for name in self._tensors.stored if name.endswith(endings)]:
            del self._tensors.stored[name]

    def build(self) -> Decoder:
        activated = self._activated() if self._tensors.invocation else None
        decoder = replace(family(self._config.family).build(self._config, self), activated=activated)
        if extra := [*self._tensors.stored, *self._tensors.replaced, *self._tensors.updates]:
            raise ModelError(
                f"{self._tensors.source} holds the tensor {extra[0]}, which its config.json does not account for. "
                "Without it this would be a different model; use a plain checkpoint."
            )
        return decoder

    def _activated(self) -> Activated:
        known, factors = projections(self._config), {}
        for name in [name.removesuffix(".weight") for name in self._tensors.updates]:
            ((b, a),), where = self._tensors.updates.pop(f"{name}.weight"), known.get(name)
            if not where or (len(b), a.shape[1]) != (where.outputs.stop - where.outputs.start, where.inputs):
                raise ModelError(f"CMC cannot run an activated adapter on {name}, or it was made for another model.")
            factors[name] = Factors(where, a.to(self.device, copy=True), b.to(self.device))
        return Activated(self._tensors.invocation, factors)


def load_decoder(checkpoint: Checkpoint, device: str = "auto", dtype: str = "auto") -> Decoder:
    """`dtype` is that of the matrix products. Norm gains and biases are always float32."""
    return build_decoder(checkpoint.config, lambda: _stored_tensors(checkpoint), device, dtype)


@isolated
def build_decoder(config: Config, tensors: Callable[[], Tensors], device: str, dtype: str) -> Decoder:
    where = pick_device(device)
    precision = pick_dtype(dtype, where, config)
    try:
        return Weights(config, tensors(), where, precision).build()
    except (MemoryError, OSError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        cause = str(error).partition("\n")[0] or "out of memory"
    # Raised out here, so that no traceback keeps the weights that did load.
    halved = "dtype bfloat16 (half the size), " if precision == torch.float32 else ""
    raise ModelError(
        f"The model does not fit in memory on {where}: {cause.rstrip('.')}. "
        f"Free some memory, or use {halved}another device or a smaller model."
    )


def _stored_tensors(checkpoint: Checkpoint) -> Tensors:
    @functools.lru_cache(maxsize=1)
    def opened(path: Path, layer: tuple[str, ...]) -> safe_open:
        """Anew for each layer, so that the mapped file never stays resident beside the weights."""
        return open_safetensors(path)

    def load(path: Path, name: str) -> Tensor:
        tensor: Tensor = opened(path, tuple(name.split(".")[:-3])).get_tensor(name)
        return tensor

    def by_name(*paths: Path) -> dict[str, Callable[[], Tensor]]:
        files = {path: open_safetensors(path).keys() for path in paths}
        return {name: functools.partial(load, path, name) for path, names in files.items() for name in names}

    folder, adapter = checkpoint.folder, checkpoint.adapter
    if not (paths := [folder / name for name in weight_files(folder)]):
        raise ModelError(f"{folder} has no model.safetensors. CMC reads safetensors only; save the model so.")
    tensors = Tensors(str(adapter or folder), by_name(*paths), {}, {})
    if not adapter:
        return tensors
    return with_saved_adapter(tensors, adapter, by_name(adapter / WEIGHTS_FILE), checkpoint.config.vocabulary)
