"""Checks a client's JSON arguments against the signature of a pipeline's function."""

import inspect
import typing
from annotationlib import Format
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace, UnionType
from typing import Any

import msgspec

from feedline.protocol.errors import PipelineError

MAX_ARGS_BYTES, MAX_ARGS_DEPTH = 64 << 10, 32
_TOO_DEEP_MESSAGE = f"they are nested more than {MAX_ARGS_DEPTH} deep"


def validate_arguments(name: str, function: Callable[..., Any], args: str) -> dict[str, Any]:
    """Converts a client's arguments to the types with which the parameters are annotated.

    Args:
        name: The pipeline's name, for error messages.
        function: The function that builds the pipeline.
        args: A JSON object of keyword arguments, or an empty string.

    Returns:
        The keyword arguments for `function`.

    Raises:
        PipelineError: If `args` is invalid, exceeds a limit, or does not match the signature.
    """
    signature = inspect.signature(function, annotation_format=Format.FORWARDREF)
    try:
        if len(args.encode()) > MAX_ARGS_BYTES:
            raise ValueError(f"they are over the limit of {MAX_ARGS_BYTES} bytes")
        keywords = msgspec.json.decode(args or "{}", type=dict[str, Any])
        _check_depth(keywords)
        for key, value in signature.bind(**keywords).arguments.items():
            parameter = signature.parameters[key]
            hint = _resolve_type_hint(function, parameter)
            if parameter.kind is parameter.VAR_KEYWORD:
                for keyword, keyword_value in value.items():
                    _convert_value(keyword, keyword_value, hint)
            else:
                keywords[key] = _convert_value(key, value, hint)
    except (TypeError, ValueError, RecursionError) as error:
        reason = _TOO_DEEP_MESSAGE if isinstance(error, RecursionError) else error
        display_signature = signature.replace(return_annotation=inspect.Signature.empty)
        raise PipelineError(f"The args do not fit {name}{display_signature}: {reason}.") from None
    return keywords


def _check_depth(keywords: dict[str, Any]) -> None:
    level: list[Any] = [keywords]
    for _ in range(MAX_ARGS_DEPTH):
        children = (
            child for node in level for child in (node.values() if type(node) is dict else node)
        )
        level = [child for child in children if isinstance(child, dict | list)]
    if level:
        raise ValueError(_TOO_DEEP_MESSAGE)


def _resolve_type_hint(function: Callable[..., Any], parameter: inspect.Parameter) -> Any:
    """Resolves only this annotation, since another may name a TYPE_CHECKING import."""
    if parameter.annotation is parameter.empty:
        return Any
    annotated_object = SimpleNamespace(__annotations__={"hint": parameter.annotation})
    namespace = inspect.unwrap(function).__globals__
    try:
        return typing.get_type_hints(annotated_object, namespace, include_extras=True)["hint"]
    except NameError as error:
        raise ValueError(
            f"{parameter.name} cannot be checked, as {error}. Import that outside TYPE_CHECKING"
        ) from None


def _convert_value(key: str, value: Any, hint: Any) -> Any:
    try:
        return msgspec.convert(value, hint, dec_hook=_decode_path)
    except msgspec.ValidationError as error:
        raise ValueError(f"{key} is {value!r}: {error}") from None
    except TypeError:  # msgspec rejects unions that are ambiguous in JSON, such as `str | Path`.
        if not isinstance(hint, UnionType):
            return value
    for member in typing.get_args(hint):
        with suppress(ValueError):
            _convert_value(key, value, member)
            return value
    raise ValueError(f"{key} is {value!r}, which is not {hint}")


def _decode_path(target_type: type, value: Any) -> Path:
    if target_type is not Path:
        raise ValueError(f"a {target_type.__name__} cannot be given as JSON")
    return Path(value)
