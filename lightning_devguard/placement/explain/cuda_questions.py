"""Device errors that only a rehearsal has: the code asked whether there is CUDA, was told no, and stayed on the CPU."""

import ast
import inspect
import linecache
import re
from collections.abc import Iterable
from typing import Any

import executing
import torch

from lightning_devguard.findings import Finding
from lightning_devguard.placement.explain.causes import Cause, Failure
from lightning_devguard.placement.explain.frames import Frame, finished_frame, traceback_frames, user_frame
from lightning_devguard.placement.explain.sites import Site
from lightning_devguard.state.ownership import project_files

_SIMULATED = "simgpu"


def rehearsal_fix(cause: Cause, failure: Failure) -> str | None:
    """The fix for the rehearsal, if the code around the culprit asks about CUDA and so may be right on a GPU."""
    if not (_is_simulated(cause.expected) or _is_simulated(failure.placement.device)):
        return None
    sites = _sites_in(_frames_around(cause, failure))
    if torch.cuda.is_available():
        return _fix_with_the_name(_switch_that_is_off(sites), sites)
    sites += _sites_in(_functions_called(sites))
    questions = (site for site in sites if _asks(site.node))
    return _fix_without_the_name(_switch_that_is_off(sites) or next(questions, None))


def missing_cuda(error: BaseException, device: torch.device | None) -> Finding | None:
    """The finding for an error in which torch, or an assertion, misses CUDA in a rehearsal without that name."""
    if not _is_simulated(device) or torch.cuda.is_available() or "rehearsal(" in str(error):
        return None
    frame = user_frame(traceback_frames(error))
    if frame is None:
        return None
    line = frame.quote(frame.line)
    if not ("CUDA" in str(error) or (isinstance(error, AssertionError) and re.search(r"assert .*cuda", line))):
        return None
    message = f"This code needs CUDA, which rehearsal() does not offer.\n  at {line}"
    fix = "call rehearsal(cuda=True) before any code that asks for CUDA."
    return Finding("error", "wrong-device", frame.code.co_name, message, fix)


def _is_simulated(device: Any) -> bool:
    return isinstance(device, torch.device) and device.type == _SIMULATED


def _sites_in(frames: Iterable[Frame]) -> list[Site]:
    return [Site(frame, node) for frame in frames for node in frame.body.nodes if isinstance(node, ast.expr)]


def _functions_called(sites: list[Site]) -> list[Frame]:
    """The user's functions that are named there, such as a helper that moves a tensor if there is CUDA."""
    functions = [site.value for site in sites if isinstance(site.node, (ast.Name, ast.Attribute))]
    frames = [finished_frame(function, None, None) for function in functions if inspect.isroutine(function)]
    return [frame for frame in frames if frame and not frame.is_installed and not frame.is_framework]


def _fix_without_the_name(question: Site | None) -> str | None:
    if question is None:
        return None
    return (
        f"{question.code} at {question.frame.place(question.line)} depends on CUDA, which rehearsal() does not offer, "
        "so this code may be right on a GPU. Call rehearsal(cuda=True) before any code that asks for CUDA."
    )


def _fix_with_the_name(switch: Site | None, sites: list[Site]) -> str | None:
    if switch is not None:
        return f"{switch.code} was set while there was no CUDA. Call rehearsal(cuda=True) before the line that sets it."
    for site in sites:
        if _compares_with_cuda(site.node):
            place = site.frame.place(site.line)
            return f'the device\'s type is "{_SIMULATED}" here, so test .is_cuda in place of {site.code} at {place}.'
    return None


def _frames_around(cause: Cause, failure: Failure) -> list[Frame]:
    """The functions that made the culprit or used it, and the constructor of the module that keeps it."""
    sites = (cause.culprit.site, *cause.culprit.uses)
    frames = [*(site.frame for site in sites if site), user_frame(failure.frames)]
    named = failure.object_at(cause.culprit.path)
    if named and named.held:
        owner: Any = named.held.owner
        frames.append(finished_frame(owner.__init__, None, None))
    return [frame for frame in frames if frame]


def _compares_with_cuda(node: ast.AST) -> bool:
    return isinstance(node, ast.Compare) and any(getattr(part, "value", None) == "cuda" for part in ast.walk(node))


def _asks(node: ast.AST) -> bool:
    match node:
        case ast.Attribute(attr="is_cuda" | "on_gpu") | ast.Call(func=ast.Name(id="is_available")):
            return True
        case ast.Call(func=ast.Attribute(value=owner, attr="is_available" | "device_count")):
            return _last_name(owner) == "cuda"
    return _compares_with_cuda(node)


def _last_name(node: ast.AST) -> str:
    """`device` for both `device` and `args.device`. Empty for other expressions."""
    return getattr(node, "id", getattr(node, "attr", ""))


def _switch_that_is_off(sites: list[Site]) -> Site | None:
    """A variable such as `DEVICE` or `args.use_cuda`, that was set from a question about CUDA and says no."""
    candidates = [site for site in sites if _last_name(site.node) and _says_no(site.value)]
    if not candidates:
        return None
    # A switch is often imported from a module with the settings.
    names = _switch_names({site.frame.code.co_filename for site in sites} | set(project_files()))
    return next((site for site in candidates if _last_name(site.node) in names), None)


def _says_no(value: Any) -> bool:
    is_cpu_tensor_type = isinstance(value, type(torch.FloatTensor)) and not getattr(value, "is_cuda", False)
    return value is False or is_cpu_tensor_type or (isinstance(value, (str, torch.device)) and str(value) == "cpu")


def _switch_names(files: set[str]) -> set[str]:
    """The names that are assigned from a question about CUDA, or from a name that is."""
    statements = [statement for file in files for statement in _statements_in(file)]
    direct = {name for statement in statements for name in _names_set_by(statement, set())}
    return {name for statement in statements for name in _names_set_by(statement, direct)}


def _statements_in(file: str) -> list[ast.stmt]:
    """The statements of a file that names CUDA at all."""
    if "cuda" in "".join(linecache.getlines(file)):
        tree = executing.Source.for_filename(file).tree
        return [node for node in ast.walk(tree) if isinstance(node, ast.stmt)] if tree else []
    return []


def _names_set_by(statement: ast.stmt, switches: set[str]) -> set[str]:
    """The names that an assignment or an `if` sets, if its value or its test asks about CUDA or reads a switch."""
    condition = statement.test if isinstance(statement, ast.If) else getattr(statement, "value", None)
    if condition is None or not any(_asks(node) or _last_name(node) in switches for node in ast.walk(condition)):
        return set()
    targets = [node for node in ast.walk(statement) if isinstance(getattr(node, "ctx", None), ast.Store)]
    return set(map(_last_name, targets)) - {""}
