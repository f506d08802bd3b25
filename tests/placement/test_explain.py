import functools
import traceback

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torchmetrics import MeanMetric

from lightning_devguard import explain
from tests.toys import X, Y, loader


def explained(model, action, *args):
    with pytest.raises(Exception) as caught, explain(model) as findings:  # noqa: PT011
        action(*args)
    (finding,) = findings
    assert "".join(traceback.format_exception(caught.value)).count(str(finding)) == 1
    return finding


@pytest.fixture
def model(device):
    return nn.Sequential(nn.Flatten(), nn.Linear(16, 8)).to(device)


@torch.no_grad()
def forgot_the_batch(model, device):
    for images, labels in loader():
        (model(images).argmax(1) == labels).sum()


def forgot_the_labels(model, device):
    correct = 0
    for images, labels in loader():
        images = images.to(device)
        _, predicted = torch.max(model(images), 1)
        correct += (predicted == labels).sum().item()


def threw_the_move_away(model, device):
    for images, _labels in loader():
        images.to(device)
        model(images.view(-1, 16))


def forgot_a_field(model, device):
    batch = {"pixels": X.to(device), "target": Y}
    functional.cross_entropy(input=model(batch["pixels"]), target=batch["target"])


def took_one_branch(model, device, train=False):
    shift = torch.zeros(16)
    if train:
        shift = shift.to(device)
    model(X.to(device) + (shift if not train else 0))


def make_mask(size):
    keep = torch.ones(size, dtype=torch.bool)
    return ~keep


def used_a_helper(model, device):
    model(X.to(device)).masked_fill(make_mask(8), 0)


def accumulated_on_the_cpu(model, device):
    total = torch.zeros(8)
    for images, _ in loader():
        total += model(images.to(device)).sum(0)


def indexed_the_cpu_from_the_device(model, device):
    table = torch.arange(8.0)
    table[model(X.to(device)).argmax(1)]


def stacked_a_list(model, device):
    padding = torch.zeros(8)
    rows = [model(X.to(device))[0], padding]
    torch.stack(rows)


def passed_through_wrappers(model, device):
    def forward(*args, **kwargs):
        return model(*args, **kwargs)

    features = X * 2
    functools.partial(forward)(features)


def closed_over_it(model, device):
    bias = torch.zeros(8)
    return [row + bias for row in model(X.to(device))]


def left_a_metric(model, device):
    mean_loss = MeanMetric()
    mean_loss.update(model(X.to(device)))


def built_a_loss_on_the_cpu(model, device):
    criterion = nn.CrossEntropyLoss(weight=torch.ones(8))
    criterion(model(X.to(device)), Y.to(device))


def gave_double_class_weights(model, device):
    balance = torch.tensor(np.ones(8)).to(device)
    functional.cross_entropy(model(X.to(device)), Y.to(device), weight=balance)


def added_an_array(model, device):
    centre = np.ones(16, dtype="float32")
    X.to(device) - centre


def converted_a_call(model, device):
    torch.cat([model(X.to(device))]).detach().numpy()


def used_an_opaque_call(model, device):
    model(X.to(device)) + functools.partial(torch.ones, 8)()


def called_a_layer_with_hooks(model, device):
    lstm = nn.LSTM(16, 8).to(device)
    lstm.register_forward_hook(lambda *args: None)
    state = torch.zeros(1, 8)
    lstm(X.to(device), (state, state))


def called_it_under_a_mode(model, device):
    labels = Y.float().to(device)
    with torch.device("cpu"):
        functional.cross_entropy(model(X.to(device)), labels)


def raised_it_anew(model, device):
    stray = torch.ones(8)
    try:
        model(X.to(device)) * stray
    except RuntimeError as error:
        raise RuntimeError("Input type (torch.FloatTensor) and weight type (torch.cuda.FloatTensor) differ") from error


def indexed_with_floats(model, device):
    rows = Y.float().to(device)
    model(X.to(device))[rows]


def failed_in_backward(model, device):
    target = torch.ones(128, 8, dtype=torch.float64, device=device)
    functional.smooth_l1_loss(model(X.to(device)), target).backward()
    functional.huber_loss(model(X.to(device)), target).backward()


SHAPES = {
    forgot_the_batch: ("images", "images = images.to(device)"),
    forgot_the_labels: ("labels", "labels = labels.to(device)"),
    threw_the_move_away: ("images", "assign the result"),
    forgot_a_field: ('batch["target"]', ".to(device)"),
    took_one_branch: ("shift", "device=device"),
    used_a_helper: ("keep", "device=device"),
    accumulated_on_the_cpu: ("total", "device=device"),
    indexed_the_cpu_from_the_device: ("table", "device=device"),
    stacked_a_list: ("padding", "device=device"),
    passed_through_wrappers: ("X", ".to(device)"),
    closed_over_it: ("bias", "device=device"),
    left_a_metric: ("mean_loss", ".to(device)"),
    built_a_loss_on_the_cpu: ("criterion", ".to(device)"),
    gave_double_class_weights: ("balance", ".float()"),
    added_an_array: ("centre", "torch.as_tensor"),
    converted_a_call: ("torch.cat([model(X.to(device))])", ".cpu()"),
    used_an_opaque_call: ("functools.partial(torch.ones, 8)()", ".to(device)"),
    called_a_layer_with_hooks: ("state", "device=device"),
    called_it_under_a_mode: ("labels", ".long()"),
    raised_it_anew: ("stray", "device=device"),
    indexed_with_floats: ("rows", ".long()"),
    failed_in_backward: ("target", ".float()"),
}


