import functools
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from lightning_devguard import DeviceGuard, check_inputs, latest_checkpoint
from lightning_devguard.files.manifest import MANIFEST_KEY, CheckpointError, Manifest
from lightning_devguard.files.read import read_metadata
from lightning_devguard.state import tree
from lightning_devguard.state.input_statistics import CHANNELS, UNIT_RANGE, InputStatistics, measure
from tests.toys import Classifier, X, Y, loader, make_trainer, problems

MEAN, STD = torch.tensor([0.485, 0.456, 0.406])[:, None, None], torch.tensor([0.229, 0.224, 0.225])[:, None, None]


def photos(count, seed=0, cast=(0.0, 0.0, 0.0)):
    """uint8 images, each with its own exposure, contrast and colour: some are flat, dark or burnt out."""
    generator = torch.Generator().manual_seed(seed)
    scene = nn.functional.interpolate(torch.randn(count, 1, 4, 5, generator=generator), (16, 20), mode="bilinear")
    exposure, contrast = torch.rand(2, count, 1, 1, 1, generator=generator)
    colour = 0.04 * torch.randn(count, 3, 1, 1, generator=generator) + torch.tensor(cast)[:, None, None]
    grain = 0.02 * torch.randn(count, 3, 16, 20, generator=generator)
    return ((0.15 + 0.7 * exposure + 0.4 * contrast * scene + colour + grain).clamp(0, 1) * 255).byte()


def normalise(images):
    return (images - MEAN) / STD


def batches(*tensors, size=32):
    return list(zip(*(tensor.split(size) for tensor in tensors), strict=True))


def gather(*loaders, call=lambda batch: (batch[0],), layer=""):
    statistics = InputStatistics()
    for index, data in enumerate(loaders):
        for batch in data:
            statistics.add_batch(batch, index)
            if call:
                arguments = call(batch)
                statistics.add_call(layer, *(((), arguments) if isinstance(arguments, dict) else (arguments, {})))
    return statistics.summary()


def validated_on(*loaders, contents=None, **options):
    manifest = Manifest("run", 0, 0, 0, "Net", "cpu", "32-true", 1, {}, inputs=gather(*loaders, **options))
    torch.save({"state_dict": {}, MANIFEST_KEY: manifest.to_dict(), **(contents or {})}, "model.ckpt")
    return "model.ckpt"


def kinds(path, inputs):
    return [finding.kind for finding in problems(check_inputs(path, inputs))]


PIXELS, LABELS = photos(128), torch.arange(128) % 4
PHOTO = PIXELS[PIXELS.float().flatten(1).std(1).argmax()]
PREPARE = {
    "bytes": lambda pixels: pixels,
    "255": lambda pixels: pixels.float(),
    "unit": lambda pixels: pixels / 255,
    "imagenet": lambda pixels: normalise(pixels / 255),
    "symmetric": lambda pixels: pixels / 127.5 - 1,
}
SOURCES = {
    **{name: lambda seed, prepare=prepare: prepare(photos(128, seed)) for name, prepare in PREPARE.items()},
    "table": lambda seed: torch.randn(128, 6) * torch.logspace(-2, 4, 6) + 100,
    "skewed table": lambda seed: torch.cat([torch.randn(128, 4).exp(), (torch.rand(128, 8) < 0.02).float()], 1),
    "series": lambda seed: torch.randn(128, 30, 3).cumsum(1),
    "ids": lambda seed: torch.randint(5000, (128, 12)),
}


@pytest.mark.parametrize("source", SOURCES)
def test_every_validation_sample_and_nearly_every_fresh_one_passes(source, monkeypatch):
    monkeypatch.setattr("lightning_devguard.tools.inputs.check.read_metadata", functools.cache(read_metadata))
    seen, fresh = SOURCES[source](0), SOURCES[source](1)
    seen = seen[seen.float().flatten(1).mean(1).argsort()]
    path = validated_on(batches(seen, LABELS), contents={"state_dict": {"embed.weight": torch.zeros(5000, 2)}})
    assert [kinds(path, inputs) for inputs in (*seen, *seen.split(16), seen, fresh)] == [[]] * 138
    assert sum(bool(kinds(path, sample)) for sample in fresh[:64]) <= 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("source", ["imagenet", "table"])
