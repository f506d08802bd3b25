"""In a later check, replace the classes that a sidecar has stored from a script with what the script says today."""

import ast
import contextlib
import os
import types
from dataclasses import dataclass, field
from typing import Any

from lightning_devguard.findings import Finding, format_error, format_names, printable
from lightning_devguard.parity.record.scripts import Excerpt, Script, edited_in_place, read_excerpt
from lightning_devguard.parity.report import unverified

_FIX = (
    "define the model in a module that the script imports. To check this file, build the model yourself and call "
    "lightning_devguard.verify(model, path)."
)


@dataclass(frozen=True)
class TodaysCode:
    """What is known about one script today.

    Attributes:
        finding: Says which code is checked. It is "unverified" if that is the stored code, and today's may differ.
        replacements: Today's class or function, by the id of the stored one.
    """

    finding: Finding
    replacements: dict[int, Any] = field(default_factory=dict)

    def replace(self, stored: Any) -> Any:
        return self.replacements.get(id(stored), stored)


def _unknown(script: Script, why: str) -> TodaysCode:
    reason = f"the check ran the script's code as training stored it ({format_names(script.names)}), because {why}"
    return TodaysCode(unverified(script.names[0], reason, _FIX))


def _known(script: Script, path: str, how: str, replacements: dict[int, Any]) -> TodaysCode:
    message = f"The check ran today's code from {printable(path)} ({format_names(script.names)}), {how}."
    return TodaysCode(Finding("note", "script-code", script.names[0], message), replacements)


def _locate(path: str, trained_in: str) -> str:
    """The script in the folder that the check runs in comes first, since the project may have been copied."""
    inside = os.path.join(trained_in, "")
    candidates = [path.removeprefix(inside), path] if path.startswith(inside) else [path, os.path.basename(path)]
    return next((os.path.abspath(one) for one in candidates if os.path.isfile(one)), path)


def _run_definitions(script: Script, path: str, excerpt: Excerpt, stored: list[Any]) -> dict[str, Any]:
    """Run today's definitions over the variables that were stored. The statements that set those are unchanged."""
    namespace: dict[str, Any] = {}
    for statement in excerpt.others:
        # A constant that is only a default argument was not stored.
        if isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Name):
            with contextlib.suppress(ValueError):
                namespace[statement.targets[0].id] = ast.literal_eval(statement.value)
    for one in stored:
        namespace |= one.__globals__ if isinstance(one, types.FunctionType) else {}
    namespace |= {"__name__": script.module, "__file__": path}
    exec(compile(ast.Module(excerpt.definitions, []), path, "exec"), namespace)
    return namespace


def _can_be_redefined(script: Script, excerpt: Excerpt) -> bool:
    """Whether only definitions were edited, and each name comes from one that no other statement uses."""
    if excerpt.digests.others != script.digests.others:
        return False
    defined = {getattr(statement, "name", None) for statement in excerpt.definitions}
    changed = {name for statement in excerpt.others for name in edited_in_place(statement)}
    for statement in excerpt.others:  # such as an instance, which would keep its stored class
        changed |= {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}
    return set(script.names) <= defined - changed


def todays_code(script: Script, by_value: list[Any], entry_points: list[Any], trained_in: str) -> TodaysCode:
    """Call this in the project's folder.

    Args:
        script: What training noted.
        by_value: All the classes and functions that were stored.
        entry_points: The model's class, and whatever else the check starts from.
        trained_in: The folder that training ran in.
    """
    if script.path is None:
        return _unknown(script, "it was defined in a notebook or at a prompt")
    path = _locate(script.path, trained_in)
    if (excerpt := read_excerpt(path, script.names)) is None:
        return _unknown(script, f"{printable(path)} cannot be found or read")
    if excerpt.digests == script.digests:
        return _known(script, path, "which is the same as in training", {})
    stored = [one for one in by_value if one.__module__ == script.module]
    # Such as a class inside `main()`, or a lambda.
    is_nested = any(one in stored and one.__qualname__ not in script.names for one in entry_points)
    if is_nested or not _can_be_redefined(script, excerpt):
        edited = f"a variable or statement that the model depends on has been edited in {printable(path)}"
        return _unknown(script, f"{edited}, and the check never runs a script")
    return _redefined(script, path, excerpt, stored)


def _redefined(script: Script, path: str, excerpt: Excerpt, stored: list[Any]) -> TodaysCode:
    try:
        namespace = _run_definitions(script, path, excerpt, stored)
    except Exception as error:
        return _unknown(script, f"the definitions in {printable(path)} raised {format_error(error)}")
    replacements = {id(one): namespace[one.__qualname__] for one in stored if one.__qualname__ in script.names}
    return _known(script, path, "which has been edited since training", replacements)
