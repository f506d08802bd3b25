"""What a logged name tells about its value. No replay can show what the user means a number to be."""

import re

_LOWER_IS_BETTER = frozenset(
    {"loss", "err", "error", "mse", "rmse", "mae", "mape", "l1", "l2", "nll", "ce", "bce", "ppl", "perplexity", "wer"}
    | {"rmsle", "nrmse", "smape", "wape", "cer"}
)
_HIGHER_IS_BETTER = frozenset(
    {"acc", "acc1", "acc5", "accuracy", "top1", "top5", "f1", "auc", "auroc", "ap", "map", "precision", "recall"}
    | {"iou", "miou", "jaccard", "dice", "r2", "corr", "pearson", "spearman", "mcc", "kappa", "psnr", "ssim"}
)
_ABOUT_THE_BATCH = frozenset(
    {"max", "min", "range", "norm", "std", "var", "median", "unique", "usage", "len", "length", "size", "padding"}
    | {"count", "num", "quantile", "percentile", "dead", "active", "utilization", "diversity", "coverage"}
)
# Terms that are defined on a batch, whatever else their name says.
_BATCH_TERMS = frozenset({"aux", "balance", "balancing", "router", "codebook", "contrastive", "nce", "infonce", "mmd"})
_ABOUT_THE_PROCESS = frozenset(
    {"time", "duration", "elapsed", "latency", "seconds", "secs", "sec", "ms", "s", "speed", "throughput", "fps"}
    | {"memory", "mem", "ram", "vram", "mb", "gb", "gpu", "cpu", "device", "rank", "local", "pid", "seed", "runtime"}
)


def _words(name: str) -> set[str]:
    """Such as {"val", "f1"} for "val/F1", and {"binary", "auroc"} for "BinaryAUROC"."""
    return set(re.findall(r"[a-z]+\d*", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()))


def is_loss(name: str) -> bool:
    return bool(_words(name) & {"loss", "nll", "ppl", "perplexity"})


def is_batch_term(name: str) -> bool:
    """Whether it is meant to depend on the batch, as the load-balancing loss of a mixture of experts is."""
    return bool(_words(name) & _BATCH_TERMS)


def direction(name: str) -> int:
    """1 if higher is better, -1 if lower is, and 0 if the name does not tell."""
    words = _words(name)
    return -1 if words & _LOWER_IS_BETTER else int(bool(words & _HIGHER_IS_BETTER))


def is_diagnostic(name: str) -> bool:
    """Whether it describes a batch or a process, as "logit_max" and "step_time" do, and does not judge the model."""
    return bool(_words(name) & (_ABOUT_THE_BATCH | _ABOUT_THE_PROCESS)) and not direction(name)