def test_float32_is_right_after_any_true_precision(source, dtype):
    seen = SOURCES[source](0)
    path = validated_on(batches(seen.to(dtype), LABELS))
    assert not any(kinds(path, inputs) for inputs in (*seen[:24], seen, seen.to(dtype)))


@pytest.mark.parametrize(
    ("validated", "inputs", "kind", "fix"),
    [
        ("unit", PHOTO.float(), "input-scale", "divide it by 255."),
        ("unit", PHOTO / 255 / 255, "input-scale", "once only"),
        ("255", PHOTO / 255, "input-scale", "multiply it by 255"),
        ("imagenet", PHOTO.float(), "input-scale", "divide it by 255, then normalise"),
        ("imagenet", normalise(PHOTO.float()), "input-scale", "divide it by 255 first"),
        ("imagenet", PHOTO / 255, "input-normalisation", "(x - mean) / std"),
        ("symmetric", PHOTO / 255, "input-normalisation", "(x - mean) / std"),
        ("imagenet", normalise(normalise(PHOTO / 255)), "input-normalisation", "once only"),
        ("unit", normalise(PHOTO / 255), "input-normalisation", "leave out"),
        ("unit", PHOTO / 255 + 2, "input-shift", "training data"),
        ("unit", PHOTO.permute(1, 2, 0) / 255, "input-axes", ".permute(2, 0, 1)"),
        ("unit", PIXELS.permute(0, 2, 3, 1) / 255, "input-axes", ".permute(0, 3, 1, 2)"),
        ("unit", PHOTO.numpy() / 255, "input-dtype", "torch.float32"),
        ("bytes", PHOTO.float(), "input-dtype", "torch.uint8"),
        ("unit", PHOTO[:1] / 255, "input-shape", "same channels"),
        ("unit", PHOTO[:, :8] / 255, "input-shape", "resize"),
        ("unit", PHOTO.flatten() / 255, "input-shape", "reshape"),
        ("unit", (PHOTO / 255).where(PHOTO.max() != PHOTO, torch.nan), "input-not-finite", "missing values"),
    ],
)
@pytest.mark.parametrize("call", [lambda batch: (batch[0],), None], ids=["forward", "batch only"])
def test_each_mistake_is_one_warning_with_its_fix(validated, inputs, kind, fix, call):
    (finding,) = check_inputs(validated_on(batches(PREPARE[validated](PIXELS), LABELS), call=call), inputs)
    assert (finding.severity, finding.kind, finding.path) == ("warning", kind, "inputs")
    assert fix in finding.fix


def test_a_hand_loaded_image_gets_every_step_that_it_lacks():
    class Image:
        def __init__(self, array):
            self.array, self.__array_interface__ = array, array.__array_interface__

    path = validated_on(batches(PIXELS / 255, LABELS))
    findings = check_inputs(path, Image(PHOTO.permute(1, 2, 0).contiguous().numpy()))
    assert [finding.kind for finding in findings] == ["input-axes", "input-dtype", "input-scale"]
    assert findings[0].message == (
        "inputs has shape [16, 20, 3], but in validation the input of forward() had shape [batch, 3, 16, 20]."
    )


def test_swapped_channels_show_when_the_data_has_a_colour():
    warm = photos(128, cast=(0.15, 0, -0.15)) / 255
    path = validated_on(batches(warm, LABELS))
    assert kinds(path, warm.numpy()[:, ::-1]) == ["input-channels"]
    assert sum(kinds(path, image.flip(0)) == ["input-channels"] for image in warm[:20]) >= 15
    assert kinds(validated_on(batches(PIXELS / 255, LABELS)), PIXELS.flip(1) / 255) == []


