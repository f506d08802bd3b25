"""The code for CUDA and MPS, run against stand-ins that hold it to what those backends document or do."""

import functools
import json
import types
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_devguard import DeviceGuard, compare
from lightning_devguard.parity.record import memory as room
from lightning_devguard.parity.record.call_recorder import CallRecorder
from lightning_devguard.parity.record.layer_outputs import CALL_BYTES, Call, no_side_effects, record_layers
from lightning_devguard.parity.record.pickling import dumps
from lightning_devguard.parity.record.precision import live_precision
from lightning_devguard.state import checksums
from lightning_devguard.state.checksums import WeightSnapshot
from lightning_devguard.state.rng import Generators
from lightning_devguard.state.sketches import PIECE, Sketcher, distance
from lightning_devguard.tools import demo
from tests.end_to_end.processes import run_python
from tests.toys import Classifier, loader, make_trainer, problems

CPU, SECOND_GPU, MPS = torch.device("cpu"), torch.device("cuda", 1), torch.device("mps")
MB = 10**6


class OnDevice(TorchDispatchMode):
    """Sends each operator with an argument on the device through `run(func, args, kwargs)`."""

    def __init__(self, run):
        super().__init__()
        self.run = run

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(isinstance(arg, torch.Tensor) and not arg.is_cpu for arg in args):
            return self.run(func, args, kwargs or {})
        return func(*args, **(kwargs or {}))


def one_call(*inputs, cut=False):
    return [Call("", dumps((inputs, {})), cut)]


# Memory


def test_logits_are_refused_before_they_are_copied(device):
    model, copied = nn.Sequential(nn.CrossEntropyLoss()), []
    logits, labels = torch.zeros(64, 100_000, device=device), torch.zeros(64, dtype=torch.long, device=device)

    def note_copies(func, args, kwargs):
        copied.extend([args[0].nbytes] * (func is torch.ops.aten._to_copy.default))
        return func(*args, **kwargs)

    with OnDevice(note_copies):
        (recorder := CallRecorder(model, {})).add("0", ((logits, labels), {}), {})
    assert [call.cut for call in recorder.calls] == [True]
    assert 0 < sum(copied) <= CALL_BYTES


def test_a_sketch_makes_no_temporary_of_an_outputs_size(device):
    logits, sizes = torch.zeros(3 * PIECE, dtype=torch.bfloat16, device=device), []
    logits[0] = -1e9  # a mask takes the longer way

    def note_sizes(func, args, kwargs):
        result = func(*args, **kwargs)
        sizes.extend([result.numel()] if isinstance(result, torch.Tensor) and not func.is_view else [])
        return result

    with OnDevice(note_sizes):
        Sketcher(1).add("", logits)
    assert max(sizes) == PIECE


def test_free_memory_is_that_of_the_models_own_gpu_with_torchs_idle_blocks(monkeypatch):
    figures = {
        "mem_get_info": [(70 * MB, 80 * MB), (10 * MB, 80 * MB)],
        "memory_reserved": [0, 60 * MB],
        "memory_allocated": [0, 45 * MB],
    }
    for name, by_index in figures.items():  # without an argument, each answers for GPU 0
        monkeypatch.setattr(torch.cuda, name, lambda device=None, of=by_index: of[getattr(device, "index", 0)])
    assert room.free_bytes(SECOND_GPU) == 25 * MB
    half = nn.Linear(2000, 2500, bias=False, device="meta", dtype=torch.bfloat16)
    assert room.missing_room(half, torch.float32, on=SECOND_GPU) == ""
    assert "need 45 MB on cuda:1, and 25 MB are free" in room.missing_room(half, torch.float32, 2, on=SECOND_GPU)


