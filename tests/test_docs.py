"""The manual's code runs and prints what the pages show, its links lead somewhere, and its lists are complete.

A page is followed from top to bottom, as a reader would:

- A `python` block that starts with a comment such as `# model.py` is saved under that name.
- Any other `python` block is run. It must print the `text` block that comes next, or nothing if there is none.
- A `diff` block edits a saved file.
- A `console` block holds commands, each after a `$`, and what each must print.

Lines may be wrapped on the page, and `...` stands for any text. A number with a decimal point may come out otherwise on
another machine, but two that are equal on the page must be equal in the output.
"""

import ast
import contextlib
import functools
import inspect
import io
import logging
import os
import re
import runpy
import shlex
import sys
import types
from pathlib import Path
from unittest import mock

import pytest
from lightning.pytorch import Trainer

import lightning_devguard
from lightning_devguard.tools import cli
from tests.end_to_end.processes import ROOT

README = ROOT / "README.md"
DOCS = ROOT / "docs"
MANUAL = sorted(DOCS.glob("*.md"))
PAGES = [README, *MANUAL]
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```\n", flags=re.DOTALL | re.MULTILINE)
DECIMAL = r"\d+(?:\.\d+)+(?:e-\d+)?"
# The pages leave out Lightning's own output, and are written for one CPU.
TRAINER_DEFAULTS = {
    "PL_TRAINER_ENABLE_PROGRESS_BAR": "False",
    "PL_TRAINER_ENABLE_MODEL_SUMMARY": "False",
    "PL_TRAINER_ACCELERATOR": "cpu",
}
# Hyphenated strings in the package that are not kinds of finding.
NOT_KINDS = {"pre-zip", "site-packages", "dist-packages"}


def is_shown(printed, shown, numbers):
    """Whether `shown` stands for `printed`. `numbers` holds what each decimal on the page has stood for so far."""
    parts = re.split(rf"(\.\.\.|{DECIMAL})", " ".join(shown.split()))
    pattern = re.escape(parts[0])
    for special, text in zip(parts[1::2], parts[2::2], strict=True):
        pattern += ".*?" if special == "..." else r"(\d+(?:\.\d+)*(?:e-\d+)?)"
        pattern += re.escape(text)
    match = re.fullmatch(pattern, " ".join(printed.split()))
    if match is None:
        return False
    decimals = [special for special in parts[1::2] if special != "..."]
    return all(
        numbers.setdefault(decimal, found) == found for decimal, found in zip(decimals, match.groups(), strict=True)
    )


def output_of(action):
    """All that `action` prints, with paths relative to the current folder."""
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output), contextlib.suppress(SystemExit):
        action()
    text = re.sub(r"DeviceGuard: waiting for .*\n", "", output.getvalue())  # only a slow machine says that
    return text.replace(f"{Path.cwd()}{os.sep}", "")


def forget_saved_files():
    for path in Path().glob("*.py"):
        sys.modules.pop(path.stem, None)


def run_command(command):
    """In this process, which saves an interpreter's start. The page's files are imported anew, as they would be."""
    forget_saved_files()
    match shlex.split(command):
        case ["lightning-devguard", *arguments]:
            cli.main(arguments)
        case ["pytest", *arguments]:
            pytest.main([*arguments, "--capture=no", "--color=no"])
        case ["python", script, *arguments]:
            with mock.patch.object(sys, "argv", [script, *arguments]):
                runpy.run_path(os.path.abspath(script), run_name="__main__")
        case _:
            pytest.fail(f"the test cannot run {command}")


def run_code(code):
    script = Path("example.py").absolute()
    script.write_text(code)
    with mock.patch.dict("linecache.cache"):
        exec(compile(code, script, "exec"), vars(sys.modules["__main__"]))


def apply_diff(diff):
    header, _, hunks = diff.partition("\n")
    path = Path(header.removeprefix("--- "))
    for hunk in hunks.split("@@\n"):
        lines = hunk.splitlines()
        old = "\n".join(line[1:] for line in lines if not line.startswith("+"))
        new = "\n".join(line[1:] for line in lines if not line.startswith("-"))
        assert path.read_text().count(old) == 1, old
        path.write_text(path.read_text().replace(old, new))


def follow(page):
    """Do what the page says. For each thing that is run, yield what it printed and what the page shows."""
    blocks = BLOCK.findall(page.read_text())
    for (language, text), (next_language, next_text) in zip(blocks, [*blocks[1:], ("", "")], strict=True):
        if language == "python" and (name := re.match(r"# (\w+\.py)\n", text)):
            Path(name[1]).write_text(text)
        elif language == "python":
            yield output_of(functools.partial(run_code, text)), next_text if next_language == "text" else ""
        elif language == "diff":
            apply_diff(text)
        elif language == "console":
            for entry in re.split(r"^\$ ", text, flags=re.MULTILINE)[1:]:
                command, _, shown = entry.partition("\n")
                yield output_of(functools.partial(run_command, command)), shown


@pytest.fixture
def _as_a_reader(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setitem(sys.modules, "__main__", types.ModuleType("__main__"))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # an edit within a second would not renew it
    logging.disable(logging.INFO)
    with mock.patch.dict(os.environ, TRAINER_DEFAULTS, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1"):
        yield
    logging.disable(logging.NOTSET)
    forget_saved_files()


@pytest.mark.usefixtures("_as_a_reader")
@pytest.mark.parametrize("page", [page for page in MANUAL if "```python" in page.read_text()], ids=lambda p: p.name)
def test_the_code_prints_what_the_page_shows(page, request):
    if "**rehearsal(" in page.read_text():
        request.getfixturevalue("simulated")
    numbers = {}
    for printed, shown in follow(page):
        assert is_shown(printed, shown, numbers), f"The page shows:\n{shown}\nThe code printed:\n{printed}"


