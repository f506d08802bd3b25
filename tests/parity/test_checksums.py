import math

import pytest
import torch
from torch.overrides import TorchFunctionMode

from lightning_devguard.state.checksums import changed_keys, digests


def assorted():
    return {
        "large": torch.randn(40, 100),
        "transposed": torch.randn(50, 60).T,
        "slice": torch.randn(3000)[1:],
        "half": torch.randn(3001).bfloat16(),
        "double": torch.randn(700).double(),
        "scalar": torch.tensor(3),
        "mask": torch.rand(7) > 0.5,
        "empty": torch.ones(0, 3),
    }


def test_a_digest_is_the_same_on_any_device_and_in_any_company(device):
    tensors = assorted()
    together = digests({key: tensor.to(device) for key, tensor in tensors.items()})
    for key, tensor in tensors.items():
        assert together[key].same(digests({key: tensor})[key])
        assert together[key].matches(tensor)
    assert together["large"].norm == pytest.approx(float(tensors["large"].norm()), rel=1e-5)
    assert together["double"].matches_when_rounded(tensors["double"].float())


@pytest.mark.parametrize("key", [key for key in assorted() if key != "empty"])
@pytest.mark.parametrize("end", [0, -1])
def test_one_changed_value_changes_its_own_digest_only(key, end):
    tensors = assorted()
    before, at = digests(tensors), (end,) * tensors[key].dim()
    tensors[key][at] = not tensors[key][at]
    assert changed_keys(before, digests(tensors)) == [key]


def test_only_a_true_infinity_gives_an_infinite_norm():
    found = digests({"huge": torch.full((4,), 3e38), "infinite": torch.tensor([math.inf])})
    assert [math.isfinite(digest.norm) for digest in found.values()] == [True, False]


def test_the_waits_for_the_device_do_not_grow_with_the_model(device):
    class Waits(TorchFunctionMode):
        count = 0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            self.count += func.__name__ in ("cpu", "item", "tolist", "__float__", "__bool__") and not args[0].is_cpu
            return func(*args, **(kwargs or {}))

    tensors = {str(index): torch.randn(2000, device=device) for index in range(50)}
    with Waits() as waits:
        digests(tensors)
    assert waits.count == 2