@pytest.mark.parametrize(("host", "free"), [(100 * MB, 40 * MB), (5 * MB, 15 * MB)])
def test_free_memory_on_mps_is_bounded_by_metals_advice_and_by_the_host(host, free, monkeypatch):
    figures = {"recommended_max_memory": 60, "driver_allocated_memory": 30, "current_allocated_memory": 20}
    for name, value in figures.items():
        monkeypatch.setattr(torch.mps, name, mock.create_autospec(getattr(torch.mps, name), return_value=value * MB))
    monkeypatch.setattr(room, "available_bytes", lambda: host)
    assert room.free_bytes(MPS) == free


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB."),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("MPS backend out of memory (MPS allocated: 17.9 GB, other allocations: 1 MB)"),
    ],
    ids=["allocator", "cublas", "mps"],
)
def test_running_out_of_memory_is_known_in_each_backends_words_and_is_not_retried(error, device):
    model, x, tries = nn.Linear(4, 4).to(device), torch.ones(2, 4, device=device), []

    def run_out(func, args, kwargs):
        if func is torch.ops.aten.addmm.default:
            tries.append(func)
            raise error
        return func(*args, **kwargs)

    with OnDevice(run_out):
        skipped, report = record_layers(model, one_call(x), {}, device), compare(model, x)
    assert (skipped.short_of_room, report.verdict, len(tries)) == (True, "unverified", 2)
    assert "smaller batch" in report.findings[0].fix


def test_the_cpus_own_allocator_is_understood_too():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**60, dtype=torch.uint8)
    assert room.is_out_of_memory(caught.value)


def test_compare_makes_no_copy_without_room_for_two(monkeypatch):
    monkeypatch.setattr(room, "free_bytes", lambda device: 2 * MB)
    report = compare(nn.Linear(500, 500), torch.ones(1, 500))
    assert report.verdict == "unverified"
    assert "2 copies of the model need" in str(report)


# An index past the end is an assertion in a CUDA kernel, after which the process cannot use the GPU again.


class Edges(nn.Module):
    def __init__(self, edges, hard_coded=None):
        super().__init__()
        self.weight, self.edges, self.hard_coded = nn.Parameter(torch.ones(())), edges, hard_coded

    def forward(self, x):
        return x.to(self.hard_coded or x.device)[self.edges] * self.weight


@pytest.mark.parametrize("kind", ["list", "tensor", "hard-coded device", "in range", "no room on the host"])
def test_no_index_past_a_cut_reaches_the_device(kind, device, monkeypatch):
    edges = [1, 7] if kind in ("in range", "no room on the host") else [1, 1023]
    model = Edges(torch.tensor(edges) if kind == "tensor" else edges, str(device) if "device" in kind else None)
    monkeypatch.setattr(room, "available_bytes", lambda: 0 if "room" in kind else MB)
    reached = []

    def look_before_indexing(func, args, kwargs):
        if func is torch.ops.aten.index.Tensor:
            reached.append(int(args[1][0].max()))
            if reached[-1] >= len(args[0]):
                raise RuntimeError("CUDA error: device-side assert triggered")
        return func(*args, **kwargs)

    with OnDevice(look_before_indexing):
        found = record_layers(model.to(device), one_call(torch.ones(8, 2, device=device), cut=True), {}, device)
    assert (set(reached), found.left_out) == (({7}, []) if kind == "in range" else (set(), [""]))


# Autocast and TF32


class RoundsAsCuda(nn.Linear):
    """CUDA's kernels look at this switch, whatever the region that has set it."""

    def forward(self, x):
        output = super().forward(x)
        return output.half().float() if torch.is_autocast_enabled("cuda") else output


class InRegion(nn.Sequential):
    def forward(self, x):
        with torch.autocast("cuda"):
            return super().forward(x)


@pytest.mark.parametrize("outer", [False, True])
def test_no_region_of_cuda_autocast_reaches_the_layer_comparison(outer, gpus):
    class Decorated(nn.Sequential):
        @torch.autocast("cuda")
        def forward(self, x):
            return super().forward(x)

    layer, x = RoundsAsCuda(8, 8), torch.randn(4, 8)
    (exact := Sketcher(1)).add("", layer(x))
    for model in (InRegion(layer), Decorated(layer), nn.Sequential(layer)):
        with torch.autocast("cuda", enabled=outer):
            found = record_layers(model, one_call(x), {}, SECOND_GPU)
            assert torch.is_autocast_enabled("cuda") == outer
            is_rounded = not torch.equal(model(x), nn.Linear.forward(layer, x))
            assert is_rounded == (outer or type(model) is not nn.Sequential)
        assert [distance(sketch, exact.sketches()[""]) for sketch in found.outputs.values()] == [0, 0]


