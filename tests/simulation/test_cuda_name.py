"""Code that names CUDA, under `rehearsal(cuda=True)` and under plain `rehearsal()`."""

import contextlib
import pickle
import threading
from pathlib import Path

import lightning as L
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from benchmarks.placement.faults import FAULTS
from benchmarks.placement.harness import run
from lightning_devguard import DeviceGuard, explain, rehearsal
from lightning_devguard.simulation import cuda_name
from tests.toys import Classifier, X, loader, make_trainer, problems


@pytest.fixture(autouse=True)
def _only_for_this_test(monkeypatch):
    with contextlib.ExitStack() as stack:
        monkeypatch.setattr(cuda_name, "_for_good", stack)
        yield


def loaded(**options):
    torch.save(X, "x.pt")
    return torch.load("x.pt", **options)


def on_a_thread(action):
    results = []
    thread = threading.Thread(target=lambda: results.append(action()))
    thread.start()
    thread.join()
    return results[0]


def in_a_device_block():
    with torch.device("cuda"):
        return torch.ones(2)


def on_a_stream():
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        moved = X.pin_memory().cuda(non_blocking=True)
    torch.cuda.current_stream().wait_stream(stream)
    moved.record_stream(stream)
    return moved


def with_a_default_type():
    torch.set_default_tensor_type("torch.cuda.FloatTensor")
    try:
        return torch.ones(2)
    finally:
        torch.set_default_tensor_type(torch.FloatTensor)


def gradient_of_recomputed_code():
    x = X.cuda().requires_grad_()
    x.register_hook(lambda grad: grad * torch.ones(16).to("cuda"))
    checkpoint(lambda x: x * torch.ones(16, device="cuda"), x, use_reentrant=False).sum().backward()
    return x.grad


