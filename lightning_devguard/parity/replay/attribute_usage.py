"""Lost state that changes no replay, but that other code of the model reads. Its bytecode shows that."""

import dataclasses
import dis
import functools
import inspect
import numbers
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor, nn

from lightning_devguard.compat.lightning import NAMESPACES
from lightning_devguard.findings import Finding, format_names
from lightning_devguard.parity.replay.causes import explain_loss
from lightning_devguard.parity.replay.target import Override, Target
from lightning_devguard.parity.report import unverified
from lightning_devguard.state import modules, tree
from lightning_devguard.state.unsaved import StateKey, unsaved_state

_FRAMEWORKS = ("torch.", "torchmetrics.", "builtins", "lightning.fabric", "lightning_fabric", *NAMESPACES)
_MUTATORS = {"append", "appendleft", "extend", "add", "update", "clear", "insert", "setdefault", "pop"}
_SERVING = ("forward", "predict_step", "test_step")
_SERVING_PREFIXES = ("predict", "infer", "generate")
_START_HOOKS = [f"on_{step}_{hook}" for step in ("test", "predict") for hook in ("start", "epoch_start", "batch_start")]
_PLAIN_DATA = (Tensor, np.ndarray, np.generic, nn.Module, numbers.Number, str, bytes, type(None))
# A resumed run calls the script's own constructor, so only these causes keep it from being exact.
_LOST_ON_RESUME = ("changed-by-training", "random-state", "non-persistent-buffer", "set-order", "unregistered-layer")


@dataclass
class Uses:
    """Attributes by their layer's path and name. `reads_by_mode` are by functions that also read `training`."""

    reads: set[tuple[str, str]] = field(default_factory=set)
    reads_by_mode: set[tuple[str, str]] = field(default_factory=set)
    writes: set[tuple[str, str]] = field(default_factory=set)


