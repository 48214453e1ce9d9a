"""Dataclasses to JSON and back. Their type annotations are the only description of the files."""

import json
from dataclasses import fields
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
import pydantic
import safetensors.torch
import torch
from torch import Tensor

T = TypeVar("T")
Json = dict[str, Any]

OMIT_NONE = {"omit_none": True}  # as a field's metadata, it leaves the key out of the file while the value is None


def as_dict(value: Any) -> Json:
    """A dataclass's own fields. `json.dumps` takes this as its `default`."""
    values = ((field, getattr(value, field.name)) for field in fields(value))
    return {field.name: each for field, each in values if each is not None or "omit_none" not in field.metadata}


def parse(kind: type[T], raw: object) -> T:
    """A value of this type from what JSON holds. Raises a `ValueError` that names the first field that is wrong."""
    try:
        return cast(T, _adapter(cast(Any, kind)).validate_python([raw])[0])
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"{'.'.join(map(str, first['loc'][1:]))}: {first['msg']}") from None


@cache
def _adapter(kind: Any) -> pydantic.TypeAdapter[Any]:
    # pydantic takes no config for a bare dataclass, so the value is parsed inside a list.
    return pydantic.TypeAdapter(list[kind], config=pydantic.ConfigDict(arbitrary_types_allowed=True))


def pack(value: object) -> bytes:
    """A safetensors file of any value that is made of dataclasses, tensors, arrays and what JSON holds."""
    tensors: dict[str, Tensor] = {}

    def encode(each: object) -> Json:
        if not isinstance(each, Tensor | np.ndarray):
            return as_dict(each)
        name = str(len(tensors))
        tensors[name] = torch.as_tensor(each).cpu().contiguous().clone()
        return {"$tensor" if isinstance(each, Tensor) else "$array": name}

    text = json.dumps(value, default=encode)
    return safetensors.torch.save(tensors, {"value": text})


def unpack(kind: type[T], path: Path, mapped: bool = False) -> T:
    """The value that `pack` made this file from. `mapped` tensors stay on the disk until they are read."""
    tensors = safetensors.torch.load_file(path) if mapped else safetensors.torch.load(path.read_bytes())

    def decode(raw: Json) -> object:
        if "$array" in raw:
            return tensors[raw["$array"]].numpy()
        return tensors[raw["$tensor"]] if "$tensor" in raw else raw

    with safetensors.safe_open(path, "pt") as file:
        return parse(kind, json.loads(file.metadata()["value"], object_hook=decode))
