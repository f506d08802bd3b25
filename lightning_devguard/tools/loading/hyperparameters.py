"""The hyperparameters in a Lightning checkpoint, and those among them that name a file on the author's machine."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from lightning_devguard.files.placeholders import contents
from lightning_devguard.state import tree

# Where Lightning has kept a model's hyperparameters, oldest first.
ARGUMENT_KEYS = ("hparams", "module_arguments", "hyper_parameters")
# An absolute path on any system, or a relative one to a file of weights.
_SURELY_A_PATH = re.compile(r"(/|~/|[A-Za-z]:[\\/])[^\n]*\w[^\n]*|[^\n:]+\.(pt|pth|ckpt|bin|safetensors)")
_LONGEST_PATH = 1000


@dataclass(frozen=True)
class AbsentPath:
    """A hyperparameter's `name`, such as `config["vocabulary"]`, and the path in it that does not exist here."""

    name: str
    path: str


def saved_hyperparameters(content: Mapping[str, Any]) -> dict[str, Any]:
    saved: dict[str, Any] = {}
    for key in ARGUMENT_KEYS:
        values = contents(content.get(key, {}))
        if not isinstance(values, Mapping):
            values = getattr(values, "__dict__", {})
        saved.update((name, value) for name, value in values.items() if isinstance(name, str))
    return saved


def absent_paths(hyperparameters: Mapping[str, Any]) -> list[AbsentPath]:
    """The values that are plainly paths, and that lead nowhere on this machine."""
    texts = _texts(hyperparameters)
    return [AbsentPath(name, text) for name, text in texts if _SURELY_A_PATH.fullmatch(text) and _is_absent(text)]


def absent_paths_in_error(hyperparameters: Mapping[str, Any], error: BaseException) -> list[AbsentPath]:
    """The values that lead nowhere on this machine, and that `error` names as a path or as the start of one."""
    message = " ".join(str(each) for each in (error, error.__cause__, error.__context__)).replace("\\\\", "\\")
    found = []
    for name, text in _texts(hyperparameters):
        # A bare word, such as an unknown activation's name, is a path only if the system says so.
        may_be_path = isinstance(error, FileNotFoundError) or re.search(r"[/\\]|\.[A-Za-z]", text)
        is_named = re.search(rf"(?<![\w.-]){re.escape(os.path.normpath(text).removeprefix('~'))}(?![\w-])", message)
        if may_be_path and is_named and _is_absent(text):
            found.append(AbsentPath(name, text))
    return found


def _texts(hyperparameters: Mapping[str, Any]) -> list[tuple[str, str]]:
    leaves = [
        leaf for name, value in hyperparameters.items() for leaf in tree.walk(value, name, opaque=(PurePath,)).leaves
    ]
    texts = [(name, str(value)) for name, value in leaves if isinstance(value, (str, PurePath))]
    return [(name, text) for name, text in texts if 0 < len(text) <= _LONGEST_PATH]


def _is_absent(path: str) -> bool:
    # On Windows, asking for a network path would contact a host that the file's author chose.
    is_remote = "://" in path or path.replace("\\", "/").startswith("//")
    return not is_remote and not os.path.exists(os.path.expanduser(path.replace("\0", "")))