@functools.cache
def _names(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The attribute names that `code` reads, and those that it writes. Adding to a counter or a list is no read."""
    reads, writes = {const for const in code.co_consts if isinstance(const, str)}, set()  # as given to `getattr`
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for before, step, after in zip(steps, steps[1:], steps[2:], strict=False):
        is_load = step.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
        if step.opname == "STORE_ATTR" or (is_load and after.argval in _MUTATORS and "LOAD" in after.opname):
            writes.add(step.argval)
        elif is_load and before.opname not in ("COPY", "DUP_TOP"):
            reads.add(step.argval)
    for inner in (_names(const) for const in code.co_consts if isinstance(const, types.CodeType)):
        reads, writes = reads | inner[0], writes | inner[1]
    return frozenset(reads), frozenset(writes)


def _methods(cls: type, names: Collection[str]) -> Iterator[types.FunctionType]:
    """The class's methods and properties of these names, with the overridden ones that they call."""
    wanted = set(names)
    for base in (base for base in cls.__mro__ if not base.__module__.startswith(_FRAMEWORKS)):
        for name in wanted & vars(base).keys():
            member = vars(base)[name]
            function = getattr(member, "fget", None) or getattr(member, "__func__", member)
            function = inspect.unwrap(function) if inspect.isfunction(function) else None
            if inspect.isfunction(function):
                yield function
            if not inspect.isfunction(function) or name not in function.__code__.co_names:
                wanted.remove(name)


def _reachable(cls: type, names: Collection[str]) -> list[types.FunctionType]:
    """The methods of these names, and the methods and user's functions that they name in turn."""
    found: list[types.FunctionType] = []
    waiting = list(_methods(cls, names))
    while waiting:
        if (function := waiting.pop()) not in found:
            found.append(function)
            code = function.__code__
            helpers = (function.__globals__.get(name) for name in code.co_names)
            waiting += [
                one for one in helpers if isinstance(one, types.FunctionType) and modules.is_user_code(one.__code__)
            ]
            waiting += _methods(cls, _names(code)[0])
    return found


def _visit(uses: Uses, path: str, layer: nn.Module, called: set[str], outer: tuple[set[str], ...]) -> None:
    """`outer` has the names that the enclosing layers read, read by mode and write, as in `self.head.scale`."""
    reads, by_mode, writes = (set(names) for names in outer)
    functions = _reachable(type(layer), called)
    for loaded, stored in (_names(function.__code__) for function in functions):
        (by_mode if "training" in loaded else reads).update(loaded)
        writes |= stored
    for found, names in ((uses.reads, reads), (uses.reads_by_mode, by_mode), (uses.writes, writes)):
        found |= {(path, name) for name in names}
    named = reads | by_mode
    is_container = bool(path) and (not functions or isinstance(layer, (nn.Sequential, nn.ModuleList, nn.ModuleDict)))
    for name, child in layer.named_children():
        if is_container or name in named or named & {"children", "named_children", "_modules"}:
            inner = modules.plain_name(modules.join(path, name))
            _visit(uses, inner, child, named | {"forward", "__call__"}, (reads, by_mode, writes))


def attribute_uses(model: nn.Module, methods: Iterable[str]) -> Uses:
    """What these methods of the model do with attributes, at any depth. Torch's own layers are not looked into."""
    _visit(uses := Uses(), "", model, set(methods), (set(), set(), set()))
    return uses


def _is_plain_data(override: Override) -> bool:
    """Whether a difference in its value is certain. A tokenizer or a handle never equals its own copy."""
    return not override.exact or all(
        isinstance(leaf, _PLAIN_DATA) for _, leaf in tree.walk(override.value(), "").leaves
    )


def read_elsewhere(
    lost: Sequence[Override],
    unknown: Sequence[StateKey],
    target: Target,
    is_working: Callable[[StateKey], bool],
    bookkeeping: Collection[StateKey],
) -> list[Finding]:
    """Warn of `lost` state that serving reads, and note that which only training reads.

    Args:
        lost: The values that differ after the reload.
        unknown: The keys whose values were too large to compare.
        target: The reloaded model.
        is_working: Tells whether validation itself sets a value.
        bookkeeping: The keys that enter only the validation step's own accounting, as they will a test step's.
    """
    model, own = target.module, unsaved_state(target.module)
    lost = [c for c in lost if c.key.place in ("attribute", "buffer") and (own.get(c.key) is None or _is_plain_data(c))]
    if not lost and not unknown:
        return []
    own_methods = (function.__name__ for function in _methods(type(model), dir(type(model))))
    serving = list(dict.fromkeys([*_SERVING, *(name for name in own_methods if name.startswith(_SERVING_PREFIXES))]))
    uses = {name: attribute_uses(model, [name, "forward"]) for name in (*serving, "validation_step", "training_step")}
    validation, training = (
        uses[name].reads | uses[name].reads_by_mode for name in ("validation_step", "training_step")
    )
    rewritten = attribute_uses(model, [*serving, *_START_HOOKS, "train", "eval"]).writes

    def reader(key: StateKey) -> str | None:
        if (at := (key.owner, key.name)) in rewritten or (at in validation and is_working(key)):
            return None
        readers = (name for name in serving if name != "test_step" or key not in bookkeeping)
        return next((name for name in readers if at in uses[name].reads), None)

    findings = []
    for one in lost:
        if name := reader(one.key):
            finding = explain_loss(one, target, f"{name} reads it, although it changes no output in validation.")
            findings.append(dataclasses.replace(finding, severity="warning"))
        elif (one.key.owner, one.key.name) in training and not is_working(one.key):
            finding = explain_loss(one, target, "training_step reads it, so a resume is not exact.")
            if finding.kind in _LOST_ON_RESUME:
                findings.append(dataclasses.replace(finding, severity="note", kind="unsaved-training-state"))
    if needed := [key.path for key in unknown if reader(key)]:
        reason = f"{format_names(needed)} is not saved, and is too large to be compared with its reloaded value"
        fix = (
            "unless the constructor always rebuilds it, save it through get_extra_state and set_extra_state. "
            f'Then pass DeviceGuard(ignore=["{needed[0]}"]).'
        )
        findings.append(unverified(needed[0], reason, fix, expected=True))
    return findings
