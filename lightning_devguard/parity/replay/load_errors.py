"""Explain why a checkpoint does not load."""

import re
from collections.abc import Collection

from lightning_devguard.findings import Finding, format_names, printable
from lightning_devguard.parity.record.constructor import Constructor, parameters
from lightning_devguard.parity.report import unverified

IMPORT_FIX = "make sure that a new Python process, started in the project's folder, can import the model's modules."
_MOST_LINES = 4
_MOST_CHARACTERS = 400


def describe(error: BaseException) -> str:
    """The exception's type and first lines. Validation libraries name the cause only after the first."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    text = printable(" ".join(lines[:_MOST_LINES]))[:_MOST_CHARACTERS].rstrip(".:")
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def missing_arguments(error: Exception, model_class: type, saved: Collection[str]) -> list[str]:
    """The constructor's arguments that the checkpoint lacks, if `error` is about them."""
    if isinstance(error, TypeError) and (
        missing := re.search(r"__init__\(\) missing \d+ required .*?: (.*)", str(error))
    ):
        return re.findall(r"'(\w+)'", missing[1])
    # A decorator that validates the arguments raises an error of its own before Python can.
    required = [one.name for one in parameters(model_class) if one.default is one.empty and one.name not in saved]
    return required if set(required) & set(re.findall(r"\w+", str(error))) else []


def is_about_keys(error: Exception) -> bool:
    return "loading state_dict" in str(error)


def load_error(loader: str, error: Exception, *, is_sharded: bool) -> Finding:
    """`loader` is "load_fn", or the name of the method that loads the file."""
    if isinstance(error, ImportError):
        return unverified(loader, f"{loader} raised {describe(error)}", IMPORT_FIX)
    if isinstance(error, MemoryError) or is_sharded:
        fix = "pass DeviceGuard(load_fn=...) a function that loads the model in one process, on the CPU."
        return unverified(loader, f"{loader} raised {describe(error)}", fix)
    message = f"{loader} raised {describe(error)} in a new process without a GPU."
    fix = "save every constructor argument and name no device there; if you load another way, pass it as load_fn."
    if loader == "load_fn":
        fix = 'call load_fn(path) in a new Python process to see the traceback, and load with map_location="cpu".'
    return Finding("error", "load-error", loader, message, fix)


def _keys(text: str, label: str) -> list[str]:
    return [key for line in text.splitlines() if label in line for key in re.findall(r'"([^"]+)"', line)]


def _is_from_a_wrapper(key: str) -> bool:
    return "_orig_mod." in key or ".module." in f".{key}"


def key_error(loader: str, text: str, constructor: Constructor) -> Finding:
    """Explain the `text` of the error that `load_state_dict` raises."""
    missing = _keys(text, "Missing key")
    extra = _keys(text, "Unexpected key")
    kinds = (
        ("key-changed", re.findall(r"size mismatch for (\S+):", text), "of another shape than in the rebuilt model"),
        ("key-ignored", extra, "in the checkpoint but not in the rebuilt model"),
        ("key-missing", missing, "in the rebuilt model but not in the checkpoint"),
    )
    problems = [(kind, names, where) for kind, names, where in kinds if names]
    if not problems:
        return Finding("error", "load-error", loader, f"{loader} refuses the file: {' '.join(text.split())}")
    kind, (path, *_), _ = problems[0]
    listed = "; ".join(f"{format_names(names)} is {where}" for _, names, where in problems)
    message = f"{loader} refuses the file: {listed}."
    if any(map(_is_from_a_wrapper, (*missing, *extra))):
        fix = "compile in place with layer.compile(), which keeps the keys, or load it with load_model."
        return Finding("error", kind, path, message, fix)
    if loader != "load_fn" and (arguments := constructor.arguments_for(path)):
        return _unsaved_argument(arguments, path, message)
    fix = "build every layer in __init__ (or configure_model), from arguments that are saved."
    return Finding("error", kind, path, message, fix)


def _unsaved_argument(arguments: list[str], key: str, message: str) -> Finding:
    message += f" The constructor argument {' or '.join(f'`{name}`' for name in arguments)} was not saved."
    path = arguments[0] if len(arguments) == 1 else key
    return Finding("error", "unsaved-argument", path, message, "call self.save_hyperparameters() in __init__.")
