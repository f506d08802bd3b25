"""The manual's code runs, its links lead somewhere, and it covers every kind of finding and every argument."""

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


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), flags=re.DOTALL | re.MULTILINE))


@pytest.mark.usefixtures("_one_worker")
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


@pytest.mark.usefixtures("_one_worker")
def test_the_readmes_usage_runs(capsys):
    trainer = functools.partial(Trainer, max_epochs=1, devices=1)
    exec(code_of(README), {"Trainer": trainer, "model": Classifier(), "train_loader": loader(), "val_loader": loader()})
    assert "Verdict:  epoch 0: pass" in capsys.readouterr().err


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_interface_page_has_every_name_and_argument():
    text = (ROOT / "docs" / "interface.md").read_text()
    names = [*lightning_devguard.__all__, *inspect.signature(lightning_devguard.DeviceGuard).parameters]
    assert [name for name in names if f"`{name}" not in text] == []


def test_every_kind_of_finding_is_in_a_table():
    source = "".join(path.read_text() for path in (ROOT / "lightning_devguard").rglob("*.py"))
    patterns = (
        r'"(?:note|warning|error)",\s+"([a-z-]+)"',
        r'(?:_error|finding)\(\s*"([a-z-]+)"',
        r'kind = "([a-z-]+)"',
    )
    kinds = {kind for pattern in patterns for kind in re.findall(pattern, source)} - {"warning", "error"}
    rows = [line for page in PAGES for line in page.read_text().splitlines() if line.startswith("| `")]
    documented = {kind for row in rows for kind in re.findall(r"`([a-z-]+)`", row.split("|")[1])}
    assert len(kinds) > 30
    assert kinds - documented == set()