def test_an_autocast_decorator_is_not_taken_for_the_scripts_choice_of_device(accelerator):
    class Decorated(Classifier):
        @torch.autocast("cuda", enabled=torch.cuda.is_available())
        def forward(self, x):
            return self.head(x).float()

    make_trainer(guard := DeviceGuard(), **accelerator).fit(Decorated(), loader(), loader())
    assert (guard.reports[0].verdict, problems(guard.findings)) == ("pass", [])
    assert "device-variable" not in {finding.kind for finding in guard.findings}


@pytest.mark.parametrize(
    ("device_name", "matmul", "eps"),
    [("cpu", "highest", 0), ("cuda", "highest", 2**-11), ("cuda", "medium", 2**-11), ("mps", "medium", 2**-8)],
)
def test_float32_on_a_device_counts_as_tf32_and_cuda_has_nothing_coarser(device_name, matmul, eps, monkeypatch):
    monkeypatch.setattr(torch, "get_float32_matmul_precision", lambda: matmul)
    assert live_precision("32-true", {torch.float32}, torch.device(device_name)).eps == eps


def test_the_tf32_switches_come_back_as_they_were_and_follow_later_settings():
    out, _ = run_python("-m", "tests.parity.tf32_switches")
    cases = json.loads(out)
    assert len(cases) >= 6
    for name, (compared, untouched) in cases.items():
        assert not {"tf32", "bf16", True, "high", "medium"} & set(compared.pop("inside").values()), name
        assert compared == untouched, name


# Random numbers


class DeviceGenerator:
    """Counts its settings: on CUDA, each also makes cuDNN reseed the dropout of its RNNs."""

    def __init__(self):
        self.inner, self.settings = torch.Generator(), 0

    def get_state(self):
        return self.inner.get_state()

    def clone_state(self):
        return self.inner.clone_state()

    def graphsafe_get_state(self):
        return self.inner

    def graphsafe_set_state(self, other):
        """CUDA's way to swap the state, which is no setting."""
        self.inner = other

    def set_state(self, state):
        self.settings += 1
        self.inner.set_state(state)  # as on a device, only a byte tensor on the CPU will do

    def manual_seed(self, seed):
        self.settings += 1
        self.inner.manual_seed(seed)

    def draw(self):
        return float(torch.rand((), generator=self.inner))


@pytest.fixture
def gpus(monkeypatch):
    """Two GPUs, of which the first is current, and MPS. Torch's own functions for their generators run unchanged."""
    generators = {name: DeviceGenerator() for name in ("cuda:0", "cuda:1", "mps")}
    monkeypatch.setattr(torch.cuda, "default_generators", (generators["cuda:0"], generators["cuda:1"]))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    for name, stand_in in {
        "_lazy_init": lambda: None,
        "_lazy_call": lambda call, **options: call(),
        "current_device": lambda: 0,
        "device_count": lambda: 2,
    }.items():
        monkeypatch.setattr(torch.cuda.random, name, stand_in)
    monkeypatch.setattr(torch.mps, "_get_default_mps_generator", lambda: generators["mps"])
    return generators


@pytest.mark.parametrize("name", ["cuda:1", "mps"])
def test_draws_are_undone_on_their_own_device_and_no_gpu_is_reseeded(name, gpus):
    before = gpus[name].get_state()
    with no_side_effects(torch.device(name)):
        torch.rand(1)
    assert [generator.settings for generator in gpus.values()] == [0, 0, 0]
    with no_side_effects(torch.device(name)):
        gpus[name].draw()
    assert torch.equal(gpus[name].get_state(), before)
    assert {key: one.settings for key, one in gpus.items() if one.settings} == ({"mps": 1} if name == "mps" else {})


def test_compare_seeds_no_gpu(gpus):
    class Samples(nn.Linear):
        def forward(self, x):
            return super().forward(x) + torch.randn(len(x), 2)

    assert compare(Samples(4, 2).eval(), torch.ones(3, 4)).verdict == "pass"
    assert [generator.settings for generator in gpus.values()] == [0, 0, 0]
    torch.manual_seed(0)
    assert gpus["cuda:0"].settings == 1  # the stand-in would have noticed


