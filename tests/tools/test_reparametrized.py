import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

from lightning_devguard import load_model
from lightning_devguard.files.manifest import CheckpointError
from tests.files.samples import assert_same_state, saved

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
X = torch.randn(2, 4, 4, generator=torch.Generator().manual_seed(0))
LAYERS = {
    "linear": lambda: nn.Linear(4, 4),
    "conv": lambda: nn.Conv1d(4, 6, 3),
    "transposed": lambda: nn.ConvTranspose1d(4, 4, 3),
}
EXACT = {
    "weight norm, hook": nn.utils.weight_norm,
    "weight norm": parametrizations.weight_norm,
    "weight norm, whole": lambda layer: nn.utils.weight_norm(layer, dim=None),
    "weight norm, dim 1": lambda layer: parametrizations.weight_norm(layer, dim=1),
    "spectral norm, hook": nn.utils.spectral_norm,
    "spectral norm": parametrizations.spectral_norm,
    "spectral norm, dim 1": lambda layer: parametrizations.spectral_norm(layer, dim=1),
    "pruning": lambda layer: prune.l1_unstructured(prune.random_unstructured(layer, "bias", 1), "weight", 0.5),
}


def trained(change, layer="linear"):
    model = nn.Sequential(change(LAYERS[layer]()))
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for _ in range(3):
        optimizer.zero_grad()
        (model(X) - 1).square().mean().backward()
        optimizer.step()
    return model.eval()


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("name", EXACT)
def test_a_plain_model_gets_the_effective_weights(name, layer, capsys):
    source = trained(EXACT[name], layer)
    path = saved(nn.DataParallel(source).state_dict())
    assert torch.equal(load_model(nn.Sequential(LAYERS[layer]()), path)(X), source.cpu()(X))
    assert f"under {name.partition(',')[0]}, so the model got the effective weights" in capsys.readouterr().err
    assert torch.equal(load_model(trained(EXACT[name], layer), path)(X), source(X))
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("kind", ["weight norm", "spectral norm"])
@pytest.mark.parametrize("order", [1, -1], ids=["to hook", "from hook"])
def test_either_api_loads_into_the_other(kind, order):
    source, target = (trained(EXACT[name]) for name in (kind, f"{kind}, hook")[::order])
    assert torch.equal(load_model(target, saved(source.state_dict()))(X), source(X))


def squashed(layer):
    return parametrize.register_parametrization(layer, "weight", nn.Tanh())


@pytest.mark.parametrize(
    ("in_file", "in_model", "words"),
    [
        (squashed, None, "saved under a parametrization, but.*\n.*register_parametrization"),
        (parametrizations.orthogonal, None, "saved under a parametrization"),
        (lambda layer: squashed(parametrizations.spectral_norm(layer)), None, "saved under a parametrization"),
        (lambda layer: prune.identity(nn.utils.weight_norm(layer), "weight_v"), None, "one part of a weight"),
        (None, parametrizations.spectral_norm, "apply spectral norm afterwards"),
        (None, nn.utils.weight_norm, "apply weight norm afterwards"),
        (None, EXACT["pruning"], "apply pruning afterwards"),
        (None, squashed, "apply a parametrization afterwards"),
        (nn.utils.spectral_norm, parametrizations.weight_norm, "spectral_norm, in place of weight norm"),
    ],
)
def test_anything_else_is_named_and_no_renaming_is_hinted(in_file, in_model, words):
    source, target = (
        nn.Sequential(change(nn.Linear(4, 4)) if change else nn.Linear(4, 4)) for change in (in_file, in_model)
    )
    before = {key: value.clone() for key, value in target.state_dict().items()}
    with pytest.raises(CheckpointError, match=words) as caught:
        load_model(target, saved(source.state_dict()))
    assert "likely" not in str(caught.value)
    assert "ignore" not in str(caught.value)
    assert_same_state(target.state_dict(), before)


def test_keys_that_only_look_reparametrized_load_as_they_are():
    def make():
        return nn.ParameterDict(
            {name: torch.randn(3, width) for name, width in (("w_g", 1), ("w_v", 3), ("x_orig", 1))}
        )

    source = make()
    assert_same_state(load_model(make(), saved(source.state_dict())).state_dict(), source.state_dict())


@pytest.mark.parametrize(
    ("in_file", "in_model"),
    [(["norm.running_var"], ["norm.running_mean"]), (["a.weight", "b.weight"], ["c.weight", "d.weight"])],
)
def test_a_guess_between_tensors_of_one_shape_is_no_hint(in_file, in_model):
    model = nn.Module()
    for key in in_model:
        model.add_module(key.partition(".")[0], nn.ParameterDict({key.partition(".")[2]: torch.ones(3)}))
    with pytest.raises(CheckpointError, match="does not fit") as caught:
        load_model(model, saved(dict.fromkeys(in_file, torch.ones(3))))
    assert "likely" not in str(caught.value)
