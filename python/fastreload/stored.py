"""Reads the JSON of fastreload's own files, such as manifests and tickets, into checked values."""

import json
from collections.abc import Set
from functools import cache
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

T = TypeVar("T")

_adapter: Any = cache(TypeAdapter)


def decode(kind: type[T], text: str | bytes, *, required: Set[str] = frozenset()) -> T:
    """Raise a `ValueError` of one line if the text is damaged. The caller names the file.

    Keys that `kind` lacks are left for the release that knows them. Those in `required` must be
    there even if they have a default.
    """
    try:
        # pydantic's own parser refuses the escapes that stand for a path's bytes which are no text.
        found = json.loads(text)
        value: T = _adapter(kind).validate_python(found)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"{list(first['loc']) or 'all of it'}: {first['msg']}") from None
    for key in sorted(required):
        if key not in found:
            raise ValueError(f"{key!r} is missing")
    return value
