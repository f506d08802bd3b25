import pytest
import torch
from torch.overrides import TorchFunctionMode

from lightning_devguard.state.checksums import WeightSnapshot, _column_sums, swapped_keys
from lightning_devguard.state.sketches import PIECE, Sketcher, distance, pieces


def assorted():
    return {
        "large": torch.randn(400, 100),
        "several pieces": torch.randn(3, PIECE // 2 + 1),
        "transposed": torch.randn(150, 160).T,
        "slice": torch.randn(30000)[1:],
        "half": torch.randn(30001).bfloat16(),
        "double": torch.randn(700).double(),
        "scalar": torch.tensor(3),
        "mask": torch.rand(7) > 0.5,
        "empty": torch.ones(0, 3),
    }


def checksums(tensors):
    return WeightSnapshot(tensors, exact=True).checksums()


def test_a_checksum_is_the_same_on_any_device_in_any_layout_and_company(device):
    tensors = assorted()
    together = checksums({key: tensor.to(device) for key, tensor in tensors.items()})
    for key, tensor in tensors.items():
        assert together[key] == checksums({key: tensor.contiguous()})[key]
        assert together[key].matches(tensor)
    assert together["half"].matches(tensors["half"].float())
    assert not together["half"].matches(tensors["half"].float() * (1 + 1e-6))


@pytest.mark.parametrize("key", [key for key in assorted() if key != "empty"])
@pytest.mark.parametrize("end", [0, -1])
def test_one_changed_value_changes_its_own_checksum_only(key, end):
    tensors = assorted()
    before, at = checksums(tensors), (end,) * tensors[key].dim()
    tensors[key][at] = not tensors[key][at]
    assert [name for name, after in checksums(tensors).items() if after != before[name]] == [key]


def test_the_waits_for_the_device_do_not_grow_with_the_model(device):
    class Waits(TorchFunctionMode):
        count = 0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            self.count += func.__name__ in ("cpu", "item", "tolist", "__float__", "__bool__") and not args[0].is_cpu
            return func(*args, **(kwargs or {}))

    tensors = {str(index): torch.randn(20_000, device=device) for index in range(50)}
    checksums(tensors)  # the first time, the device's sums are tested
    with Waits() as waits:
        checksums(tensors)
    assert waits.count == 2


def test_a_swap_is_told_from_a_change_that_stays():
    before = {name: torch.randn(200, 100) for name in ("swapped", "interpolated", "pruned", "same")}
    during = {name: tensor if name == "same" else tensor / 2 for name, tensor in before.items()}
    after = before | {"interpolated": before["interpolated"] * (1 + 1e-7), "pruned": during["pruned"]}
    assert swapped_keys(*map(WeightSnapshot, (before, during, after))) == ["swapped", "interpolated"]


def sketch(*tensors):
    sketcher = Sketcher(1)
    for tensor in tensors:
        sketcher.add("", tensor)
    return sketcher.sketches()[""]


@pytest.mark.parametrize("shape", [(5,), (40, 30), (64, 1021), (1, 3, 700, 700)], ids=str)
@pytest.mark.parametrize("offset", [0, -60])
def test_a_sketch_estimates_the_relative_error(shape, offset, device):
    a = torch.randn(shape) + offset
    b = a + 0.01 * torch.randn(shape)
    assert distance(sketch(a.to(device)), sketch(b)) == pytest.approx(float((a - b).norm() / a.norm()), rel=0.15)


def test_every_element_of_every_tensor_counts():
    tensors = [torch.ones(2 * PIECE + 5), *(torch.ones(10) for _ in range(1000))]
    before = sketch(*tensors)
    for index, at in ((0, 0), (0, PIECE + 17), (0, -1), (700, 3)):
        tensors[index][at] += 10
        assert distance(before, sketch(*tensors)) > 1e-3
        tensors[index][at] -= 10


def test_masks_compare_equal_in_every_precision_and_hide_nothing():
    def masked(scores, value):
        return sketch(torch.cat([scores, torch.full((3,), value, dtype=scores.dtype)]))

    scores = torch.randn(50).half()
    lowest = masked(scores.float(), torch.finfo(torch.float32).min)
    assert distance(lowest, masked(scores, torch.finfo(torch.float16).min)) == 0
    assert distance(lowest, masked(scores, -torch.inf)) == 0
    assert distance(lowest, masked(2 * scores, -torch.inf)) == pytest.approx(0.5)
    assert [masked(scores, value).non_finite for value in (-torch.inf, torch.inf, torch.nan)] == [False, True, True]


def test_pieces_are_bounded_and_in_order():
    tensor = torch.arange(2 * 3 * 600_000).view(2, 600_000, 3).transpose(1, 2)
    assert max(map(len, pieces(tensor))) <= PIECE
    assert torch.equal(torch.cat(list(pieces(tensor))), tensor.flatten())


def test_the_sums_of_a_channels_last_weight_keep_no_copy_of_it_alive():
    weight = torch.randn(256, 256, 3, 3).to(memory_format=torch.channels_last)
    held = sum(part.untyped_storage().nbytes() for part in _column_sums(weight))
    assert held < weight.nbytes / 100
