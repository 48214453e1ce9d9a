"""LoRA adapters in PEFT's format, which are merged into the weights, W + scale * B A, unless they are `activated`.

PEFT is never imported.
"""

import functools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cmc.models.errors import ModelError

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"

# The settings that are implemented here or that leave the forward pass alone. Any other must be unset.
_UNDERSTOOD = re.compile(
    "r|lora_alpha|rank_pattern|alpha_pattern|use_rslora|fan_in_fan_out|bias|(target|exclude)_modules|modules_to_save|"
    "layers_(to_transform|pattern)|lora_dropout|init_lora_weights|eva_config|(peft|task)_type|peft_version|revision|"
    "base_model_name_or_path|auto_mapping|inference_mode|megatron_core|qalora_group_size"
)
# The settings that are read here, which a hand-edited file can give the wrong type.
_TYPES: dict[str, Any] = {"lora_alpha": float, "alpha_pattern": dict[re.Pattern[str], float], "use_rslora": bool | None}
_TYPES |= dict.fromkeys(("base_model_name_or_path", "revision"), str | None)
_TYPES["alora_invocation_tokens"] = list[int] | None
_EMBEDDING = re.compile(r"(.*\.)?(embed_tokens|wte|lm_head)(\.base_layer)?\.weight")
_WRAPPED_MODULE = re.compile(r"\.(base_layer|original_module)(?=\.)")  # the base model's module inside PEFT's wrapper
_FACTOR = re.compile(r"(.+)\.lora_(embedding_)?A(?:\.weight)?")


class Tensors(NamedTuple):
    """A model's tensors by name, each behind a function that loads it."""

    source: str  # for messages
    stored: dict[str, Callable[[], Tensor]]
    replaced: dict[str, Callable[[], Tensor]]  # by an adapter. In a tied model, the other matrix stays as it was.
    updates: dict[str, list[tuple[Tensor, Tensor]]]  # pairs of float32 factors, whose products are added
    invocation: Sequence[int] = ()  # if they are an activated adapter's

    def without_prefix(self, prefix: str) -> "Tensors":
        renamed: list[Any] = [{name.removeprefix(prefix): each for name, each in part.items()} for part in self[1:4]]
        return self._replace(stored=renamed[0], replaced=renamed[1], updates=renamed[2])

    def add_lora(self, module: str, a: Tensor, b: Tensor, scale: float, is_embedding: bool) -> None:
        a, b = a.detach().float(), scale * b.detach().float()
        self.updates.setdefault(f"{module}.weight", []).append((a.T, b.T) if is_embedding else (b, a))


def check_adapter(settings: Mapping[str, Any], saved: bool) -> None:
    kind, start = settings.get("peft_type"), settings.get("init_lora_weights", True)
    unknown = [name for name, value in settings.items() if value and not _UNDERSTOOD.fullmatch(name)]
    if "alora_invocation_tokens" in unknown and not saved:
        raise ModelError("This adapter has alora_invocation_tokens. Save it, and give CMC its folder.")
    unknown = [f"the setting {name}" for name in unknown if name != "alora_invocation_tokens"]
    if kind != "LORA":
        unknown = [f"peft_type {getattr(kind, 'value', kind)!r} instead of 'LORA'"]
    elif saved and start not in (True, False, "gaussian", "eva", "orthogonal"):  # the others change the base's weights
        unknown = [f"init_lora_weights {start}"]
    if unknown:
        raise ModelError(
            f"This adapter has {unknown[0]}, and CMC can merge only a plain LoRA adapter exactly. If PEFT can merge "
            "it, give CMC the model that merge_and_unload() returns."
        )
    for name in _TYPES.keys() & settings.keys() if saved else ():
        from pydantic import TypeAdapter, ValidationError

        try:
            TypeAdapter(_TYPES[name]).validate_json(value := json.dumps(settings[name]), strict=True)
        except ValidationError as error:
            raise ModelError(f"{CONFIG_FILE} has {name} {value}. {error.errors()[0]['msg']}. Correct it.") from None


def check_adapter_shapes(shapes: Mapping[str, Sequence[int]], path: Path) -> None:
    """Refuse a weights file that would leave the base model unchanged. `shapes` has each tensor's shape by name."""
    remedy = "Save the adapter again. Under DeepSpeed ZeRO-3 or FSDP, gather the parameters first."
    if not any(map(_FACTOR.fullmatch, shapes)):
        raise ModelError(f"{path} holds no LoRA tensors. {remedy}")
    for name, shape in shapes.items():
        if 0 in shape:
            raise ModelError(f"The tensor {name} in {path} is empty (shape {list(shape)}). {remedy}")


def get_vocab_size(shapes: Mapping[str, Sequence[int]], base_vocab_size: int) -> int:
    """Return the row count of the embeddings that the adapter stores, which differs if it added tokens."""
    return next((shape[0] for name, shape in shapes.items() if _EMBEDDING.fullmatch(name)), base_vocab_size)


def _load_resized(load: Callable[[], Tensor], vocab_size: int) -> Tensor:
    """As transformers' `resize_token_embeddings`: drop the last rows, or append the mean row (without its noise)."""
    embedding = load()
    if len(embedding) >= vocab_size:
        return embedding[:vocab_size]
    mean_row = embedding.mean(0, dtype=torch.float32).to(embedding.dtype)
    return torch.cat([embedding, mean_row.expand(vocab_size - len(embedding), -1)])


def with_saved_adapter(
    tensors: Tensors, folder: Path, saved: Mapping[str, Callable[[], Tensor]], vocab_size: int
) -> Tensors:
    """`saved` are the adapter's own tensors: LoRA's factors, and any that it trained whole."""
    if any(map(_EMBEDDING.fullmatch, saved)):
        for name in filter(_EMBEDDING.fullmatch, tensors.stored):
            tensors.stored[name] = functools.partial(_load_resized, tensors.stored[name], vocab_size)
    settings = json.loads((folder / CONFIG_FILE).read_bytes())
    unread = {name.removeprefix("base_model.model."): load for name, load in saved.items()}
    for found in filter(None, map(_FACTOR.fullmatch, list(unread))):
        if (other := found[0][::-1].replace("A", "B", 1)[::-1]) not in unread:
            raise ModelError(f"The tensor {other} is missing from {folder}. Download or save it again.")
        module, a, b = found[1], unread.pop(found[0])(), unread.pop(other)()
        alphas = (value for key, value in settings.get("alpha_pattern", {}).items() if _names(key, module))
        scale = next(alphas, settings.get("lora_alpha", 8)) / len(a) ** (0.5 if settings.get("use_rslora") else 1)
        tensors.add_lora(module, a, b, scale, is_embedding=bool(found[2]))
    for name, load in unread.items():
        if _WRAPPED_MODULE.search(name):
            tensors.stored[_WRAPPED_MODULE.sub("", name)] = load
        else:
            tensors.replaced[name.replace(".modules_to_save.", ".")] = load
    return tensors._replace(invocation=settings.get("alora_invocation_tokens") or ())


def _names(pattern: str, module: str) -> bool:
    return re.fullmatch(rf"(.*\.)?({pattern})", module) is not None