def test_containers_like_the_batch_or_like_the_arguments():
    data = [{"label": y, "image": x, "name": ["a"] * 32} for x, y in batches(PIXELS / 255, LABELS)]
    path = validated_on(data, call=lambda batch: (batch["image"],))
    for wrap, where in [
        (lambda x: (x,), "inputs[0]"),
        (lambda x: (x, 3), "inputs[0]"),
        (lambda x: (x[None], LABELS[:1]), "inputs[0]"),
        (lambda x: [PHOTO / 255, x], "inputs[1]"),
        (lambda x: {"x": x}, 'inputs["x"]'),
        (lambda x: {"image": x, "label": LABELS[0], "name": "a", "box": torch.ones(2, 4)}, 'inputs["image"]'),
        (lambda x: SimpleNamespace(image=x), "inputs.image"),
        (lambda x: x.tolist(), "inputs"),
    ]:
        assert check_inputs(path, wrap(PHOTO / 255)) == []
        assert [(f.kind, f.path) for f in check_inputs(path, wrap(PHOTO.float()))] == [("input-scale", where)]


def test_forward_needs_what_the_step_gave_it():
    path = validated_on(batches(PIXELS, LABELS), call=lambda batch: (batch[0] / 255,))
    assert kinds(path, PHOTO / 255) == kinds(path, (PHOTO / 255, LABELS[0])) == []
    assert kinds(path, PHOTO) == kinds(path, (PHOTO,)) == ["input-dtype", "input-scale"]
    (note,) = check_inputs(path, (PHOTO, LABELS[0]))
    assert (note.severity, note.kind) == ("note", "input-prepared-in-step")


def test_the_batch_or_the_childs_input_will_do_when_the_step_skips_forward():
    path = validated_on(batches(PIXELS, LABELS), call=lambda batch: (batch[0] / 255,), layer="backbone")
    assert kinds(path, PHOTO) == kinds(path, PHOTO / 255) == []
    (finding,) = check_inputs(path, PHOTO.float())
    assert finding.kind == "input-scale"
    assert "the input of backbone" in finding.message


def test_a_grey_image_is_not_taken_for_the_segmentation_mask():
    path = validated_on(batches(PIXELS / 255, torch.randint(3, (128, 16, 20))), call=None)
    assert kinds(path, PHOTO[:1] / 255) == ["input-shape"]


def test_inputs_may_be_like_any_one_loader():
    path = validated_on(batches(PIXELS / 255, LABELS), batches(X, Y))
    assert kinds(path, PHOTO / 255) == kinds(path, X[0]) == []
    assert kinds(path, PHOTO.float()) == ["input-scale"]
    assert kinds(path, X[0] + 50) == ["input-shift"]


def test_token_ids():
    data = [{"ids": torch.randint(50, (8, n)), "mask": torch.ones(8, n).long(), "y": LABELS[:8]} for n in (5, 9, 7)]
    state = {"embed.weight": torch.zeros(100, 4), "head.weight": torch.zeros(500, 4), "head.bias": torch.zeros(500)}
    path = validated_on(data, call=lambda b: {"ids": b["ids"], "mask": b["mask"]}, contents={"state_dict": state})
    assert kinds(path, {"ids": [99] * 40, "mask": [1] * 39 + [0]}) == kinds(path, torch.tensor([[3, 4]]).int()) == []
    assert kinds(path, {"ids": [3, 100]}) == kinds(path, torch.tensor([-1, 3])) == ["input-ids"]
    assert kinds(path, {"ids": torch.tensor([3.0, 4.0])}) == ["input-dtype"]


def test_time_first_sequences_of_varying_length():
    data = [(torch.randn(length, 32, 4), LABELS[:32]) for length in (5, 9, 7)]
    path = validated_on(data)
    assert kinds(path, data[0][0][:, 0]) == kinds(path, torch.randn(20, 1, 4)) == []
    assert "[any, batch, 4]" in check_inputs(path, torch.randn(20, 1, 6))[0].message


