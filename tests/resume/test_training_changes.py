"""A resume rebuilds what training did to optimizers and frozen layers, and keeps a stopped run stopped."""

import pytest
import torch
from lightning.pytorch.callbacks import BackboneFinetuning, EarlyStopping, LambdaCallback, StochasticWeightAveraging
from torch import nn
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, StepLR

from lightning_devguard import latest_checkpoint, rehearsal
from tests.resume.runs import Noisy, fit, found, portable, same_weights, seed, stock
from tests.toys import make_trainer, problems


class TwoParts(Noisy):
    """The backbone is frozen and in eval mode, and the optimizer has the head alone."""

    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16)).requires_grad_(False).eval()

    def forward(self, x):
        return super().forward(self.backbone(x))

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.change()

    def change(self):
        group = {"params": self.backbone.requires_grad_().train().parameters(), "lr": 1e-3}
        self.trainer.optimizers[0].add_param_group(group)

    def configure_optimizers(self):
        return torch.optim.Adam(self.head.parameters(), 0.02)


class AddsWithAFlag(TwoParts):
    added = False

    def on_train_epoch_start(self):
        if self.current_epoch >= 1 and not self.added:
            self.added = True
            self.optimizers().add_param_group({"params": self.backbone.requires_grad_().parameters()})


class AddsWithNames(TwoParts):
    def change(self):
        self.trainer.optimizers[0].add_param_group({"params": self.backbone.requires_grad_().named_parameters()})

    def configure_optimizers(self):
        return torch.optim.Adam(self.head.named_parameters(), 0.02)


class ExtendsAGroup(TwoParts):
    def change(self):
        self.trainer.optimizers[0].param_groups[0]["params"] += self.backbone.requires_grad_().parameters()


class OnlyUnfreezes(TwoParts):
    def on_train_start(self):
        self.backbone.requires_grad_(False)

    def change(self):
        self.backbone.requires_grad_()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.02)


class DropsAGroup(TwoParts):
    def change(self):
        self.trainer.optimizers[0].param_groups.pop(0)
        self.trainer.optimizers[0].state.pop(self.head.bias)

    def configure_optimizers(self):
        return torch.optim.Adam([{"params": [self.head.bias]}, {"params": [self.head.weight], "lr": 0.1}])


class ConfiguresAgain(TwoParts):
    def change(self):
        self.backbone.requires_grad_()
        self.trainer.strategy.setup_optimizers(self.trainer)

    def configure_optimizers(self):
        return torch.optim.Adam([p for p in self.parameters() if p.requires_grad], 0.02)


class LeavesItToACallback(TwoParts):
    def change(self):
        pass

    def configure_callbacks(self):
        return BackboneFinetuning(1)


def unbroken_and_resumed(first, second=None, **options):
    seed(0)
    make_trainer(max_epochs=4, **options).fit(unbroken := first())
    seed(0)
    saving = fit(first(), max_epochs=2, **options)
    seed(1)
    resuming = fit(resumed := (second or first)(), "resumed", portable(1), max_epochs=4, **options)
    assert not problems(saving.findings + resuming.findings)
    return unbroken, resumed, resuming


@pytest.mark.filterwarnings("ignore:.*in eval mode")
@pytest.mark.parametrize(
    "model",
    [
        TwoParts,
        AddsWithAFlag,
        AddsWithNames,
        ExtendsAGroup,
        OnlyUnfreezes,
        DropsAGroup,
        ConfiguresAgain,
        LeavesItToACallback,
    ],
)
def test_a_run_that_changed_what_it_trains_resumes_exactly_twice(model):
    unbroken, resumed, _ = unbroken_and_resumed(model)
    assert same_weights(unbroken, resumed)
    assert "add_param_group" not in vars(resumed.trainer.optimizers[0])
    fit(again := model(), "again", portable(2, "resumed"), max_epochs=4)
    assert same_weights(unbroken, again)


