import copy
import pickle
import sys
import weakref

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torchmetrics import Accuracy

from lightning_devguard.simulation.backend import register
from tests.simulation.tf32 import tf32_rounding

MIXED = "Expected all tensors to be on the same device"

# Tensors


def test_register_is_idempotent():
    assert register() == register() == torch.device("simgpu:0")


def test_transfers_copy(dev):
    source = torch.zeros(3)
    moved = source.to(dev)
    back = moved.cpu()
    moved += 1
    assert (source.tolist(), moved.tolist(), back.tolist()) == ([0] * 3, [1] * 3, [0] * 3)
    assert type(moved) is torch.Tensor
    assert moved.device == dev
    assert back.is_cpu
    assert moved.to(dev) is moved


@pytest.mark.parametrize("factory", [torch.zeros, torch.ones, torch.arange, torch.eye, torch.tensor])
def test_factories(factory, dev):
    made = factory(3, device=dev)
    assert made.device == dev
    assert torch.equal(made.cpu(), factory(3))


def test_other_ways_to_name_the_device(dev):
    with dev:
        assert nn.Linear(2, 2).weight.device == dev
    assert torch.randn(2, device="simgpu").device == torch.ones_like(torch.ones(2), device=dev).device == dev
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.ones(2, device="simgpu:1")


@pytest.mark.parametrize(
    "mix",
    [
        lambda d, c: d + c,
        lambda d, c: c * d,
        lambda d, c: d @ c,
        lambda d, c: d.sum() + c,
        lambda d, c: c.sum().add_(d.sum()),
        lambda d, c: torch.cat([d, c]),
        lambda d, c: torch.stack([d.sum(), c.sum()]),
        lambda d, c: c[d.long()],
        lambda d, c: nn.Linear(2, 2).to(d.device)(c),
        lambda d, c: nn.Linear(2, 2)(d),
        lambda d, c: nn.Conv1d(2, 2, 1).to(d.device)(c),
        lambda d, c: nn.Embedding(2, 2).to(d.device)(c.long()),
        lambda d, c: nn.functional.cross_entropy(d, c[0].long()),
    ],
)
def test_mixing_devices_raises(mix, dev):
    with pytest.raises(RuntimeError, match=MIXED):
        mix(torch.ones(2, 2, device=dev), torch.ones(2, 2))


def test_cpu_scalars_and_indices_are_allowed(dev):
    x = torch.arange(4.0, device=dev)
    assert (torch.tensor(2.0) * x).device == dev
    assert x[torch.tensor([3, 1])].tolist() == [3, 1]
    x[torch.tensor([True, False, False, False])] = 7
    x[torch.tensor([1])] += 1
    assert (x % 4).tolist() == [3, 2, 2, 3]
    assert x.index_put((torch.tensor([0]),), x[1]).tolist() == [2, 2, 2, 3]


def test_numpy_raises(dev):
    with pytest.raises(TypeError, match=r"Use Tensor\.cpu"):
        torch.ones(2, device=dev).numpy()


def test_views_share_memory_and_keep_it_alive(dev):
    base = torch.zeros(2, 3, device=dev)
    column, memory = base.T[1], weakref.ref(base.untyped_storage()._host)
    base += 1
    del base
    assert column.tolist() == [1, 1]
    del column
    assert memory() is None


def test_out_arguments_are_resized(dev):
    out = torch.empty(0, device=dev)
    assert torch.add(torch.ones(5, device=dev), 1, out=out) is out
    assert out.tolist() == [2] * 5


def test_rng_state_is_separate_and_seeded(dev):
    cpu_state = torch.get_rng_state()
    first = torch.rand(8, device=dev)
    assert torch.equal(torch.get_rng_state(), cpu_state)
    assert not torch.equal(first.cpu(), torch.rand(8))
    with torch.random.fork_rng(device_type=dev.type):
        second = torch.rand(8, device=dev)
    assert torch.equal(torch.rand(8, device=dev), second)
    assert not torch.equal(first, second)
    torch.manual_seed(0)
    assert torch.equal(torch.rand(8, device=dev), first)


# Autograd and modules


def test_autograd_crosses_devices_and_notices_mutation(dev):
    leaf = torch.tensor([1.0, -2.0], requires_grad=True)
    (grad,) = torch.autograd.grad((leaf.to(dev).abs() ** 3).sum(), leaf, create_graph=True)
    grad.sum().backward()
    assert grad.tolist() == [3, -12]
    assert leaf.grad.tolist() == [6, 12]
    assert leaf.grad.is_cpu
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        leaf.to(dev).exp().add_(1).sum().backward()


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True), 2)


def first(output):
    return output[0] if isinstance(output, tuple) else output


MODULES = {
    "linear": lambda: (nn.Linear(8, 4), torch.randn(5, 8)),
    "conv_bn": lambda: (nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.MaxPool2d(2)), torch.randn(4, 2, 6, 6)),
    "embedding": lambda: (nn.Embedding(9, 4), torch.randint(9, (3, 5))),
    "lstm": lambda: (nn.LSTM(8, 4, 2, bidirectional=True), torch.randn(5, 3, 8)),
    "gru": lambda: (nn.GRU(8, 4, 2), torch.randn(5, 3, 8)),
    "transformer": lambda: (encoder(), torch.randn(3, 5, 8)),
}


