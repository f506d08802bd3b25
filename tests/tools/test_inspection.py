import dataclasses
import os
import re
from pathlib import Path

import pytest
import safetensors.torch
import torch

from lightning_devguard.findings import Finding
from lightning_devguard.parity.report import ParityReport
from lightning_devguard.tools.inspect import inspect_file
from tests.data.gpu.digits_model import FOLDER
from tests.files.samples import GPU_FILES, CreatesFile, lightning, portable, saved


@pytest.mark.parametrize("path", GPU_FILES, ids=lambda path: path.name)
def test_gpu_files_are_described(path):
    found = inspect_file(str(path))
    assert (found.tensors, found.values) == ((8, 1402) if "legacy" in path.name else (9, 1403))
    assert "cuda:0" in found.devices
    assert not found.loads_anywhere
    assert bool(found.classes) == (path.stem in ("rich_hparams", "whole_model"))
    assert bool(found.prefixes) == ("compiled" in path.stem or "dataparallel" in path.stem)
    assert found.checksums_verified == ("legacy" not in path.name)


def test_the_text_gives_the_facts_and_the_fix():
    text = " ".join(str(inspect_file(str(FOLDER / "compiled_child.ckpt"))).split())
    for part in (
        *("Lightning 2.6.6 checkpoint", "Epoch 2 Step 90", "float32 (8), int64 (1)", "28.4kB", "net._orig_mod."),
        *("tensors are on cuda:0", 'map_location="cpu"', "lightning-devguard convert"),
    ):
        assert part in text


def test_a_portable_file_has_nothing_in_its_way():
    found = inspect_file(saved(portable(1)))
    assert found.findings == []
    assert "portable, of Net trained on cpu" in found.kind


def test_safetensors_dtypes():
    dtypes = (torch.bfloat16, torch.float16, torch.uint8, torch.int64, torch.bool, torch.float8_e4m3fn)
    safetensors.torch.save_file({str(dtype): torch.zeros(2, dtype=dtype) for dtype in dtypes}, "file")
    assert {f"torch.{name}" for name in inspect_file("file").dtypes} == set(map(str, dtypes))


def test_a_file_that_the_safe_loader_refuses_is_still_described():
    found = inspect_file(saved(portable(1) | {"x": CreatesFile(os.mkdir, "marker")}))
    assert (found.step, found.classes) == (8, [f"{os.name}.mkdir"])
    assert [finding.kind for finding in found.findings] == ["needs-trust"]
    assert not Path("marker").exists()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch cannot write TorchScript")
def test_torchscript():
    torch.jit.trace(torch.nn.Linear(2, 2), torch.ones(2)).save("traced.pt")
    assert "TorchScript archive, which is code as well as weights" in str(inspect_file("traced.pt"))


def test_where_the_bytes_are():
    model = torch.nn.Linear(100, 100, bias=False)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(100)).sum().backward()
    optimizer.step()
    state = {"a.weight": model.weight, "tied.weight": model.weight}
    found = inspect_file(saved(lightning(state, optimizer_states=[optimizer.state_dict()], ema=[torch.ones(10_000)])))
    assert found.bytes_in == {"weights": 40_000, "optimizer": 80_004, "rest": found.size_bytes - 120_004}
    assert re.search(r"Bytes     weights 40.0kB, optimizer 80.0kB, the rest 4\d.\dkB, mostly ema\n", str(found))


def test_the_text_fits_on_one_screen():
    state = {f"net{number}.module.weight": torch.ones(1) for number in range(50)}
    layers = [getattr(torch.nn, name) for name in torch.nn.modules.activation.__all__]
    found = inspect_file(saved(portable(1) | {"state_dict": state, "layers": layers}))
    stored = [Finding("error", "kind", f"path{number}", "A message\n  on two lines.", "A fix.") for number in range(9)]
    lines = str(dataclasses.replace(found, report=ParityReport.of(stored))).splitlines()
    assert len(lines) <= 24
    text = "\n".join(lines)
    assert all(part in text for part in ("and 47 more", "A fix.", "more stored findings"))
    rows = text[text.index("Classes") : text.index("Damage")]
    assert f"and {len(layers) - rows.count('torch.nn.')} more" in rows


def test_the_classes_that_matter_are_listed_before_built_in_types():
    layers = [getattr(torch.nn, name) for name in torch.nn.modules.activation.__all__[:11]]
    text = str(inspect_file(saved({"w": torch.ones(1), "types": [dict, int, list], "layers": layers})))
    assert all(f"{layer.__module__}.{layer.__name__}" in text for layer in layers)
    assert "builtins" not in text


def test_a_hyperparameter_that_names_an_absent_file():
    values = {"warm_start": "/authors/disk/a.pt", "here": os.getcwd(), "name": "org/model", "url": "s3://b/a.pt"}
    found = inspect_file(saved(lightning({"w": torch.ones(1)}, hyper_parameters=values)))
    (finding,) = found.findings
    assert finding.message.endswith(": warm_start is '/authors/disk/a.pt'.")
    assert found.loads_anywhere
