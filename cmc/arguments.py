"""Validate the arguments of a public call against its type annotations, with pydantic.

Validation is strict: a text is never a number, and a text is never a list. Arrays, tensors, pandas columns and
iterators are accepted where a list is annotated, and NumPy or PyTorch scalars where a number is. They reach the
function as lists and Python numbers.
"""

import functools
import inspect
import operator
import os
import pkgutil
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import NoneType, UnionType
from typing import TYPE_CHECKING, Annotated, Any, Literal, ParamSpec, TypeVar, Union, get_args, get_origin

from cmc.errors import InputError

if TYPE_CHECKING:
    from pydantic_core import CoreSchema

P = ParamSpec("P")
R = TypeVar("R")

# The names that quoted annotations use. They are imported when such an argument is given, so `import cmc` stays fast.
_DEFERRED_NAMES = {
    "AttributionResult": "cmc.results.attribution:AttributionResult",
    "Explanation": "cmc.results.explanation:Explanation",
    "Listener": "cmc.pipeline.study:Listener",
    "Model": "cmc.api:Model",
    "torch": "torch",
}


def validate_arguments(function: Callable[P, R]) -> Callable[P, R]:
    """Make `function` raise an `InputError` that names the parameter if an argument does not match its annotation."""
    signature = inspect.signature(function)

    @functools.cache
    def get_validator(name: str) -> Callable[[Any], Any]:
        return _build_validator(function, signature.parameters[name])

    @functools.cache  # `Signature.bind` takes several times as long as `Tokenizer.decode`
    def get_validators(positional_count: int, keywords: tuple[str, ...]) -> list[Callable[[Any], Any]]:
        """Return the validator of each positional argument, followed by that of each keyword argument."""
        keyword_indices = {name: index for index, name in enumerate(keywords, positional_count)}
        try:
            bound = signature.bind(*range(positional_count), **keyword_indices)
        except TypeError as error:
            known = ", ".join(name for name in signature.parameters if name != "self")
            raise InputError(f"{function.__name__}(): {error}. Its parameters are ({known}).") from None
        names_by_index: dict[int, str] = {}
        for name, bound_value in bound.arguments.items():
            kind = signature.parameters[name].kind
            if kind is inspect.Parameter.VAR_KEYWORD:
                names_by_index |= dict.fromkeys(bound_value.values(), name)
            elif kind is inspect.Parameter.VAR_POSITIONAL:
                names_by_index |= dict.fromkeys(bound_value, name)
            else:
                names_by_index[bound_value] = name
        return [get_validator(names_by_index[index]) for index in sorted(names_by_index)]

    @functools.wraps(function)
    def validate_and_call(*args: Any, **kwargs: Any) -> R:
        validators = get_validators(len(args), tuple(kwargs))
        values = list(map(operator.call, validators, (*args, *kwargs.values())))
        return function(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))

    return validate_and_call


def _build_validator(function: Callable[..., Any], parameter: inspect.Parameter) -> Callable[[Any], Any]:
    from pydantic_core import SchemaValidator, ValidationError

    if parameter.name == "self":
        return lambda value: value
    annotation = parameter.annotation
    if isinstance(annotation, str):
        deferred = {name: pkgutil.resolve_name(path) for name, path in _DEFERRED_NAMES.items() if name in annotation}
        annotation = eval(annotation, inspect.unwrap(function).__globals__ | deferred)
    schema, description = _build_schema(annotation)
    validator = SchemaValidator(schema)

    def validate(value: Any) -> Any:
        if isinstance(value, Iterator):  # each member of a union reads the value
            value = list(value)
        try:
            return validator.validate_python(value)
        except ValidationError:
            raise InputError(
                f"{function.__name__}(): `{parameter.name}` must be {description}, but got "
                f"{type(value).__name__} {reprlib.repr(value):.200}."
            ) from None

    return validate


def _build_schema(annotation: Any) -> tuple["CoreSchema", str]:
    """Return the annotation's schema, and its description for error messages.

    A class is checked with `isinstance`. Of a `Literal`, only the type is checked: the function names a wrong value.
    `Annotated[T, text]` replaces the description of T.
    """
    from pydantic_core import core_schema

    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin is Annotated:
        return _build_schema(arguments[0])[0], arguments[1]
    if origin is Literal:
        return _build_schema(type(arguments[0]))[0], " | ".join(map(repr, arguments))
    if origin is Callable:
        argument_count = len(arguments[0])
        check = functools.partial(_check_arity, argument_count=argument_count)
        schema = core_schema.no_info_after_validator_function(check, core_schema.callable_schema())
        return schema, f"a function of {argument_count} argument(s)"
    if origin is None:
        return _build_class_schema(annotation)

    schemas, descriptions = zip(*map(_build_schema, arguments), strict=True)
    if origin in (Union, UnionType):
        return core_schema.union_schema(list(schemas)), " | ".join(descriptions)
    if origin in (Mapping, dict):
        return core_schema.dict_schema(*schemas), f"dict[{', '.join(descriptions)}]"
    if origin is tuple:
        return core_schema.tuple_schema(list(schemas)), f"tuple[{', '.join(descriptions)}]"
    if origin in (Iterable, Sequence):
        convert = functools.partial(_convert_to_list, accept_mapping=origin is Iterable)
        list_schema = core_schema.list_schema(schemas[0], strict=True)
        return core_schema.no_info_before_validator_function(convert, list_schema), f"list[{descriptions[0]}]"
    raise NotImplementedError(f"validate_arguments does not support the annotation {annotation}.")


def _build_class_schema(annotation: Any) -> tuple["CoreSchema", str]:
    from pydantic_core import core_schema

    scalar_schemas: dict[type, CoreSchema] = {
        bool: core_schema.bool_schema(strict=True),
        int: core_schema.int_schema(strict=True),
        float: core_schema.float_schema(strict=True),
    }
    if annotation in scalar_schemas:
        schema = scalar_schemas[annotation]
        converting_schema = core_schema.no_info_before_validator_function(_convert_to_scalar, schema)
        return core_schema.union_schema([schema, converting_schema], mode="left_to_right"), annotation.__name__
    if annotation is Any:
        return core_schema.any_schema(), "Any"
    if annotation is NoneType:
        return core_schema.none_schema(), "None"
    return core_schema.is_instance_schema(os.PathLike if annotation is Path else annotation), annotation.__name__


def _check_arity(function: Callable[..., Any], argument_count: int) -> Callable[..., Any]:
    """Raise a `ValueError`, which pydantic collects, if `function` does not take `argument_count` arguments."""
    try:
        signature = inspect.signature(function, follow_wrapped=False)
    except ValueError:  # PyTorch's built-in functions have no signature
        return function
    try:
        signature.bind(*range(argument_count))
    except TypeError as error:
        raise ValueError(error) from None
    return function


def _convert_to_scalar(value: Any) -> Any:
    """Unwrap a NumPy or PyTorch scalar. A whole float, such as 2e9, becomes an int."""
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value


def _convert_to_list(value: Any, accept_mapping: bool) -> Any:
    """Return a collection's items as a list, and any other value unchanged.

    With `accept_mapping`, a mapping such as `top_components()` stands for its keys, unless it is a mapping of edits.
    """
    if isinstance(value, list):
        return value
    dimension_count = getattr(value, "ndim", None)
    if isinstance(value, str | bytes) or not isinstance(value, Iterable) or dimension_count == 0:
        return value
    if isinstance(value, Mapping) and (not accept_mapping or any(map(callable, value.values()))):
        return value
    if dimension_count == 1 and hasattr(value, "tolist"):
        return value.tolist()
    return list(value)