class Ordered(Noisy):
    order = 1

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(16, 16, bias=False), nn.Linear(16, 16, bias=False)
        self.loose = torch.zeros(1, requires_grad=True)

    def forward(self, x):
        return super().forward(self.second(self.first(x)))

    def configure_optimizers(self):
        return torch.optim.Adam([*self.parameters(), self.loose][:: self.order], 0.02)


def test_parameters_in_another_order_get_their_own_state():
    reverse = type("Reversed", (Ordered,), {"order": -1})
    unbroken, resumed, guard = unbroken_and_resumed(Ordered, reverse, gradient_clip_val=0.1)
    assert same_weights(unbroken, resumed)
    assert "arranged as in the saved run" in found(guard, "optimizer-rebuilt")[0].message


def test_other_parameters_in_the_code_are_named_and_left_alone():
    def training(name):
        return type(
            "Model",
            (Ordered,),
            {"configure_optimizers": lambda m: torch.optim.Adam(m.get_submodule(name).parameters())},
        )()

    fit(training("first"))
    guard = fit(model := training("second"), ckpt_path=portable(0), max_epochs=2)
    assert "first.weight, second.weight" in found(guard, "optimizer-differs")[0].message
    assert model.trainer.optimizers[0].param_groups[0]["params"][0] is model.second.weight


class SwitchesOptimizer(TwoParts):
    def change(self):
        self.trainer.optimizers = [torch.optim.SGD(self.head.parameters(), 0.1)]


class AddsALooseTensor(TwoParts):
    def change(self):
        self.trainer.optimizers[0].add_param_group({"params": [torch.zeros(1, requires_grad=True)]})


class ExtendsItsSchedule(TwoParts):
    def change(self):
        super().change()
        self.lr_schedulers().lr_lambdas.append(lambda epoch: 0.5)
        self.lr_schedulers().base_lrs.append(1e-3)

    def configure_optimizers(self):
        return [optimizer := super().configure_optimizers()], [LambdaLR(optimizer, lambda epoch: 1.0)]


@pytest.mark.filterwarnings("ignore:.*in eval mode")
@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (SwitchesOptimizer, "replaced Adam by SGD"),
        (AddsALooseTensor, "not a parameter of the model"),
        (ExtendsItsSchedule, "LambdaLR with 2 lr_lambdas"),
    ],
)
def test_what_cannot_be_rebuilt_is_said_at_the_save(model, cause, capsys):
    (finding,) = problems(fit(model(), max_epochs=2).findings)
    assert (finding.kind, cause in finding.message) == ("will-not-resume", True)
    assert "Resume with" not in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:.*in eval mode")
def test_the_fix_for_a_replaced_optimizer_works():
    class Mended(SwitchesOptimizer):
        switched = False

        def on_save_checkpoint(self, checkpoint):
            checkpoint["switched"] = self.current_epoch >= 1

        def on_load_checkpoint(self, checkpoint):
            self.switched = checkpoint["switched"]

        def configure_optimizers(self):
            return torch.optim.SGD(self.head.parameters(), 0.1) if self.switched else super().configure_optimizers()

    assert same_weights(*unbroken_and_resumed(Mended)[:2])


def test_weight_averaging_may_replace_the_scheduler():
    model = Noisy(schedule=lambda optimizer, _: StepLR(optimizer, 1))
    guard = fit(model, callbacks=[StochasticWeightAveraging(0.01, swa_epoch_start=2, device=None)], max_epochs=3)
    assert not found(guard, "will-not-resume")


class Settings:
    factor = 0.5


@pytest.mark.needs("lightning", "2.6")
def test_a_scheduler_that_holds_an_object_gets_no_resume_line(capsys):
    def schedule(optimizer, model):
        scheduler = StepLR(optimizer, 1)
        scheduler.settings = Settings()
        return scheduler

    fit(Noisy(schedule=schedule))
    printed = capsys.readouterr().err
    assert "Resume with" not in printed
    assert "loads only with weights_only=False" in printed