def test_missing_values_are_fine_where_validation_had_them():
    holes = X.where(torch.rand_like(X) > 0.1, torch.nan)
    path = validated_on(batches(holes, Y))
    assert not any(kinds(path, row) for row in holes[:16])


@pytest.mark.parametrize("seed", range(4))
def test_a_scaler_refitted_on_other_data(seed):
    """Every column of the refitted rows has the mean and deviation that validation had; the right rows do not."""
    generator = torch.Generator().manual_seed(seed)
    y = torch.arange(512) % 8
    x = 2 * torch.randn(8, 16, generator=generator)[y] + torch.randn(512, 16, generator=generator)
    path = validated_on(batches((x - x.mean(0)) / x.std(0), y))
    new = x[y < 2]
    right, refitted = (new - x.mean(0)) / x.std(0), (new - new.mean(0)) / new.std(0)
    assert not any(kinds(path, rows) for rows in (right, *right.split(32), right[::2], *right[:16]))
    (finding,) = check_inputs(path, (refitted, y[y < 2]))
    assert (finding.kind, finding.path) == ("input-shift", "inputs[0]")
    assert "not refitted" in finding.fix
    assert kinds(path, x) == ["input-shift"]
    like_training = x[:128]
    assert kinds(path, (like_training - like_training.mean(0)) / like_training.std(0)) == []


def test_a_file_without_statistics_is_no_all_clear():
    trainer = make_trainer(limit_train_batches=1)
    trainer.fit(Classifier(), loader(), loader())
    trainer.save_checkpoint("stock.ckpt")
    for path, reason in [("stock.ckpt", "did not write it"), (validated_on([]), "no validation batch")]:
        (finding,) = check_inputs(path, X)
        assert (finding.severity, finding.kind) == ("warning", "inputs-unchecked")
        assert reason in finding.message


class CreatesFile:
    def __reduce__(self):
        return open, ("created", "w")


def test_nothing_in_the_file_runs(tmp_path):
    path = validated_on(batches(X, Y), contents={"hyper_parameters": {"config": SimpleNamespace(a=CreatesFile())}})
    assert kinds(path, X.double()) == ["input-dtype"]
    assert not (tmp_path / "created").exists()


def test_bad_arguments():
    path = validated_on(batches(X, Y))
    for inputs in ("cat.jpg", None, [], {"text": "a"}, torch.empty(0, 16)):
        with pytest.raises(TypeError, match="no values to check"):
            check_inputs(path, inputs)
    with pytest.raises(CheckpointError, match=r"absent\.ckpt"):
        check_inputs("absent.ckpt", X)


@pytest.mark.parametrize("count", [1, 2, 15, 16, 200])
@pytest.mark.parametrize("copies", [1, 70])
def test_the_summary_holds_no_value_of_any_sample(count, copies):
    rows = torch.randn(count, 5)
    rows[0] *= 10
    numbers = [leaf for _, leaf in tree.walk(gather(batches(rows.repeat(copies, 1))), "").leaves if type(leaf) is float]
    near = (rows[..., None] / torch.tensor(numbers) - 1).abs().amin(-1) < 1e-4
    assert near.sum(1).max() <= 1
    assert count >= 16 or len(numbers) <= 10


def test_a_tiny_validation_set_still_shows_gross_mistakes():
    path = validated_on(batches(PIXELS[:2] / 255, LABELS[:2]))
    assert not any(kinds(path, image / 255) for image in PIXELS[:16])
    assert kinds(path, PHOTO.float()) == ["input-scale"]


def test_a_long_validation_keeps_its_rarest_sample_in_bounds():
    rows = torch.randn(20_000, 4)
    rows[12_345] = 300
    path = validated_on(batches(rows, size=1000))
    assert kinds(path, rows[12_345]) == kinds(path, rows[:64]) == []
    assert kinds(path, rows[:64] + 5) == ["input-shift"]