@pytest.mark.parametrize("action", SHAPES, ids=lambda action: action.__name__)
def test_the_culprit_is_found_in_any_shape_of_code(action, model, device):
    if action is failed_in_backward and torch.__version__ >= "2.16":
        pytest.skip("this torch accepts a float64 target")
    finding = explained(model, action, model, device)
    path, fix = SHAPES[action]
    assert finding.path == path
    assert fix in finding.fix


def test_the_whole_message(model, device):
    finding = explained(model, forgot_the_batch, model, device)
    line = forgot_the_batch.__wrapped__.__code__.co_firstlineno + 3
    assert str(finding) == (
        f"images is on cpu, but 1.weight is on {device}.\n"
        f"  at test_explain.py:{line}   (model(images).argmax(1) == labels).sum()\n"
        "  Fix: move it first: images = images.to(device)."
    )


def test_a_functions_input_keeps_its_own_name(model):
    def accuracy(images, labels):
        return (model(images).argmax(1) == labels).float().mean()

    assert explained(model, accuracy, X, Y).path == "images"


def scaled_rows():
    scale = torch.ones(8)
    return sum(row * scale for row in NET(ROWS))  # noqa: F821


def test_a_fix_takes_the_device_from_a_global_and_not_from_a_comprehensions_variable(model, device, monkeypatch):
    monkeypatch.setitem(globals(), "NET", model)
    monkeypatch.setitem(globals(), "ROWS", X.to(device))
    assert explained(model, scaled_rows).fix == "create it with device=ROWS.device."


def test_without_source(model, device):
    namespace = {"torch": torch}
    exec("def step(model, x):\n    noise = torch.randn(8)\n    return model(x) + noise * 2", namespace)
    finding = explained(model, namespace["step"], model, X.to(device))
    assert finding.path == "noise"
    assert finding.message.endswith("\n  at <string>:3")
    assert finding.fix == "move it first: noise = noise.to(x.device)."


def test_at_the_top_of_a_script(model):
    script = "with explain(model) as findings:\n    for photos, _ in loader():\n        model(photos)"
    namespace = {"explain": explain, "model": model, "loader": loader, "__name__": "__main__"}
    with pytest.raises(RuntimeError, match="photos is on cpu"):
        exec(script, namespace)


def test_a_model_that_was_not_moved(device):
    model = nn.Linear(16, 8)
    finding = explained(model, model, X.to(device))
    assert finding.path == "weight"
    assert "model.to(device)" in finding.fix


def test_a_double_model_on_the_cpu():
    model = nn.Linear(16, 8).double()
    finding = explained(model, lambda: model(X))
    assert finding.path == "weight"
    assert "call .double() on the inputs" in finding.fix


def test_a_compiled_model():
    model = nn.Conv1d(128, 8, 1)
    wide = X.double()
    finding = explained(model, lambda: torch.compile(model, backend="eager")(wide))
    assert finding.path == "wide"


def test_nested_blocks_explain_once(model):
    def inner():
        with explain(model):
            model(X)

    assert explained(model, inner).path == "X"


def test_an_exception_without_notes_carries_it_in_its_message(model):
    class OldError(RuntimeError):  # as every exception is on Python 3.10
        add_note = property()

    def step():
        try:
            model(X)
        except RuntimeError as error:
            raise OldError(*error.args) from error

    with pytest.raises(OldError) as caught, explain(model):
        step()
    assert "DeviceGuard: X is on cpu" in str(caught.value)


def raise_about_a_device(model, device):
    spare = torch.ones(3)
    raise RuntimeError(f"the device is busy with {len(spare)} float jobs")


UNRELATED = {
    "shape": lambda model, device: model(X.to(device)[:, :5]),
    "shape beside a CPU scalar": lambda model, device: X.to(device) * torch.tensor(2.0) + X.to(device)[:3],
    "shape beside float64": lambda model, device: X.double() + X[:3],
    "label count": lambda model, device: functional.cross_entropy(X, Y[:3]),
    "index range": lambda model, device: X[Y + 1000],
    "mask shape": lambda model, device: X[Y[:3] > 1],
    "index count": lambda model, device: Y[X.topk(1).indices, Y],
    "unhashable array": lambda model, device: {X.numpy()},
    "argument type": lambda model, device: torch.cat(X, "0"),
    "grad in numpy": lambda model, device: nn.Linear(16, 1)(X).numpy(),
    "key": lambda model, device: {}["cuda"],
    "user's own": raise_about_a_device,
}


@pytest.mark.parametrize("name", UNRELATED)
def test_unrelated_errors_pass_untouched(name, model, device):
    with pytest.raises(Exception) as plain:  # noqa: PT011
        UNRELATED[name](model, device)
    with pytest.raises(plain.type) as caught, explain(model) as findings:
        UNRELATED[name](model, device)
    assert findings == []
    assert traceback.format_exception_only(caught.value) == traceback.format_exception_only(plain.value)


def test_it_needs_a_model():
    with pytest.raises(TypeError, match=r"expected `model` to be a torch\.nn\.Module, but got dict"), explain({}):
        pass