class DeviceSGD(torch.optim.Optimizer):
    """Keeps a tensor on the device in each place that loading would leave on the CPU."""

    def __init__(self, parameters):
        one = torch.ones(2, device=parameters[0].device)
        super().__init__(parameters, {"lr": 0.1, "scale": one.clone(), "on_cpu": torch.ones(2)})
        self.state["shared"] = {"step": one.clone()}

    def step(self, closure):
        closure()
        group = self.param_groups[0]
        assert group["on_cpu"].is_cpu
        for p in group["params"]:
            count = self.state[p].setdefault("step", torch.zeros(2, device=p.device)).add_(1)
            factor = group["scale"].mul_(0.99) * self.state["shared"]["step"].mul_(0.99) / count
            p.data -= group["lr"] * p.grad * (factor * torch.ones(2, device=p.device)).mean()


class DeviceSchedule(LRScheduler):
    def __init__(self, optimizer, device):
        self.history, self.device_name = {"rates": [torch.ones(2, device=device)]}, str(device)
        super().__init__(optimizer)

    def get_lr(self):
        return [0.1 * self.history["rates"][0].mul_(torch.full((2,), 0.9, device=self.device_name))[0].item()]


def test_tensors_of_optimizers_and_schedulers_go_back_to_the_device(accelerator):
    class Model(Noisy):
        def configure_optimizers(self):
            return [optimizer := DeviceSGD(list(self.parameters()))], [DeviceSchedule(optimizer, self.device)]

    def on_device():
        return rehearsal() if "strategy" in accelerator else accelerator

    seed(0)
    fit(unbroken := Model(), max_epochs=3, **on_device())
    fit(resumed := Model(), "resumed", portable(1), max_epochs=3, **on_device())
    assert same_weights(unbroken, resumed)


class Worsens(Noisy):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", float(self.global_step))


@pytest.mark.parametrize("options", [{}, {"val_check_interval": 3}, {"min_epochs": 4}], ids=str)
def test_a_run_that_stopped_early_stays_stopped(options, capsys):
    options = options | {"max_epochs": 9}
    fit(first := Worsens(), callbacks=[EarlyStopping("val_loss", patience=1)], **options)
    for path in (portable(1), latest_checkpoint("run")):
        guard = fit(second := Worsens(), "again", path, [EarlyStopping("val_loss", patience=1)], **options)
        assert second.global_step == first.global_step < 36
        assert same_weights(first, second)
        assert not problems(guard.findings)
    assert "EarlyStopping on val_loss had stopped this run early" in capsys.readouterr().err


def test_without_the_callback_a_stopped_run_trains_on_and_says_so():
    fit(Worsens(), callbacks=[EarlyStopping("val_loss", patience=1)], max_epochs=9)
    with pytest.warns(UserWarning, match="Please add the following callbacks"):
        guard = fit(model := Worsens(), "again", portable(1), max_epochs=3)
    assert model.global_step == 12
    assert "trains on" in found(guard, "stopped-early")[0].message


def test_a_stop_by_the_users_own_code_is_for_now():
    pause = LambdaCallback(on_train_epoch_end=lambda trainer, _: setattr(trainer, "should_stop", True))
    fit(Worsens(), callbacks=[pause, EarlyStopping("val_loss", patience=5)], max_epochs=3)
    guard = fit(model := Worsens(), "again", portable(0), [EarlyStopping("val_loss", patience=5)], max_epochs=3)
    assert model.global_step == 12
    assert [finding.severity for finding in found(guard, "stopped-early")] == ["note"]


def test_a_stock_file_of_a_stopped_run_gets_a_warning():
    class Stops(Worsens):
        def configure_callbacks(self):
            return EarlyStopping("val_loss", patience=1)

    guard = fit(Stops(), ckpt_path=stock(Stops(), max_epochs=9), max_epochs=9)
    assert [finding.severity for finding in found(guard, "stopped-early")] == ["warning"]
