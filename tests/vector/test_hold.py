"""Make a test vector and hold models against it, without a Trainer or a worker."""

import collections
import copy
import dataclasses
import hashlib
import json
import re

import pytest
import torch
from torch import nn
from torch.nn import functional

from lightning_devguard.vector import inputs, numbers
from lightning_devguard.vector.calls import CallCollector
from lightning_devguard.vector.format import VectorError, from_plain, to_plain
from lightning_devguard.vector.hold import hold
from lightning_devguard.vector.make import make_test_vector


def stored_vector(model, step):
    model = copy.deepcopy(model).eval()
    collector = CallCollector(model, keep_text=False)
    with torch.no_grad():
        with collector.watching():
            step(model)
        return json.loads(json.dumps(to_plain(make_test_vector(model, collector))))


def held(model, stored):
    with torch.no_grad():
        return hold(copy.deepcopy(model), from_plain(stored))


def errors(outcome):
    return [(error.kind, error.path) for error in outcome.errors]


class Images(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = 2.0
        self.net = nn.Sequential(
            nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(), nn.Flatten(), nn.Linear(256, 5)
        )

    def forward(self, x):
        return self.net(x * self.scale)


@pytest.fixture(scope="module")
def images():
    torch.manual_seed(0)
    model = Images().eval()
    return model, stored_vector(model, lambda model: model.forward(torch.rand(2, 3, 8, 8)))


@pytest.mark.parametrize(
    ("edit", "expected", "says"),
    [
        (lambda m: m.net.__setitem__(2, nn.GELU()), ("code-changed", "net.2"), "it was ReLU and is now GELU"),
        (lambda m: setattr(m.net[1], "eps", 1e-2), ("code-changed", "net.1"), "eps=1e-05"),
        (lambda m: setattr(m, "scale", 1.0), ("code-changed", "net.0"), "the code that leads to it"),
        (lambda m: m.net.append(nn.Softmax(1)), ("code-changed", "net"), "The code has changed"),
        (lambda m: m.net.append(nn.Flatten(0)), ("code-changed", "forward"), "was (2, 5) and is now (10,)"),
        (lambda m: m.net[5].weight.data[0].add_(0.1), ("other-weights", "net.5"), "other weights"),
        (lambda m: m.net[1].running_var.mul_(2), ("other-weights", "net.1"), "other weights"),
        (lambda m: m.net[5].bias.data.fill_(torch.nan), ("other-weights", "net.5"), "NaN"),
        (lambda m: m.train(), ("train-mode", "net.1"), "is in train mode"),
        (lambda m: m.net[3].train(), ("train-mode", "net.3"), "is in train mode"),
    ],
)
def test_a_change_is_named_with_its_layer(images, edit, expected, says):
    model = copy.deepcopy(images[0])
    edit(model)
    outcome = held(model, images[1])
    assert errors(outcome) == [expected]
    assert says in outcome.errors[0].message


class Refactored(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.conv, self.norm, self.head = net[0], net[1], net[5]

    def forward(self, image):
        return {"logits": self.head(self.norm(self.conv(image + image)).clamp(min=0).flatten(1))}


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m,
        lambda m: m.double(),
        lambda m: m.to(memory_format=torch.channels_last),
        lambda m: m.net,
        lambda m: Refactored(m.net),
        lambda m: (new := Refactored(m.net)).add_module("unused", nn.Linear(2, 2)) or new,
        lambda m: m.net.__setitem__(3, nn.Identity().train()) or m,
    ],
    ids=["same", "float64", "channels last", "bare", "refactored", "and enlarged", "train mode without effect"],
)
def test_what_computes_the_same_passes(images, change):
    outcome = held(change(copy.deepcopy(images[0])), images[1])
    assert outcome.passed, outcome
    assert outcome.error < 1e-5


def test_a_bare_network_is_told_its_own_layer_names(images):
    net = copy.deepcopy(images[0].net)
    net[2] = nn.SiLU().eval()
    assert errors(held(net, images[1])) == [("code-changed", "2")]


def test_half_precision_gets_a_wider_limit_and_says_so(images):
    model = copy.deepcopy(images[0]).bfloat16()
    outcome = held(model, images[1])
    assert (outcome.passed, [note.kind for note in outcome.findings]) == (True, ["precision"])
    model.net[2] = nn.Tanh().eval()
    assert errors(outcome := held(model, images[1])) == [("code-changed", "net.2")]
    assert "or the model does not bear bfloat16" in outcome.errors[0].message


def test_another_model_is_not_checked(images):
    outcome = held(nn.Linear(3, 3), images[1])
    assert not outcome.errors
    assert "this Linear is none of these" in outcome.obstacle


class Tokens(nn.Module):
    heeds_mask = True

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(50, 8), nn.Linear(8, 50)

    def forward(self, batch, *, labels=None, temperature=1.0):
        hidden = self.embed(batch["ids"])
        mask = batch["mask"][..., None] if self.heeds_mask else 1
        logits = self.head(hidden + (hidden * mask).mean(1, keepdim=True)) / temperature
        return {"loss": functional.cross_entropy(logits.transpose(1, 2), labels), "logits": logits}