@pytest.mark.parametrize(
    ("printed", "matches"),
    [
        ("epoch 2: pass (0.91 live, 0.91 reloaded) on cpu", True),
        ("epoch 2: pass (1 live,\n  1 reloaded) on a GPU", True),
        ("epoch 2: fail (0.91 live, 0.91 reloaded) on cpu", False),
        ("epoch 3: pass (0.91 live, 0.91 reloaded) on cpu", False),
        ("epoch 2: pass (0.91 live, 0.12 reloaded) on cpu", False),
        ("A warning.\nepoch 2: pass (0.91 live, 0.91 reloaded) on cpu", False),
    ],
)
def test_other_output_would_be_noticed(printed, matches):
    assert is_shown(printed, "epoch 2: pass (0.85 live, 0.85 reloaded) on ...", {}) == matches


@pytest.mark.usefixtures("_as_a_reader")
def test_the_readmes_set_ups_run():
    import toy

    train_loader, val_loader = toy.loaders()
    names = {"model": toy.Classifier(), "train_loader": train_loader, "val_loader": val_loader}
    names["Trainer"] = functools.partial(Trainer, max_epochs=1)
    codes = [code for language, code in BLOCK.findall(README.read_text()) if language == "python"]
    beside, alone = (output_of(functools.partial(exec, code, names)) for code in codes)
    assert re.search(r"checkpoints/epoch=0-step=16.ckpt: pass", beside), beside
    assert re.search(r"Best file \(val_loss .*portable/epoch=0-step=16.ckpt: pass", alone), alone
    assert len(list(Path().glob("lightning_logs/*/checkpoints"))) == 1


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def links_of(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())):
        yield (page.parent / target).resolve() if target else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in links_of(page):
        assert target.exists()
        assert not anchor or anchor in anchors_of(target), f"{target.name}#{anchor}"


def test_the_readme_lists_every_page():
    assert set(MANUAL) - {target for target, _ in links_of(README)} == set()


def test_the_interface_page_has_every_name_argument_and_flag():
    guard = lightning_devguard.DeviceGuard
    names = [*lightning_devguard.__all__, *inspect.signature(guard).parameters]
    inherited = dir(guard.__bases__[-1])
    own = [name for name in vars(guard) if not name.startswith(("_", "on_")) and name not in inherited]  # no hook
    names += [f"guard.{name}" for name in own]
    text = (DOCS / "interface.md").read_text()
    assert [name for name in names if not re.search(rf"`{name}\b", text)] == []
    flags = re.findall(r'"(--[a-z]+)"', inspect.getsource(cli))
    assert "--trust" in flags
    assert [flag for flag in flags if flag not in text] == []


def kinds_in(source):
    """Every hyphenated lower-case string, since kinds reach a Finding through variables, and one-word kinds."""
    nodes = list(ast.walk(ast.parse(source)))
    strings = {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    kinds = {text for text in strings if re.fullmatch(r"[a-z]+(-[a-z]+)+", text) and "devguard" not in text}
    for call in (node for node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func) == "Finding"):
        for argument in (*call.args[1:2], *(keyword.value for keyword in call.keywords if keyword.arg == "kind")):
            kinds |= {text for text in strings_of(argument, nodes) if " " not in text}  # a variable may hold prose too
    return kinds - NOT_KINDS


def strings_of(node, nodes):
    """The strings that an expression can be: a literal, either side of a conditional, or an assigned variable."""
    match node:
        case ast.Constant(value=str(text)):
            return {text}
        case ast.IfExp(body=first, orelse=second):
            return strings_of(first, nodes) | strings_of(second, nodes)
        case ast.Name(id=name):
            values = [n.value for n in nodes if isinstance(n, ast.Assign) and ast.unparse(n.targets[0]) == name]
            return {text for value in values for text in strings_of(value, [])}
    return set()


def documented_kinds():
    rows = [line for line in (DOCS / "findings.md").read_text().splitlines() if line.startswith("| `")]
    return {kind for row in rows for kind in re.findall(r"`([a-z-]+)`", row.split("|")[1])}


def test_the_tables_hold_exactly_the_kinds_of_finding():
    kinds = {kind for path in (ROOT / "lightning_devguard").rglob("*.py") for kind in kinds_in(path.read_text())}
    assert len(kinds) > 80
    assert kinds == documented_kinds()


@pytest.mark.parametrize(
    ("source", "kind"),
    [
        ('Finding("note", "novel", path, message)', "novel"),
        ('Finding(severity, kind="novel" if late else "precision")', "novel"),
        ('KIND = "novel"\nFinding("note", KIND, path, message)', "novel"),
        ('Difference("brand-new", found, expected, fix)', "brand-new"),
        ('def kind_of(value): return "brand-new"', "brand-new"),
    ],
)
def test_an_undocumented_kind_would_be_noticed(source, kind):
    assert kinds_in(source) - documented_kinds() == {kind}
