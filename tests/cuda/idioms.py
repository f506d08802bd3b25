"""Healthy models that do what CUDA code commonly does. Each must pass, or be unverified, without a warning."""

import copy

import lightning.pytorch as pl
import torch
import torchmetrics
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import rnn
from torch.utils.checkpoint import checkpoint

from benchmarks.parity.models import CLASSES, WIDTH, Base, Case


def padding_of(x):
    """Rows of three to eight positions, by a rule that no rounding can change."""
    lengths = 3 + torch.arange(len(x), device=x.device) % 6
    return torch.arange(8, device=x.device) >= lengths[:, None]


class WithBody(Base):
    def __init__(self, arch, body):
        super().__init__(arch)
        self.save_hyperparameters("arch", "body", logger=False)
        self.body = BODIES[body]()


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(8, 3 * WIDTH)

    def forward(self, x):
        query, key, value = self.qkv(x).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        return self.attend(query, key, value, padding_of(x)[:, None, None]).mean(2).flatten(1)


class BooleanMask(Attention):
    def attend(self, query, key, value, padding):
        dropout = 0.1 if self.training else 0.0
        return F.scaled_dot_product_attention(query, key, value, attn_mask=~padding, dropout_p=dropout)


class AdditiveMask(Attention):
    def attend(self, query, key, value, padding):
        mask = padding.to(query.dtype) * torch.finfo(query.dtype).min
        return F.scaled_dot_product_attention(query, key, value, attn_mask=mask)


class EmptyRows(Attention):
    def attend(self, query, key, value, padding):
        return F.scaled_dot_product_attention(query, key, value, attn_mask=~(padding | padding.mT))


class Causal(Attention):
    def attend(self, query, key, value, padding):
        with nn.attention.sdpa_kernel([nn.attention.SDPBackend.EFFICIENT_ATTENTION, nn.attention.SDPBackend.MATH]):
            return F.scaled_dot_product_attention(query, key, value, is_causal=True)


class MaskedScores(nn.Module):
    def forward(self, scores, padding):
        return scores.masked_fill(padding, torch.finfo(scores.dtype).min)


class ByHand(Attention):
    """A layer's output holds the lowest number of whichever dtype it computes in."""

    def __init__(self):
        super().__init__()
        self.mask = MaskedScores()

    def attend(self, query, key, value, padding):
        return self.mask(query @ key.mT, padding).softmax(-1) @ value


class PaddedEncoder(nn.Module):
    """The CPU's fast path gives zeros at padded positions, and CUDA autocast does not. This pooling skips them."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(8, WIDTH)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(WIDTH, 2, 32, batch_first=True), 2)

    def forward(self, x):
        padding = padding_of(x)
        kept = ~padding[..., None]
        return (self.encoder(self.embed(x), src_key_padding_mask=padding) * kept).sum(1) / kept.sum(1)


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(8, WIDTH // 2, num_layers=2, dropout=0.1, bidirectional=True, batch_first=True)

    def forward(self, x):
        self.gru.flatten_parameters()
        lengths = (~padding_of(x)).sum(1)
        packed = rnn.pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)
        padded, _ = rnn.pad_packed_sequence(self.gru(packed)[0], batch_first=True)
        return padded.sum(1) / lengths[:, None]


class ChannelsLast(nn.Sequential):
    def __init__(self):
        layers = nn.Conv2d(4, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, WIDTH, 3), nn.Flatten()
        super().__init__(*layers, nn.Linear(4 * WIDTH, WIDTH))
        self.to(memory_format=torch.channels_last)

    def forward(self, x):
        return super().forward(x.view(-1, 4, 4, 4).contiguous(memory_format=torch.channels_last))


class Experts(nn.Module):
    """Rounding can send a sample to another expert."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(64, 4)
        self.experts = nn.ModuleList(nn.Linear(64, WIDTH) for _ in range(4))

    def forward(self, x):
        x = x.flatten(1)
        weight, choice = self.gate(x).softmax(1).max(1)
        output = x.new_zeros(len(x), WIDTH)
        for index, expert in enumerate(self.experts):
            output[choice == index] = expert(x[choice == index]).to(x.dtype)
        return output * weight[:, None]


class SkippedSteps(Base):
    """Under a gradient scaler, every other step overflows, and so does the last one before each save."""

    def training_step(self, batch, batch_idx):
        return super().training_step(batch) * (1e6 if batch_idx % 2 else 1)


class AveragedCopy(Base):
    def __init__(self, arch="mlp"):
        super().__init__(arch)
        self.average = copy.deepcopy(self.body).requires_grad_(False)

    def forward(self, x):
        return self.head((self.body if self.training else self.average)(x))

    @torch.no_grad()
    def on_train_batch_end(self, *args):
        torch._foreach_lerp_(list(self.average.parameters()), list(self.body.parameters()), 0.2)


class TorchsAverage(Base):
    def __init__(self, arch="mlp"):
        super().__init__(arch)
        update = torch.optim.swa_utils.get_ema_multi_avg_fn(0.8)
        self.average = torch.optim.swa_utils.AveragedModel(self.body, multi_avg_fn=update)

    def forward(self, x):
        return self.head((self.body if self.training else self.average)(x))

    def on_train_batch_end(self, *args):
        self.average.update_parameters(self.body)


class CompiledChild(Base):
    def __init__(self, arch="mlp"):
        super().__init__(arch)
        self.body = torch.compile(self.body, backend="aot_eager")


class CompiledInPlace(Base):
    def setup(self, stage):
        self.body.compile(backend="aot_eager")


