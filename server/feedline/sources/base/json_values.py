"""The one rule by which every reader parses JSON.

A document is UTF-8, with or without a byte-order mark, and has the value that `json.loads` gives:
integers are exact at any size, and NaN and Infinity, which Python writes, are floats. A string
with a lone surrogate is invalid, because no tokenizer or batch can hold it.
"""

import json
from codecs import BOM_UTF8
from collections.abc import Collection
from typing import Any

import msgspec

from feedline.core.table import format_value

_decode_strict = msgspec.json.Decoder().decode


def parse_json(data: bytes, fields: Collection[str] = ()) -> Any:
    """Returns the value of the JSON document `data`.

    Args:
        data: One document, encoded as UTF-8.
        fields: If not empty, the only keys of a top-level object that the caller uses. A lone
            surrogate under another key is not an error.

    Raises:
        ValueError: `data` is not UTF-8, is not JSON, is nested too deeply, or has a lone
            surrogate. The message quotes the data and names the cause.
    """
    data = data.removeprefix(BOM_UTF8)
    # msgspec is several times faster than json, and agrees with it on all that it accepts.
    try:
        return _decode_strict(data)
    except ValueError, RecursionError:
        pass
    try:
        text = data.decode()
    except UnicodeDecodeError as error:
        raise ValueError(describe_invalid_utf8(error)) from None
    try:
        value = used = json.loads(text)
        if "\\u" in text:  # UTF-8 has no surrogates, so only an escape can give one.
            if fields and isinstance(value, dict):
                used = [value.get(name) for name in fields]
            msgspec.json.encode(used)  # Raises UnicodeEncodeError at a lone surrogate.
    except UnicodeEncodeError as error:
        raise ValueError(
            f"{format_value(text)} has the lone surrogate {error.object[error.start]!a}, which is "
            "half of a UTF-16 pair and not valid Unicode"
        ) from None
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{format_value(text)} is not JSON ({error.msg}: character {error.pos + 1})"
        ) from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{format_value(text)} cannot be parsed as JSON ({error})") from None
    return value


def describe_invalid_utf8(error: UnicodeDecodeError) -> str:
    """Returns an error message that quotes the bytes around the invalid sequence."""
    context = error.object[max(error.start - 20, 0) : error.end + 20]
    return f"{format_value(context)} is not UTF-8. Convert the file, for example with iconv"