@pytest.mark.parametrize("name", MODULES)
def test_modules_match_cpu(name, dev):
    module, x = MODULES[name]()
    results = []
    for model, batch in ((copy.deepcopy(module).to(dev), x.to(dev)), (module, x)):
        output = first(model(batch))
        output.sin().sum().backward()
        with torch.inference_mode():
            evaluated = first(model.eval()(batch))
        results.append([output, evaluated, *(p.grad for p in model.parameters()), *model.buffers()])
    assert {t.device for t in results[0]} == {dev}
    assert_close(*results, check_device=False, atol=1e-4, rtol=1e-4)


def test_padded_sequences_match_cpu(dev):
    model, lstm, x = encoder().eval(), nn.LSTM(8, 4, batch_first=True), torch.randn(2, 4, 8)
    lengths, results = torch.tensor([4, 2]), []
    for device in (dev, "cpu"):
        mask = (torch.arange(4) >= lengths[:, None]).to(device)
        packed = nn.utils.rnn.pack_padded_sequence(x.to(device), lengths, batch_first=True)
        with torch.no_grad():
            results.append([model.to(device)(x.to(device), src_key_padding_mask=mask), lstm.to(device)(packed)[0].data])
    assert_close(*results, check_device=False)


def test_lazy_layers_take_shape_on_the_device(dev):
    model = nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d()).to(dev)
    assert model(torch.ones(2, 3, device=dev)).device == dev
    assert model[0].weight.shape == (4, 3)
    assert nn.LazyLinear(4).to(dev).cpu().weight.device.type == "cpu"


def test_dropout(dev):
    x = torch.ones(1000, device=dev, requires_grad=True)
    output = nn.Dropout(0.5)(x)
    output.sum().backward()
    assert 400 < output.count_nonzero() < 600
    assert torch.equal(x.grad, output)


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}], ids=str)
@pytest.mark.parametrize("optimizer_class", [torch.optim.Adam, torch.optim.SGD])
def test_optimizers_match_cpu(optimizer_class, options, dev):
    module, x = MODULES["linear"]()
    models = {dev: copy.deepcopy(module), "cpu": module}
    for device, model in models.items():
        optimizer = optimizer_class(model.parameters(), lr=0.1, **options)  # made before the move
        model.to(device)
        for _ in range(3):
            optimizer.zero_grad()
            model(x.to(device)).square().mean().backward()
            optimizer.step()
    assert_close(models[dev].state_dict(), module.state_dict(), check_device=False)


def test_tied_weights_survive_moves_and_deepcopy(dev):
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
    weight = model[1].weight = model[0].weight
    model.to(dev)(torch.arange(5, device=dev)).sum().backward()
    assert model[0].weight is model[1].weight is weight
    assert type(weight) is nn.Parameter
    clone = copy.deepcopy(model)
    assert clone[0].weight is clone[1].weight
    assert clone[0].weight.device == dev
    clone[0].weight.data.zero_()
    assert weight.any()
    model.cpu()
    assert model[0].weight is model[1].weight is weight
    assert weight.is_cpu
    assert weight.grad.is_cpu
    assert not torch.__future__.get_swap_module_params_on_conversion()


def test_torchmetrics(dev):
    scores, target = torch.eye(4), torch.tensor([0, 1, 2, 0])
    metric = Accuracy("multiclass", num_classes=4)
    with pytest.raises(RuntimeError, match="different devices"):
        metric(scores.to(dev), target.to(dev))
    metric = Accuracy("multiclass", num_classes=4).to(dev)
    metric(scores.to(dev), target.to(dev))
    assert metric.compute().device == dev
    assert metric.compute() == 0.75


# Serialization


def test_save_and_load_keep_device_and_sharing(tmp_path, dev):
    x = torch.arange(4.0, device=dev)
    torch.save([x, x[2:]], tmp_path / "x.pt")
    whole, tail = torch.load(tmp_path / "x.pt")
    tail.zero_()
    assert whole.device == dev
    assert whole.tolist() == [0, 1, 0, 0]
    assert torch.load(tmp_path / "x.pt", map_location="cpu")[0].is_cpu
    torch.save(x.cpu(), tmp_path / "cpu.pt")
    assert torch.equal(torch.load(tmp_path / "cpu.pt", map_location=dev), x)
    assert torch.equal(pickle.loads(pickle.dumps(x)), x)


@pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_recomputed_layer_draws_the_same_numbers(use_reentrant, dev):
    x = torch.ones(64, device=dev, requires_grad=True)
    kept = checkpoint(nn.functional.dropout, x, use_reentrant=use_reentrant)
    kept.sum().backward()
    assert torch.equal(x.grad, kept)