def test_token_ids_a_mask_a_dict_and_keywords():
    ids = torch.randint(50, (1, 24))
    labels = ids.masked_fill(ids < 10, -100)
    model = Tokens().eval()
    stored = stored_vector(
        model, lambda m: m({"ids": ids, "mask": torch.ones_like(ids)}, labels=labels, temperature=2.0)
    )
    assert held(model, stored).passed
    model.heeds_mask = False
    assert errors(held(model, stored)) == [("code-changed", "head")]


def test_a_row_of_an_embedding_that_the_input_misses_counts_too():
    model = nn.Sequential(nn.Embedding(1000, 4), nn.Linear(4, 2)).eval()
    stored = stored_vector(model, lambda model: model(torch.arange(2, 10)[None]))
    model[0].weight.data[999] = 0
    assert errors(held(model, stored)) == [("other-weights", "0")]


def test_each_column_of_a_table_keeps_its_range_and_no_value():
    table = torch.stack([torch.randint(3, (16,)).float(), 1e5 * torch.rand(16), torch.randn(16)], 1)
    description, _ = inputs.Describer(torch.float32, keep_text=False).describe(table)
    made = inputs.build(description, torch.device("cpu"), torch.float32)
    assert (made.shape, set(made[:, 0].tolist())) == (table.shape, {0, 1, 2})
    assert (made.amin(0) >= table.amin(0)).all()
    assert (made.amax(0) <= table.amax(0)).all()
    stored = {number for bounds in description["ranges"] for number in bounds}
    assert stored.isdisjoint(table[:, 1:].flatten().tolist())


def test_a_named_tuple_with_fields_that_the_model_ignores():
    Batch = collections.namedtuple("Batch", "x names ids")
    model = Wraps(lambda layer, batch: torch.distributions.Normal(layer(batch.x), 1.0)).eval()
    stored = stored_vector(model, lambda model: model(Batch(ROWS, ["secret"] * 16, list(range(7000, 7016)))))
    assert held(model, stored).passed
    assert not re.search("secret|7001", json.dumps(stored["content"]["probes"][0]["arguments"]))


class Wraps(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.layer = function, nn.Linear(4, 3)

    def forward(self, x):
        return self.function(self.layer, x)


def needs_order(layer, x):
    assert (x.diff() >= 0).all()
    return layer(x)


ROWS = torch.randn(16, 4, generator=torch.Generator().manual_seed(0)).sort().values


@pytest.mark.parametrize(
    ("function", "argument", "reason"),
    [
        (needs_order, ROWS, "does not run on a synthetic input"),
        (lambda layer, x: layer(x) + torch.randn(3), ROWS, "another output at each call"),
        (lambda layer, x: layer(x).argmax(1), ROWS, "no floating-point values"),
        (lambda layer, x: layer(x).log(), ROWS, "NaN or infinity"),
        (lambda layer, x: (layer(x) + 100).sigmoid(), ROWS, "hardly depends"),
        (lambda layer, text: layer(ROWS * len(text)), "a secret", "it needs text"),
    ],
)
def test_an_input_that_proves_nothing_never_gives_a_pass(function, argument, reason):
    model = Wraps(function).eval()
    stored = stored_vector(model, lambda model: model(argument))
    assert reason in held(model, stored).obstacle
    assert "secret" not in json.dumps(stored)
    assert held(model.layer, stored).passed


def test_a_model_that_a_hook_prepares_gets_no_probe():
    def step(model):
        model.scale = 3.0
        model(torch.rand(2, 3, 8, 8))
        model.scale = 2.0

    model = Images().eval()
    assert "a hook may prepare it" in held(model, stored_vector(model, step)).obstacle


def test_networks_that_the_step_calls_directly_are_each_checked_under_any_name():
    model = nn.ModuleDict({"encoder": nn.Linear(4, 2), "decoder": nn.Linear(2, 4)}).eval()
    stored = stored_vector(model, lambda model: model["decoder"](model["encoder"](ROWS)))
    renamed = nn.ModuleDict({"encoder": model["encoder"], "generator": copy.deepcopy(model["decoder"])}).eval()
    assert "covers decoder, encoder" in held(renamed, stored).findings[0].message
    renamed["generator"].bias.data += 1
    assert errors(held(renamed, stored)) == [("other-weights", "generator")]


class Coder(nn.Module):
    scale = 1.0

    def __init__(self):
        super().__init__()
        self.encoder, self.act, self.decoder = nn.Linear(4, 2), nn.ReLU(), nn.Linear(2, 4)

    def forward(self, x):
        return self.encoder(x * self.scale)


@pytest.mark.parametrize("encode", [lambda m: m(ROWS), lambda m: m.encoder(ROWS)], ids=["forward", "no forward"])
@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (lambda m: None, []),
        (lambda m: delattr(m, "decoder"), []),
        (lambda m: setattr(m, "scale", 2.0), [("code-changed", "encoder")]),
        (lambda m: setattr(m, "act", nn.GELU()), [("code-changed", "act")]),
        (lambda m: m.decoder.bias.data.add_(1), [("other-weights", "decoder")]),
    ],
    ids=["same", "no decoder", "forward", "activation", "decoder"],
)
def test_forward_and_what_the_step_runs_beside_it_are_both_checked(encode, edit, expected):
    model = Coder().eval()
    stored = stored_vector(model, lambda model: model.decoder(model.act(encode(model))))
    edit(model)
    outcome = held(model, stored)
    assert (errors(outcome), outcome.obstacle) == (expected, "")
    assert ("has no decoder" in str(outcome.findings)) == (not hasattr(model, "decoder"))


