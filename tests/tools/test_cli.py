import importlib.metadata
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from lightning_devguard.tools.cli import main
from tests.data.gpu.digits_model import FOLDER
from tests.files.samples import CreatesFile, flip, portable, saved

RICH = str(FOLDER / "rich_hparams.ckpt")


def test_inspect_finds_what_convert_mends(capsys):
    assert main(["inspect", RICH, "--json"]) == 1
    found = json.loads(capsys.readouterr().out)
    assert (found["epoch"], found["step"]) == (2, 90)
    assert [finding["kind"] for finding in found["findings"]] == ["device-tensors", "pickled-classes"]
    assert main(["convert", RICH, "out.ckpt", "--json"]) == 0
    assert 'hyper_parameters["notes"]["data"]' in [c["path"] for c in json.loads(capsys.readouterr().out)["changes"]]
    assert main(["inspect", "out.ckpt"]) == 0
    assert "opens it on any machine" in capsys.readouterr().out


def test_convert_overwrites_only_when_asked(capsys):
    Path("out.ckpt").write_text("mine")
    assert main(["convert", RICH, "out.ckpt"]) == 2
    assert "--force" in capsys.readouterr().err
    assert Path("out.ckpt").read_text() == "mine"
    assert main(["convert", RICH, "out.ckpt", "--force"]) == 0
    assert torch.load("out.ckpt")["global_step"] == 90


@pytest.mark.parametrize("command", [["inspect", "file.pt"], ["convert", "file.pt", "out.pt"]], ids=lambda c: c[0])
@pytest.mark.parametrize(
    ("spoil", "status", "cause"),
    [
        (Path.unlink, 2, "does not exist"),
        (lambda path: path.write_text("<html>"), 2, "HTML"),
        (lambda path: saved(portable(1, format_version=7), path), 2, "format version 7"),
        (lambda path: path.write_bytes(b""), 1, "empty"),
        (lambda path: path.write_bytes(path.read_bytes()[:900]), 1, "truncated"),
        (flip, 1, "CRC"),
    ],
)
def test_bad_input_gets_a_line_or_two(command, spoil, status, cause, capsys):
    spoil(Path(saved(portable(1))))
    assert main(command) == status
    out, err = capsys.readouterr()
    assert out == ""
    assert cause in err
    assert len(err.splitlines()) <= 2
    assert main([*command, "--json"]) == status
    assert json.loads(capsys.readouterr().out) == {"error": err.rstrip(), "damaged": status == 1}
    assert not Path("out.pt").exists()


def test_code_in_a_file_runs_only_on_trust(capsys):
    path = saved({"weight": torch.ones(2), "x": CreatesFile(eval, "open('marker', 'w').close()")})
    assert main(["inspect", path]) == 1
    assert "builtins.eval" in capsys.readouterr().out
    assert main(["convert", path, "safe.pt"]) == 0
    assert not Path("marker").exists()
    assert main(["convert", path, "trusted.pt", "--trust"]) == 0
    assert Path("marker").exists()


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"lightning-devguard {importlib.metadata.version('lightning-devguard')}\n"


def test_verify_says_that_it_runs_code(capsys):
    with pytest.raises(SystemExit):
        main(["verify", "--help"])
    assert "imports and runs the model's code" in " ".join(capsys.readouterr().out.split())


def test_inspect_and_convert_import_no_lightning():
    script = f"""
import sys
from lightning_devguard.tools.cli import main
main(["inspect", {RICH!r}]), main(["convert", {RICH!r}, "out.ckpt"])
print(sorted({{"lightning", "pytorch_lightning"}} & set(sys.modules)))
"""
    out = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "Wrote out.ckpt" in out
    assert out.endswith("[]\n")


def test_the_status_reaches_the_shell():
    result = subprocess.run([sys.executable, "-m", "lightning_devguard", "inspect"], capture_output=True, text=True)
    assert result.returncode == 2
    assert "required: FILE" in result.stderr