@pytest.mark.parametrize(("saved_on", "resumed_on"), [("cuda:1", "cuda:0"), ("mps", "mps"), ("cuda:1", "mps")])
def test_a_resume_sets_its_own_device_if_that_is_of_the_same_kind(saved_on, resumed_on, gpus):
    gpus[saved_on].draw()
    states, expected = Generators(device=torch.device(saved_on)).states(), gpus[saved_on].draw()
    assert not any(generator.settings for generator in gpus.values())
    Generators(device=torch.device(resumed_on)).restore(states)
    same_kind = saved_on[:3] == resumed_on[:3]
    assert [name for name, generator in gpus.items() if generator.settings] == [resumed_on] * same_kind
    assert (gpus[resumed_on].draw() == expected) == same_kind


# Checksums


def through_floats(func, args, kwargs):
    return func(args[0].double(), *args[1:], **kwargs).clamp(-(2.0**62), 2.0**62).long()


def unsupported(func, args, kwargs):
    raise RuntimeError("MPS does not support sum op with int64 input")


@pytest.mark.parametrize("faulty_sum", [through_floats, unsupported])
def test_a_device_whose_sums_do_not_wrap_is_tested_once_and_summed_on_the_host(faulty_sum, device, request):
    tensors, sums = {"a": torch.randn(PIECE + 9), "b": torch.randn(150, 160).T.bfloat16()}, []
    checksums._sums_exactly.cache_clear()
    request.addfinalizer(checksums._sums_exactly.cache_clear)

    def backend(func, args, kwargs):
        if func.overloadpacket is torch.ops.aten.sum:
            sums.append(func)
            return faulty_sum(func, args, kwargs)
        return func(*args, **kwargs)

    with OnDevice(backend):
        found = WeightSnapshot({key: tensor.to(device) for key, tensor in tensors.items()}, exact=True).checksums()
    assert (found, len(sums)) == (WeightSnapshot(tensors, exact=True).checksums(), 1)


def test_recording_uses_only_operators_that_mps_has(simulated):
    """Torch's table of operators names the backends of each one that is not built from others."""
    native = pytest.importorskip("torchgen").__path__[0] + "/packaged/ATen/native/native_functions.yaml"
    with open(native, encoding="utf-8") as file:
        entries = {entry.partition("(")[0]: entry for entry in file.read().split("\n- func: ")}
    device, used = simulated["strategy"].root_device, set()

    def note(func, args, kwargs):
        used.add(func.name().removeprefix("aten::"))
        return func(*args, **kwargs)

    large = torch.randn(20, 30, 5, 5).to(device, memory_format=torch.channels_last)
    with OnDevice(note):
        WeightSnapshot({"large": large, "small": large[0], "more": large[1]}, exact=True).checksums()
        (sketcher := Sketcher(1)).add("", large * 1e9)
        sketcher.sketches()

    def lacks_mps(name):
        entry = "\n".join(line for line in entries[name].splitlines() if not line.lstrip().startswith("#"))
        if "structured_delegate: " in entry:
            return lacks_mps(entry.partition("structured_delegate: ")[2].split()[0])
        return "CUDA" in entry and "MPS" not in entry and "Composite" not in entry

    assert "sum.dim_IntList" in used
    assert [name for name in used if lacks_mps(name)] == []


def test_the_demo_on_the_device_that_lightning_finds(accelerator, monkeypatch):
    monkeypatch.setattr(demo, "pl", types.SimpleNamespace(Trainer=functools.partial(demo.pl.Trainer, **accelerator)))
    monkeypatch.setattr(demo, "_EPOCHS", 1)
    healthy, faulty = (demo._train(name, "logs", seed=0) for name in ("Healthy", "Faulty"))
    assert (healthy.verdict, problems(healthy.findings)) == ("pass", [])
    assert [(finding.kind, finding.path) for finding in problems(faulty.findings)] == [("random-state", "projection")]