class Recomputed(Base):
    def forward(self, x):
        return self.head(checkpoint(self.body, x, use_reentrant=False))


class SeededNoise(Base):
    def validation_step(self, batch, batch_idx):
        with torch.random.fork_rng(devices=[self.device] if self.on_gpu else []):
            torch.manual_seed(batch_idx)
            self.log("val_loss", F.cross_entropy(self(batch[0] + torch.randn_like(batch[0])), batch[1]))


class SeededSampling(Base):
    def on_validation_epoch_start(self):
        torch.manual_seed(7)

    def validation_step(self, batch):
        sampled = torch.multinomial(self(batch[0]).softmax(1), 1)[:, 0]
        self.log("val_acc", (sampled == batch[1]).float().mean())
        return sampled


class OwnGenerator(Base):
    def forward(self, x):
        generator = torch.Generator(x.device).manual_seed(3)
        return super().forward(x + 0.5 * torch.randn(x.shape, generator=generator, device=x.device))


class FullPrecisionHead(Base):
    def forward(self, x):
        features = self.body(x)
        with torch.autocast(x.device.type, enabled=False):
            return self.head(features.float())


class OwnAutocast(Base):
    def forward(self, x):
        with torch.autocast("cuda", torch.bfloat16):
            return super().forward(x).float()


class HalfOnCuda(Base):
    def forward(self, x):
        with torch.autocast(x.device.type, torch.float16, enabled=x.is_cuda):
            return super().forward(x).float()


class _Square(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    @torch.amp.custom_bwd(device_type="cuda")
    def backward(ctx, grad):
        return 2 * ctx.saved_tensors[0] * grad


class CustomFunction(Base):
    def forward(self, x):
        return self.head(_Square.apply(self.body(x)))


class FrozenHalfBackbone(Base):
    """Frozen layers are often kept in half precision to save memory, and only autocast reconciles them."""

    def __init__(self, arch="mlp"):
        super().__init__(arch)
        self.body.requires_grad_(False).half()

    def forward(self, x):
        return self.head(self.body(x.half()).float())


class HalfInput(Base):
    """Under autocast a half-precision batch suits float32 weights."""

    def on_after_batch_transfer(self, batch, dataloader_idx):
        is_mixed = torch.cuda.is_available() and "mixed" in self.trainer.precision
        return [batch[0].half() if is_mixed else batch[0], batch[1]]


class FusedOptimizer(Base):
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), torch.tensor(0.01, device=self.device), fused=True)


class LogsTheDevice(Base):
    def validation_step(self, batch):
        if self.on_gpu:
            torch.cuda.synchronize()
            self.log("memory_mb", torch.cuda.max_memory_allocated() / 1e6)
        return super().validation_step(batch)


class RankingMetrics(Base):
    """Half precision gives many scores the same value, which moves a ranking metric."""

    def __init__(self, arch="mlp"):
        super().__init__(arch)
        self.auroc = torchmetrics.AUROC("multiclass", num_classes=CLASSES)
        self.calibration = torchmetrics.CalibrationError("multiclass", num_classes=CLASSES)

    def validation_step(self, batch):
        logits = self(batch[0])
        self.auroc.update(logits, batch[1])
        self.calibration.update(logits, batch[1])
        self.log_dict({"val_auroc": self.auroc, "val_calibration": self.calibration})


class GreedyDecoding(Base):
    """One token that rounding flips changes all that follow it."""

    def __init__(self, arch="mlp"):
        super().__init__(arch)
        self.embed = nn.Embedding(50, WIDTH)
        self.cell = nn.GRUCell(WIDTH, WIDTH)
        self.words = nn.Linear(WIDTH, 50)

    def validation_step(self, batch):
        super().validation_step(batch)
        hidden = self.body(batch[0])
        tokens = [self.words(hidden).argmax(1)]
        for _ in range(6):
            hidden = self.cell(self.embed(tokens[-1]), hidden)
            tokens.append(self.words(hidden).argmax(1))
        return torch.stack(tokens, 1)


class Attacked(Base):
    """Validation takes the sign of a gradient, which rounding can flip."""

    def validation_step(self, batch):
        with torch.enable_grad():
            x = batch[0].clone().requires_grad_()
            (gradient,) = torch.autograd.grad(F.cross_entropy(self(x), batch[1]), x)
        return super().validation_step([batch[0] + 0.3 * gradient.sign(), batch[1]])


BODIES = {
    body.__name__: body
    for body in (BooleanMask, AdditiveMask, EmptyRows, Causal, ByHand, PaddedEncoder, Packed, ChannelsLast, Experts)
}
MODELS = (
    SkippedSteps,
    AveragedCopy,
    TorchsAverage,
    CompiledChild,
    CompiledInPlace,
    Recomputed,
    SeededNoise,
    SeededSampling,
    OwnGenerator,
    FullPrecisionHead,
    OwnAutocast,
    HalfOnCuda,
    CustomFunction,
    FrozenHalfBackbone,
    HalfInput,
    FusedOptimizer,
    LogsTheDevice,
    RankingMetrics,
    GreedyDecoding,
)
IDIOMS = {
    **{name: Case(WithBody, arguments={"body": name}) for name in BODIES},
    **{model.__name__: Case(model) for model in MODELS},
    "clipped and accumulated": Case(Base, trainer={"gradient_clip_val": 0.5, "accumulate_grad_batches": 3}),
    "adversarial validation": Case(Attacked, trainer={"inference_mode": False}),
    "weight averaging": Case(Base, callbacks=lambda: [pl.callbacks.StochasticWeightAveraging(0.01, 1, 1)]),
}
