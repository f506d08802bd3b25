"""How messages and paths spell things, so that every part spells them alike."""

import json
from collections.abc import Iterable


def listed(names: Iterable[str], most: int = 3) -> str:
    """The first few names, and a count of the rest."""
    names = list(names)
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def dtype_name(dtype: object) -> str:
    """`float32` for `torch.float32`."""
    return str(dtype).removeprefix("torch.")


def subscript(key: object) -> str:
    """The step of a path that leads to `key`, such as `["image"]` or `[0]`."""
    return f"[{json.dumps(key, ensure_ascii=False) if isinstance(key, str) else repr(key)}]"
