"""Whose code is this? Every part of the guard asks here.

Code belongs to a framework or to the user. The user's code may lie anywhere, also in an installed package: a project
that was installed with pip holds the same state and makes the same mistakes as one that runs from its folder.
"""

import functools
import sys
import sysconfig
from types import FrameType, ModuleType
from typing import Any

# These pass tensors on and keep their own books. They are never at fault, and restore their own state.
_FRAMEWORKS = frozenset(
    {
        "lightning",
        "lightning_devguard",
        "lightning_fabric",
        "lightning_utilities",
        "numpy",
        "pytorch_lightning",
        "torch",
        "torchmetrics",
    }
)
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def _file_of(module: str) -> str:
    return getattr(sys.modules.get(module), "__file__", None) or ""


def _is_in_site_packages(file: str) -> bool:
    return "site-packages" in file or "dist-packages" in file


def is_framework_module(module: str) -> bool:
    """Whether the module of this name is part of Python, torch, Lightning, torchmetrics, NumPy or the guard."""
    package = module.partition(".")[0]
    if package in _FRAMEWORKS:
        return True
    # A script's folder may hold a module with the name of a standard one, such as `code` or `profile`.
    file = _file_of(module)
    return package in sys.stdlib_module_names and (not file or file.startswith(_STANDARD_LIBRARY))


def is_users(value: object) -> bool:
    """Whether a class or function, or a method's function, was defined outside the frameworks."""
    return not is_framework_module(str(getattr(value, "__module__", None) or "builtins"))


_is_users_class = functools.lru_cache(maxsize=1024)(is_users)


def is_users_object(value: object) -> bool:
    """Whether the class of `value` is the user's. The answer is kept, since a model may have thousands of layers."""
    cls: Any = type(value)
    return _is_users_class(cls)


def is_users_frame(frame: FrameType) -> bool:
    return not is_framework_module(str(frame.f_globals.get("__name__", "builtins")))


def installed_package(module: str) -> str | None:
    """The installed package that holds the module of this name, if one does.

    This is only for the wording of a fix, since the user may be unable to edit such code.
    """
    return module.partition(".")[0] if _is_in_site_packages(_file_of(module)) else None


def project_files() -> list[str]:
    """The source files of the user's modules that this process has imported, without those of installed packages."""
    files = []
    for name, module in sys.modules.copy().items():
        file = vars(module).get("__file__") if type(module) is ModuleType else None  # a lazy module would load
        if not isinstance(file, str) or _is_in_site_packages(file):
            continue
        if file.endswith(".py") and not is_framework_module(name):
            files.append(file)
    return files


def is_project_code(value: object, home: object) -> bool:
    """Whether a class or function is the user's, and no library that the class `home` merely uses."""
    if not is_users(value):
        return False
    package = installed_package(value.__module__)
    return package is None or package == home.__module__.partition(".")[0]