SPELLINGS = {
    "cuda()": lambda: X.cuda(),
    "cuda(0)": lambda: X.cuda(0, non_blocking=True),
    "to": lambda: X.to("cuda"),
    "to a second GPU": lambda: X.to("cuda:1", torch.float64),
    "to an index": lambda: X.to(0),
    "device object": lambda: X.to(torch.device("cuda", 0)),
    "factory": lambda: torch.zeros(2, device="cuda"),
    "like": lambda: torch.randn_like(X, device="cuda:0"),
    "current device": lambda: torch.arange(2, device=torch.cuda.current_device()),
    "module": lambda: nn.Linear(2, 2).cuda().weight,
    "module to": lambda: nn.Linear(2, 2).to("cuda").weight,
    "LightningModule": lambda: Classifier().cuda().head.weight,
    "tensor type": lambda: torch.cuda.FloatTensor(2, 3).normal_(),
    "type()": lambda: X.type(torch.cuda.LongTensor),
    "type() by name": lambda: X.type("torch.cuda.FloatTensor"),
    "type() by keyword": lambda: X.type(dtype=torch.cuda.FloatTensor),
    "tensor type of a device tensor": lambda: torch.cuda.FloatTensor(X.cuda()),
    "device by keyword": lambda: X.to(torch.device(type="cuda", index=0)),
    "pinned factory": lambda: torch.empty(2, pin_memory=True).cuda(non_blocking=True),
    "default tensor type": with_a_default_type,
    "DataParallel on two GPUs": lambda: nn.DataParallel(nn.Linear(16, 2), device_ids=[0, 1]).cuda()(X),
    "backward pass": gradient_of_recomputed_code,
    "map_location": lambda: loaded(map_location="cuda"),
    "a GPU's file": lambda: next(iter(torch.load(Path(__file__).parents[1] / "data/gpu/state_dict.pt").values())),
    "generator": lambda: torch.rand(2, generator=torch.Generator("cuda").manual_seed(1), device="cuda"),
    "DataParallel": lambda: nn.DataParallel(nn.Linear(16, 2))(X),
    "thread": lambda: on_a_thread(X.cuda),
    "device block": in_a_device_block,
    "stream": on_a_stream,
    "compiled": lambda: torch.compile(lambda x: x.cuda() + torch.ones(16, device="cuda"))(X),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_way_to_name_cuda_gives_the_simulated_device(name, dev):
    rehearsal(cuda=True)
    tensor = SPELLINGS[name]()
    assert tensor.device == dev == torch.device("cuda")
    assert tensor.is_cuda
    assert not tensor.cpu().is_cuda


def test_questions_about_the_gpu_are_answered():
    rehearsal(cuda=True)
    assert (torch.cuda.is_available(), torch.cuda.device_count()) == (True, 1)
    assert torch.cuda.get_device_name(0) == "Simulated GPU"
    assert (Classifier().cuda().on_gpu, Classifier().on_gpu) == (True, False)
    assert isinstance(X.cuda(), torch.cuda.FloatTensor)
    assert not isinstance(X, torch.cuda.FloatTensor)
    assert isinstance(torch.default_generator, torch.Generator)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    end.record()
    assert start.elapsed_time(end) > 0
    assert pickle.loads(pickle.dumps(torch.cuda.is_available)) is torch.cuda.is_available


def test_cudas_seed_is_the_devices_own():
    rehearsal(cuda=True)
    torch.cuda.manual_seed_all(3)
    host = torch.get_rng_state()
    state = torch.cuda.get_rng_state()
    first = torch.rand(4, device="cuda")
    torch.cuda.set_rng_state(state)
    assert torch.equal(first, torch.rand(4, device="cuda"))
    assert torch.equal(host, torch.get_rng_state())
    assert torch.cuda.initial_seed() == 3


def test_it_says_once_what_it_does_not_simulate(capsys):
    assert rehearsal(cuda=True) == rehearsal(cuda=True) == rehearsal()
    printed = capsys.readouterr().err
    assert printed.count("half precision") == 1
    assert "real GPU" not in printed


def test_the_argument_is_checked():
    with pytest.raises(TypeError, match="True or False, but got 'cuda:0'"):
        rehearsal("cuda:0")


class Research(Classifier):
    def __init__(self):
        super().__init__()
        self.where = "cuda" if torch.cuda.is_available() else "cpu"
        self.shift = torch.ones(16).to(self.where)

    def forward(self, x):
        scale = torch.full((16,), 0.5)
        if x.is_cuda:
            scale = scale.cuda()
        return self.head(x * scale + self.shift)


@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed"])
@pytest.mark.parametrize("chooses_itself", [False, True])
def test_research_code_trains_and_its_file_passes(chooses_itself, precision, dev):
    arguments = rehearsal(cuda=True)
    guard = DeviceGuard()
    trainer = make_trainer(guard, precision=precision, **({"accelerator": "cuda"} if chooses_itself else arguments))
    model = Research()
    untrained = model.head.weight.clone()
    trainer.fit(model, loader(), loader())
    assert trainer.strategy.root_device == dev
    assert not torch.equal(model.head.weight, untrained)
    assert ([report.verdict for report in guard.reports], problems(guard.findings)) == (["pass"], [])


@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_fabric_takes_the_device(precision, dev):
    rehearsal(cuda=True)
    assert L.Fabric(accelerator="cuda", precision=precision).setup(nn.Linear(16, 2))(X.cuda()).device == dev


def test_half_precision_suits_float32_weights_only_under_autocast():
    rehearsal(cuda=True)
    layer = nn.Linear(16, 2).cuda()
    half = X.cuda().half()
    with torch.autocast("cuda"):
        output = layer(half)
    assert torch.equal(output, layer(half.float()))
    with pytest.raises(RuntimeError, match="same dtype"):
        layer(half)


@pytest.mark.parametrize("case", FAULTS, ids=lambda case: case.name)
def test_a_planted_fault_is_explained_as_without_the_name(case):
    guard = DeviceGuard(every_n_epochs=0)
    run(case, rehearsal(cuda=True), guard)
    (finding,) = [finding for finding in guard.findings if finding.severity == "error"]
    assert finding.path == case.path
    assert case.fix in finding.fix


def test_a_tensor_that_misses_its_cuda_call_is_named():
    rehearsal(cuda=True)
    model = nn.Linear(16, 8).cuda()
    images = X.cuda()
    mask = torch.ones(8)
    with pytest.raises(RuntimeError), explain(model) as findings:
        model(images) * mask
    assert findings[0].path == "mask"
    assert "rehearsal" not in str(findings[0])


def test_what_is_not_simulated_says_so():
    rehearsal(cuda=True)
    with pytest.raises((AssertionError, RuntimeError), match="needs a real GPU"):
        torch.cuda.current_blas_handle()


# Without the name


@pytest.mark.parametrize("name", ["cuda()", "to", "factory", "module", "LightningModule", "current device"])
def test_asking_for_cuda_points_to_the_argument(name):
    with pytest.raises((AssertionError, RuntimeError), match=r"Fix: call rehearsal\(cuda=True\)") as caught:
        SPELLINGS[name]()
    assert not any(word in str(caught.value) for word in ("NVIDIA", "compiled"))


DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class HardCoded(Classifier):
    def forward(self, x):
        return self.head(x + torch.ones(16).cuda())


class AsksTheTensor(Classifier):
    def forward(self, x):
        noise = torch.ones(16)
        if x.is_cuda:
            noise = noise.cuda()
        return self.head(x + noise)


class UsesAGlobal(Classifier):
    def forward(self, x):
        return self.head(x.to(DEVICE))


class AsksInTheConstructor(Research):
    def forward(self, x):
        return self.head(x + self.shift)


def moved_if_possible(x):
    return x.cuda() if torch.cuda.is_available() else x


class AsksAHelper(Classifier):
    def forward(self, x):
        return self.head(x + moved_if_possible(torch.ones(16)))


TensorType = torch.cuda.FloatTensor if torch.cuda.is_available() else torch.FloatTensor


class UsesATensorType(Classifier):
    def forward(self, x):
        return self.head(x + TensorType(16).zero_())


class AsksLightning(Classifier):
    def forward(self, x):
        return self.head(x + torch.ones(16).to("cuda" if self.on_gpu else "cpu"))


class AsksBeforeNumpy(Classifier):
    def forward(self, x):
        seen = x.cpu() if x.is_cuda else x
        self.mean = seen.numpy().mean()
        return self.head(x)


class Insists(Classifier):
    def forward(self, x):
        assert x.is_cuda
        return self.head(x)


class CastsToACudaType(Classifier):
    def forward(self, x):
        return self.head(x.type(torch.cuda.FloatTensor))


class Forgetful(Classifier):
    def forward(self, x):
        return self.head(x + torch.ones(16))


def explanation(model_class, **options):
    guard = DeviceGuard(every_n_epochs=0)
    with pytest.raises((AssertionError, RuntimeError, TypeError)) as caught:
        make_trainer(guard, **rehearsal(**options)).fit(model_class(), loader(), loader())
    return "\n".join([str(caught.value), *map(str, problems(guard.findings))])


RIGHT_ON_A_GPU = [
    *(HardCoded, AsksTheTensor, UsesAGlobal, AsksInTheConstructor, AsksAHelper),
    *(UsesATensorType, AsksLightning, AsksBeforeNumpy, Insists, CastsToACudaType),
]


@pytest.mark.parametrize("model_class", RIGHT_ON_A_GPU)
def test_code_that_is_right_on_a_gpu_gets_no_other_fix(model_class):
    fixes = {line for line in explanation(model_class).splitlines() if line.startswith("  Fix: ")}
    assert len(fixes) == 1
    assert "rehearsal(cuda=True)" in fixes.pop()


def test_a_device_that_was_chosen_before_the_call_is_named():
    assert "Fix: DEVICE was set" in explanation(UsesAGlobal, cuda=True)


def test_a_real_fault_keeps_its_fix_in_a_file_that_names_cuda():
    said = explanation(Forgetful)
    assert "device=self.device" in said
    assert "rehearsal" not in said