def test_the_summary_is_bounded_and_skips_what_has_no_statistics():
    odd = [torch.eye(3).to_sparse(), torch.ones(2, 2) * 1j, torch.empty(0, 3), torch.tensor(1.0), np.ones(3), "text"]
    assert gather([odd], call=None) == {}
    summary = gather([[torch.randn(32, 5000) for _ in range(100)]], call=None)
    assert len(tree.walk(summary, "").leaves) < 1000


def test_gathering_on_a_device_changes_nothing(device):
    data = batches(X.to(device), Y.to(device))
    before = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].copy()
    with torch.inference_mode():
        path = validated_on(data)
    assert torch.equal(before[0], torch.get_rng_state())
    assert before[1] == random.getstate()
    assert np.array_equal(before[2], np.random.get_state()[1])
    assert torch.equal(torch.cat([x.cpu() for x, _ in data]), X)
    assert kinds(path, data[0]) == []
    assert kinds(path, data[0][0] * 40) == ["input-shift"]


@pytest.mark.parametrize("piece_size", [7, 100, 2**20])
@pytest.mark.parametrize(("shape", "axis"), [((5, 3, 9, 11), 1), ((2, 9, 11, 3), 3), ((40, 5), 1), ((2, 301), None)])
def test_measures_do_not_depend_on_the_size_of_the_pieces(monkeypatch, piece_size, shape, axis):
    monkeypatch.setattr("lightning_devguard.state.input_statistics._PIECE_SIZE", piece_size)
    samples = torch.randn(shape) + torch.linspace(0, 50, shape[-1])
    samples.view(-1)[:2] = torch.tensor([torch.nan, torch.inf])
    before = samples.clone()
    rows = measure(samples, axis)
    torch.testing.assert_close(samples, before, rtol=0, atol=0, equal_nan=True)
    clean = samples.nan_to_num(0.0, 0.0, 0.0)
    flat = clean.flatten(1)
    expected = torch.stack([flat.amin(1), flat.amax(1), flat.mean(1), flat.std(1, correction=0)], 1)
    torch.testing.assert_close(rows[:, :UNIT_RANGE], expected, rtol=1e-5, atol=1e-4)
    if axis is not None:
        channels = clean.movedim(axis, 1).reshape(len(clean), shape[axis], -1).mean(2)
        torch.testing.assert_close(rows[:, CHANNELS:], channels, rtol=1e-5, atol=1e-4)


def test_gathering_reads_no_value_before_the_summary(monkeypatch):
    for name in ("item", "tolist", "numpy", "cpu", "__bool__", "__float__", "__int__", "nonzero"):
        monkeypatch.setattr(torch.Tensor, name, lambda *_: pytest.fail("this would wait for the device"))
    statistics = InputStatistics()
    for batch in batches(torch.randn(5000, 4), size=500):
        statistics.add_batch(batch, 0)
    monkeypatch.undo()
    assert statistics.summary()["fields"][0]["samples"] == 5000


@pytest.mark.parametrize("precision", ["32-true", "bf16-true", "64-true"])
def test_through_a_guarded_fit(precision):
    class Scales(Classifier):
        def __init__(self):
            super().__init__()
            self.head = nn.Sequential(nn.Flatten(), nn.Linear(PHOTO.numel(), 8))

        def training_step(self, batch, batch_idx):
            return nn.functional.cross_entropy(self(batch[0].to(self.dtype) / 255), batch[1])

        validation_step = training_step

    trainer = make_trainer(DeviceGuard("portable", parity_batches=0), precision=precision, limit_train_batches=1)
    trainer.fit(Scales(), loader(PIXELS, LABELS), loader(PIXELS, LABELS))
    path = latest_checkpoint("portable")
    assert not any(check_inputs(path, images / 255) for images in (PIXELS, *PIXELS[-8:]))
    assert kinds(path, PHOTO.float()) == ["input-scale"]