def test_an_unused_forward_that_generates_in_a_loop_is_stopped():
    rounds = []
    model = Wraps(lambda layer, x: [rounds.append(1) or layer(x) for _ in range(1000)]).eval()
    stored = stored_vector(model, lambda model: model.layer(ROWS))
    assert (len(rounds), held(model, stored).passed) == (5, True)


def test_a_branch_that_only_the_real_step_took_keeps_its_weights():
    class Tasks(nn.ModuleList):
        def forward(self, x, task):
            return self[task](x)

    model = nn.ModuleDict({"tasks": Tasks([nn.Linear(4, 2) for _ in range(3)])}).eval()
    stored = stored_vector(model, lambda model: [model["tasks"](ROWS, task) for task in (0, 1)])
    model["tasks"][2].bias.data += 1
    assert held(model, stored).passed
    model["tasks"][1].bias.data += 1
    assert errors(held(model, stored)) == [("other-weights", "tasks.1")]


def synthetic(value):
    description, _ = inputs.Describer(torch.float32, keep_text=False).describe(value)
    return inputs.build(json.loads(json.dumps(description, allow_nan=False)), torch.device("cpu"), torch.float32)


def test_padding_and_an_additive_mask_have_their_like_in_the_input():
    ids = torch.tensor([[*range(1000, 30000, 2000), 1, 1, 1, 1, 1]])
    assert (synthetic(ids) == 1).tolist() == (ids == 1).tolist()
    assert synthetic(nn.Transformer.generate_square_subsequent_mask(8))[-1].exp().tolist() == [1] * 6 + [0] * 2


def test_a_single_number_of_a_sample_is_not_kept():
    sample = {"id": 731234567, "place": [52.5163, 13.3777], "size": 224, "key": torch.tensor([731234567])}
    made = synthetic(sample | {"keys": torch.arange(731234560, 731234576)})
    assert (made.pop("keys") < 731234560).all()
    assert made == {"id": 700000000, "place": [50.0, 10.0], "size": 224, "key": 700000000}


def test_a_deep_model_stays_under_100_kb():
    blocks = [nn.TransformerEncoderLayer(8, 2, 8, batch_first=True) for _ in range(60)]
    model = Images()
    model.net = nn.Sequential(*blocks)
    stored = stored_vector(model, lambda model: model(torch.randn(1, 4, 8)))
    assert len(stored["content"]["probes"]) == 2
    assert len(json.dumps(stored)) < 100_000


def sealed(stored):
    text = json.dumps(stored["content"], separators=(",", ":"))
    return stored | {"sha256": hashlib.sha256(text.encode()).hexdigest()}


def test_a_damaged_newer_or_oversized_vector_is_refused(images):
    def refusal(stored):
        with pytest.raises(VectorError) as raised:
            from_plain(stored)
        return str(raised.value)

    stored = copy.deepcopy(images[1])
    assert {refusal(one) for one in (None, [], {}, "text")} == {"is damaged"}
    lax = copy.deepcopy(stored)
    lax["content"]["probes"][0]["gain"] = 1e9
    assert refusal(sealed(lax)) == "is damaged"
    assert "newer" in refusal(stored | {"version": 2})
    stored["content"]["probes"][0]["arguments"]["items"]["0"]["items"]["0"]["shape"] = [10**6, 10**6]
    assert "checksum" in refusal(stored)
    assert "too large" in refusal(sealed(stored))
    stored["content"]["gaps"] = {"": "x" * 2**21}
    assert "bytes" in refusal(sealed(stored))


def test_versions_that_changed_are_listed_with_either_verdict(images):
    vector = from_plain(images[1])
    vector = dataclasses.replace(vector, versions=vector.versions | {"torch": "1.0"})
    model = copy.deepcopy(images[0])
    for scale in (2.0, 1.0):
        model.scale = scale
        with torch.no_grad():
            (finding,) = hold(model, vector).findings
        assert f"torch from 1.0 to {torch.__version__}" in finding.message


@pytest.mark.parametrize("size", [5, 1000, 3_000_000])
def test_a_sketch_estimates_the_relative_error(size):
    values, noise = torch.randn(2, size)
    error = float(1e-3 * noise.norm() / values.norm())
    a, b = (numbers.sketch([one], numbers.OUTPUT_WIDTH) for one in (values, values + 1e-3 * noise))
    assert numbers.distance(a, b) == pytest.approx(error, rel=0.5)