def test_an_error_in_a_gradient_hook_is_raised_as_it_is(dev):
    def hook(grad):
        try:
            return grad * torch.ones(3)
        finally:
            sys._clear_type_cache()  # Python drops a pending error if it must then search a class for an attribute

    x = torch.ones(3, device=dev, requires_grad=True)
    x.register_hook(hook)
    with pytest.raises(RuntimeError, match=MIXED):
        x.sum().backward()


def test_distributed_checkpoints_save_and_load(dev):
    # Over a megabyte, at which the writer waits for its stream.
    saved = {"device": torch.randn(600, 600, device=dev), "host": torch.randn(3)}
    dcp.save(saved, checkpoint_id="sharded", no_dist=True)
    loaded = {name: torch.zeros_like(tensor) for name, tensor in saved.items()}
    dcp.load(loaded, checkpoint_id="sharded", no_dist=True)
    assert_close(loaded, saved, atol=0, rtol=0)


# Rounding


def test_tf32_keeps_ten_mantissa_bits(dev):
    x = torch.tensor([[1 + 2**-10], [1 + 2**-12], [-1 - 3 * 2**-12], [float("inf")], [float("nan")]], device=dev)
    with tf32_rounding():
        product = x @ torch.ones(1, 1, device=dev)
    assert product[:4, 0].tolist() == [1 + 2**-10, 1, -1 - 2**-10, float("inf")]
    assert product[4].isnan()
    assert x[1] == 1 + 2**-12


@pytest.mark.parametrize("name", ["linear", "conv_bn", "lstm", "transformer"])
@torch.no_grad()
def test_tf32_noise_is_small_deterministic_and_device_only(name, dev):
    module, x = MODULES[name]()
    exact, moved = first(module.eval()(x)), copy.deepcopy(module).to(dev)
    with tf32_rounding():
        noisy = first(moved(x.to(dev)))
        assert torch.equal(first(moved(x.to(dev))), noisy)
        assert torch.equal(first(module(x)), exact)
    assert 1e-5 < (noisy.cpu() - exact).abs().max() < 1e-2
    assert_close(first(moved(x.to(dev))).cpu(), exact)


# Modes and hooks


class Recorder:
    """Records each call with the device types of its tensor arguments."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def record(self, func, types, args=(), kwargs=None):
        self.calls.append((func, {arg.device.type for arg in args if isinstance(arg, torch.Tensor)}))
        return func(*args, **(kwargs or {}))


class DispatchRecorder(Recorder, TorchDispatchMode):
    __torch_dispatch__ = Recorder.record


class FunctionRecorder(Recorder, TorchFunctionMode):
    __torch_function__ = Recorder.record


@pytest.mark.parametrize("recorder", [DispatchRecorder, FunctionRecorder])
@pytest.mark.parametrize("context", [torch.enable_grad, torch.inference_mode])
def test_modes_see_the_same_calls_as_on_cpu(recorder, context, dev):
    seen = {}
    for device in ("cpu", dev.type):
        model, x = nn.Linear(2, 2).to(device), torch.ones(3, 2, device=device)
        with context(), recorder() as mode:
            loss = model(x).relu().sum()
            if context is torch.enable_grad:
                loss.backward()
        assert set().union(*(devices for _, devices in mode.calls)) == {device}
        seen[device] = [func for func, _ in mode.calls]
    assert seen["cpu"] == seen[dev.type]


@pytest.mark.parametrize("recorder", [DispatchRecorder, FunctionRecorder])
def test_modes_see_a_mismatch_before_it_raises(recorder, dev):
    model, x = nn.Linear(2, 2).to(dev), torch.ones(3, 2)
    with recorder() as mode, pytest.raises(RuntimeError, match=MIXED):
        model(x)
    assert mode.calls[-1][1] == {"cpu", dev.type}


def test_hooks(dev):
    model, seen = nn.Linear(2, 2).to(dev), []
    model.register_forward_pre_hook(lambda module, args: args[0].to(dev))
    model.register_forward_hook(lambda module, args, output: seen.append(output.device))
    model.register_full_backward_hook(lambda module, grad_in, grad_out: seen.append(grad_out[0].device))
    model(torch.ones(1, 2, requires_grad=True)).sum().backward()
    assert seen == [dev, dev]


def test_inference_mode(dev):
    normal = torch.zeros(2, 2, device=dev)
    with torch.inference_mode():
        normal[0].add_(1)
        made = normal + 1
        assert made.is_inference()
        assert not normal[0].is_inference()
        assert copy.deepcopy(nn.Linear(2, 2).to(dev)).cpu()(made.cpu()).is_cpu
    assert made.tolist() == [[2, 2], [1, 1]]
    assert normal._version == 1
    with pytest.raises(RuntimeError, match="Inplace update to inference tensor"):
        made.add_(1)


def test_autocast_warns_and_stays_off(dev):
    x = torch.ones(2, 2, device=dev)
    with pytest.warns(UserWarning, match="Disabling autocast"), torch.autocast(dev.type), torch.autocast("cpu"):
        assert (x @ x).dtype == torch.float32
