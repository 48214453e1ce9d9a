"""Take a copy of a transformers or PEFT model that is in memory. Neither library is imported."""

import hashlib
import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cmc.models.adapters import Tensors, check_adapter
from cmc.models.checkpoint import Checkpoint
from cmc.models.decoder import Decoder
from cmc.models.errors import ModelError
from cmc.models.families import parse_config
from cmc.models.fingerprint import fingerprint
from cmc.models.tokenizer import Tokenizer
from cmc.models.weights import build_decoder

IN_MEMORY = "memory-"  # how the revision of such a model starts
_OWN_HOOKS = ("transformers.", "peft.", "accelerate.")  # these libraries' hooks leave the values alone


def copy_model(model: Any, tokenizer: Any, device: str, dtype: str) -> tuple[Checkpoint, Decoder, Tokenizer]:
    """The model is left as it is, and later changes to it do not reach the copy. The checkpoint has no files."""
    if not hasattr(model, "config") or not hasattr(tokenizer, "save_pretrained"):
        raise ModelError(
            "As `name`, give a hub id, a folder, or a transformers model together with tokenizer=its tokenizer."
        )
    for settings in getattr(model, "peft_config", {}).values():
        check_adapter(settings.to_dict(), saved=False)
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    raw = model.config.to_dict() | {"architectures": [type(model).__name__]}
    config, tensors = parse_config(raw), _collect(model, "", Tensors("The model", {}, {}, {}))
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        for name, content in {"config": raw, "generation_config": model.generation_config.to_dict()}.items():
            Path(folder, f"{name}.json").write_text(json.dumps(content, default=str))
        own_tokenizer = Tokenizer(Path(folder))
        files = fingerprint(
            Path(folder), [n for n in ("tokenizer.json", "chat_template.jinja") if Path(folder, n).exists()]
        )
    factors = [factor for pairs in tensors.updates.values() for pair in pairs for factor in pair]
    with ThreadPoolExecutor() as pool:
        hashes = list(pool.map(_hash, [*(load() for load in tensors.stored.values()), *factors]))
    content = repr((config, files, list(tensors.updates), hashes))
    checkpoint = Checkpoint(Path(), config, IN_MEMORY + hashlib.sha256(content.encode()).hexdigest()[:32])
    return checkpoint, build_decoder(config, lambda: tensors, device, dtype), own_tokenizer


def _hash(tensor: Tensor) -> str:
    return hashlib.sha256(tensor.cpu().contiguous().view(torch.uint8).numpy().data).hexdigest()


def _collect(module: Any, name: str, tensors: Tensors) -> Tensors:
    """Add the module's parameters, under the names that they would have without PEFT's wrappers."""
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    if not all(str(getattr(hook, "__module__", "")).startswith(_OWN_HOOKS) for hook in hooks):
        raise ModelError(f"{name or 'The model'} has a forward hook, which CMC would not run. Remove it first.")
    children = dict(module.named_children())
    if "modules_to_save" in children:
        trained = [module.modules_to_save[each] for each in module.active_adapters if each in module.modules_to_save]
        return _collect(module.original_module if module.disable_adapters or not trained else trained[0], name, tensors)
    if "base_layer" in children:
        _add_adapters(module, name, tensors)
        return _collect(module.base_layer, name, tensors)
    for own, parameter in module.named_parameters(name, recurse=False):
        if parameter.is_meta:
            raise ModelError(f"The tensor {own} is offloaded. Load the whole model, or give CMC its folder.")
        tensors.stored[own] = parameter.detach
    for own, child in children.items():
        _collect(child, f"{name}.{own}".lstrip("."), tensors)
    return tensors


def _add_adapters(layer: Any, name: str, tensors: Tensors) -> None:
    if layer.merged and layer.disable_adapters:
        raise ModelError(f"The adapter of {name} is both merged and disabled. Call unmerge_adapter() first.")
    for each in [] if layer.merged or layer.disable_adapters else layer.active_adapters:
        if each in layer.lora_A:
            tensors.add_lora(name, layer.lora_A[each].weight, layer.lora_B[each].weight, layer.scaling[each], False)
        elif each in layer.lora_embedding_A:
            tensors.add_lora(
                name, layer.lora_embedding_A[each], layer.lora_embedding_B[each], layer.scaling[each], True
            )
