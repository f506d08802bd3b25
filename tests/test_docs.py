"""The manual's code runs, its links lead somewhere, and it covers every kind of finding and every argument."""

import ast
import functools
import inspect
import re
import sys
import types

import pytest
from lightning.pytorch import Trainer

import lightning_devguard
from tests.end_to_end.processes import ROOT
from tests.toys import Classifier, loader

README, MANUAL = ROOT / "README.md", sorted((ROOT / "docs").glob("*.md"))
PAGES = [README, *MANUAL]
# Hyphenated strings in the package that are not kinds of finding.
NOT_KINDS = {"pre-zip"}


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), flags=re.DOTALL | re.MULTILINE))


@pytest.mark.parametrize("page", [page for page in MANUAL if code_of(page)], ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path, monkeypatch, capsys):
    code = code_of(page)
    if "rehearsal" in code:
        try:
            lightning_devguard.rehearsal()
        except RuntimeError as refusal:
            pytest.skip(str(refusal))
    (script := tmp_path / "page.py").write_text(code)
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setitem(sys.modules, "__main__", main := types.ModuleType("__main__"))
    exec(compile(code, script, "exec"), vars(main))
    assert "The guard could not finish" not in capsys.readouterr().err


def test_the_readmes_usage_runs(capsys):
    trainer = functools.partial(Trainer, max_epochs=1, devices=1)
    (stock := trainer()).fit(Classifier(), loader(), loader())
    stock.save_checkpoint("best.ckpt")
    exec(code_of(README), {"Trainer": trainer, "model": Classifier(), "train_loader": loader(), "val_loader": loader()})
    assert re.findall(r"the CPU reload of (.*): pass", capsys.readouterr().err) == ["epoch 0", "best.ckpt"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_interface_page_has_every_name_and_argument():
    text = (ROOT / "docs" / "interface.md").read_text()
    names = [*lightning_devguard.__all__, *inspect.signature(lightning_devguard.DeviceGuard).parameters]
    assert [name for name in names if f"`{name}" not in text] == []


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
    rows = [line for page in PAGES for line in page.read_text().splitlines() if line.startswith("| `")]
    return {kind for row in rows for kind in re.findall(r"`([a-z-]+)`", row.split("|")[1])}


def test_every_kind_of_finding_is_in_a_table():
    kinds = {kind for path in (ROOT / "lightning_devguard").rglob("*.py") for kind in kinds_in(path.read_text())}
    assert len(kinds) > 80
    assert kinds - documented_kinds() == set()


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
