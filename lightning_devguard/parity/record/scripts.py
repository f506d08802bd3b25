"""Describe the code that a script's classes consist of, so that a later check can tell whether it was edited.

A script cannot be imported without running it. Its classes are therefore stored in the sidecar, as they were.
"""

import ast
import hashlib
import os
import symtable
import sys
import tokenize
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from lightning_devguard.state.ownership import installed_package, is_users

_IMPORTS = (ast.Import, ast.ImportFrom)
_DEFINITIONS = (ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


class Digests(NamedTuple):
    """Of the two parts of an `Excerpt`. They ignore comments and layout."""

    definitions: str = ""
    others: str = ""


@dataclass(frozen=True)
class Excerpt:
    """The top-level statements of a script that some of its names depend on.

    Attributes:
        definitions: Imports, classes and functions. Running them again does not run the script.
        others: Assignments and all the rest.
    """

    definitions: list[ast.stmt]
    others: list[ast.stmt]

    @property
    def digests(self) -> Digests:
        return Digests(_digest(self.definitions), _digest(self.others))


@dataclass(frozen=True)
class Script:
    """A module whose code is stored by value.

    Attributes:
        path: Its file. None for a notebook.
        names: The top-level classes and functions that were stored.
        digests: Those of the excerpt for these names, as training found it.
    """

    module: str
    path: str | None
    names: tuple[str, ...]
    digests: Digests


def _digest(statements: list[ast.stmt]) -> str:
    return hashlib.sha256("\n".join(map(ast.dump, statements)).encode()).hexdigest()


def _tables(table: symtable.SymbolTable) -> Iterator[symtable.SymbolTable]:
    yield table
    for child in table.get_children():
        yield from _tables(child)


def _global_symbols(statement: ast.stmt) -> list[symtable.Symbol]:
    top = symtable.symtable(ast.unparse(statement), "<script>", "exec")
    return [symbol for table in _tables(top) for symbol in table.get_symbols() if table is top or symbol.is_global()]


def edited_in_place(statement: ast.stmt) -> set[str]:
    """The names whose objects a statement may change, as `config.size = 3` and `layers.append(...)` do."""
    if isinstance(statement, _DEFINITIONS):
        return set()
    targets: list[ast.expr] = []
    for node in ast.walk(statement):
        if isinstance(node, (ast.Attribute, ast.Subscript)) and isinstance(node.ctx, ast.Store):
            targets.append(node)
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            targets += [node.value.func] if isinstance(node.value.func, ast.Attribute) else []
    return {ast.unparse(target).partition("[")[0].partition(".")[0] for target in targets}


@dataclass(frozen=True)
class _Statement:
    node: ast.stmt
    sets: set[str]
    reads: set[str]


def _statement(node: ast.stmt, imported: set[str]) -> _Statement:
    symbols = _global_symbols(node)
    bound = {symbol.get_name() for symbol in symbols if symbol.is_assigned() or symbol.is_imported()}
    reads = {symbol.get_name() for symbol in symbols if symbol.is_referenced()}
    # A call such as `torch.save(...)` does not change the library.
    return _Statement(node, bound | (edited_in_place(node) - imported), reads)


def _statements(module: ast.Module) -> list[_Statement]:
    imports = (node for node in ast.walk(module) if isinstance(node, ast.alias))
    imported = {one.asname or one.name.partition(".")[0] for one in imports}
    return [_statement(node, imported) for node in module.body]


def _with_dependencies(names: Iterable[str], statements: list[_Statement]) -> set[str]:
    wanted = set(names)
    while more := {name for one in statements if one.sets & wanted for name in one.reads} - wanted:
        wanted |= more
    return wanted


def _sets_unknown_names(node: ast.stmt) -> bool:
    return isinstance(node, ast.ImportFrom) and (node.module == "__future__" or node.names[0].name == "*")


def read_excerpt(path: str, names: Iterable[str]) -> Excerpt | None:
    """None if the file cannot be read as Python."""
    try:
        with tokenize.open(path) as file:
            statements = _statements(ast.parse(file.read()))
    except (OSError, SyntaxError, ValueError):
        return None
    wanted = _with_dependencies(names, statements)
    needed = [one.node for one in statements if one.sets & wanted or _sets_unknown_names(one.node)]
    definitions: list[ast.stmt] = [node for node in needed if isinstance(node, (*_IMPORTS, *_DEFINITIONS))]
    return Excerpt(definitions, [node for node in needed if node not in definitions])


def scripts_of(by_value: Iterable[Any]) -> tuple[Script, ...]:
    """The user's modules that these classes and functions come from."""
    names: dict[str, dict[str, None]] = {}
    for one in by_value:
        top_level = one.__qualname__.partition(".")[0]
        is_own = one.__module__ == "__main__" or (is_users(one) and not installed_package(one.__module__))
        # A lambda has no name to be found by, nor has a method that a dataclass generates.
        if is_own and hasattr(sys.modules.get(one.__module__), top_level):
            names.setdefault(one.__module__, {})[top_level] = None
    return tuple(_script(module, tuple(found)) for module, found in names.items())


def _script(module: str, names: tuple[str, ...]) -> Script:
    file = getattr(sys.modules[module], "__file__", None)
    if file is None or (excerpt := read_excerpt(file, names)) is None:
        return Script(module, None, names, Digests())
    return Script(module, os.path.abspath(file), names, excerpt.digests)
