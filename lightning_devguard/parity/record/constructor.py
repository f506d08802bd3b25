"""Which constructor arguments a checkpoint lacks, and which attributes they shape."""

import ast
import inspect
import textwrap
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Constructor:
    """What the source of a model's `__init__` shows.

    Attributes:
        unsaved: The arguments that the checkpoint lacks.
        feeds: For each attribute, the unsaved arguments that its value depends on.
        from_sets: The attributes whose value depends on the order of a set, which differs in another process.
    """

    unsaved: list[str] = field(default_factory=list)
    feeds: dict[str, list[str]] = field(default_factory=dict)
    from_sets: frozenset[str] = frozenset()

    def arguments_for(self, path: str) -> list[str]:
        """The unsaved arguments that may have set the attribute at `path`, or only the one of the same name."""
        parts = path.split(".")
        candidates = self.feeds.get(parts[0], []) if self.feeds else self.unsaved
        return [name for name in candidates if name == parts[-1].lstrip("_")] or candidates


_SET = "<set>"


def parameters(cls: type) -> list[inspect.Parameter]:
    found = list(inspect.signature(cls.__init__).parameters.values())[1:]  # type: ignore[misc]
    return [p for p in found if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def needs_unsaved_argument(cls: type, saved: Collection[str]) -> bool:
    """Whether `load_from_checkpoint` cannot call the constructor."""
    return any(parameter.default is parameter.empty and parameter.name not in saved for parameter in parameters(cls))


def takes_no_arguments(cls: type) -> bool:
    return len(inspect.signature(cls.__init__).parameters) == 1  # type: ignore[misc]


def _sources(node: ast.AST, known: dict[str, set[str]]) -> set[str]:
    """The arguments that an expression depends on, and `_SET` if it takes the order of a set."""
    found = set().union(*(_sources(child, known) for child in ast.iter_child_nodes(node)))
    if isinstance(node, (ast.Name, ast.Attribute)):
        found |= known.get(ast.unparse(node), set())
    called = ast.unparse(node.func) if isinstance(node, ast.Call) else None
    if isinstance(node, (ast.Set, ast.SetComp)) or called in ("set", "frozenset"):
        found.add(_SET)
    return found - {_SET} if called in ("sorted", "len") else found


def _targets(statement: ast.stmt) -> Iterable[str]:
    for node in ast.walk(statement):
        if isinstance(node, (ast.Name, ast.Attribute, ast.Subscript)) and isinstance(node.ctx, ast.Store):
            yield ".".join(ast.unparse(node).partition("[")[0].split(".")[:2])
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            if node.func.attr in ("append", "extend", "update", "insert"):
                yield ast.unparse(node.func.value)
            elif node.func.attr.startswith(("register_", "add_module")) and node.args:
                yield f"self.{getattr(node.args[0], 'value', '')}"


def _follow(statements: list[ast.stmt], known: dict[str, set[str]], conditions: set[str]) -> None:
    """Note in `known` what each assigned name depends on. That includes the `conditions` of enclosing branches."""
    for statement in statements:
        if isinstance(statement, (ast.If, ast.For)):
            inner = conditions | _sources(statement.test if isinstance(statement, ast.If) else statement.iter, known)
            _follow([*statement.body, *statement.orelse], known, inner)
            continue
        sources = conditions | _sources(statement, known)
        for target in _targets(statement):
            known[target] = known.get(target, set()) | sources


def _unsaved_arguments(cls: type, saved: Collection[str]) -> list[str]:
    unsaved = [parameter.name for parameter in parameters(cls) if parameter.name not in saved]
    keywords = inspect.getfullargspec(cls).varkw
    # `save_hyperparameters` stores the contents of **kwargs under their own names.
    return [*unsaved, keywords] if keywords and not saved else unsaved


def read_constructor(cls: type, saved: Collection[str]) -> Constructor:
    """Read `cls.__init__`. Without its source, every unsaved argument is a candidate for every attribute."""
    unsaved = _unsaved_arguments(cls, saved)
    known = {name: {name} for name in unsaved}
    try:
        (function,) = ast.parse(textwrap.dedent(inspect.getsource(cls.__init__))).body  # type: ignore[misc]
    except (OSError, TypeError, SyntaxError, ValueError):
        return Constructor(unsaved)
    _follow(getattr(function, "body", []), known, set())
    attributes = {name.removeprefix("self."): found for name, found in known.items() if name.startswith("self.")}
    feeds = {name: [argument for argument in unsaved if argument in found] for name, found in attributes.items()}
    return Constructor(unsaved, feeds, frozenset(name for name, found in attributes.items() if _SET in found))
