"""Put a PEFT adapter into a model that has its layers, or merge a plain LoRA adapter into the base model."""

import math
import os
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_devguard.files import hub
from lightning_devguard.files.keys import match_keys, strip_wrapper_names
from lightning_devguard.files.manifest import CheckpointError

_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(?P<layer>.+)\.lora_(?P<embedding>embedding_)?(?P<factor>[AB])(\.weight)?")
# The settings that change what an adapter computes and show in no shape.
_DECISIVE = ("peft_type", "lora_alpha", "use_rslora", "alpha_pattern", "alpha")
# The settings of plain LoRA, which is the base weight plus a scaled product. PEFT keeps adding variants, so any other
# setting that is switched on is taken for one.
_PLAIN_LORA_SETTINGS = frozenset(
    {
        # Bookkeeping.
        *("auto_mapping", "base_model_name_or_path", "inference_mode", "peft_type", "peft_version", "revision"),
        *("merge_weights", "runtime_config", "task_type"),
        # Which layers are adapted, which the adapter's keys show.
        *("bias", "ensure_weight_tying", "exclude_modules", "layers_pattern", "layers_to_transform"),
        *("fan_in_fan_out", "modules_to_save", "target_modules"),
        # The rank and the scale.
        *("alpha_pattern", "lora_alpha", "r", "rank_pattern", "use_rslora"),
        # Training. The ways to initialise are judged by `init_lora_weights`, which chooses among them.
        *("lora_dropout", "velora_config", "init_lora_weights"),
        *("astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config"),
        # These have a value even while the variant that reads them is off.
        *("megatron_core", "qalora_group_size"),
    }
)
# The values of `init_lora_weights` that leave the base weights as they are.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


def adapter_settings(path: str, layout: hub.Layout | None, state: Mapping[str, Any]) -> dict[str, Any] | None:
    """None unless `state` is an adapter. Then the content of its `adapter_config.json`, empty if that is absent."""
    layout = layout or hub.Layout(hub.folder_of(path), [path])
    if layout.is_adapter:
        return hub.read_settings(layout.folder, hub.ADAPTER_CONFIG) or {}
    return {} if all(key.startswith(_PREFIX) for key in state) and any(map(_FACTOR.fullmatch, state)) else None


def _wrap_first(path: str) -> str:
    return f"build the base model with its own weights, then call peft.PeftModel.from_pretrained(model, {path!r})."


def needs_base_model(path: str) -> CheckpointError:
    return CheckpointError(
        f"{path} is a PEFT adapter: it holds only the changes to a base model, so no model can be built from it.",
        "load the base model first and pass that: load_model(load_model(cls, base_path), adapter_path).",
    )


def adapter_name(model: nn.Module) -> str | None:
    """The name of the model's active adapter, or None if it has no adapter layers."""
    for module in model.modules():
        if isinstance(names := getattr(module, "peft_config", None), Mapping) and names:
            active = getattr(module, "active_adapter", None)
            active = active[0] if isinstance(active, list) and active else active
            return active if isinstance(active, str) else next(iter(names))
    return "default" if any(re.search(r"lora_[AB]\.", key) for key in model.state_dict()) else None


def _as_saved(key: str, name: str) -> str:
    """A key as PEFT spells it in an adapter file, less the prefix: without the adapter's name and its wrappers."""
    key = strip_wrapper_names(key).rpartition(_PREFIX)[2]
    key = key.replace(f"prompt_encoder.{name}.embedding.weight", "prompt_embeddings")
    key = re.sub(rf"\.(modules_to_save\.)?{re.escape(name)}(?=\.|$)|\.base_layer(?=\.)", "", key)
    return key.replace("lora_magnitude_vector.weight", "lora_magnitude_vector")


def for_adapter_layers(
    model: nn.Module, name: str, state: Mapping[str, Any], settings: Mapping[str, Any], path: str
) -> tuple[dict[str, Any], set[str]]:
    """`state` under the keys of the model's adapter `name`, and the keys of the base model, which it need not have."""
    _require_same_settings(model, name, settings, path)
    own = list(model.state_dict())
    of_adapter = [key for key in own if name in key.split(".")] or [key for key in own if "lora_" in key]
    # A layer that the adapter replaces has two keys that are saved alike. The adapter's comes last, and so wins.
    by_saved = {_as_saved(key, name): key for key in (*own, *of_adapter)}
    renamed = {by_saved.get(_as_saved(key, name), key): value for key, value in state.items()}
    return renamed, set(own) - set(of_adapter)


def _own_config(model: nn.Module, name: str) -> Any:
    configs = (getattr(module, "peft_config", None) for module in model.modules())
    return next((found[name] for found in configs if isinstance(found, Mapping) and name in found), None)


def _require_same_settings(model: nn.Module, name: str, settings: Mapping[str, Any], path: str) -> None:
    config = _own_config(model, name)
    for key, saved in settings.items():
        own = getattr(config, key, saved)
        if key in _DECISIVE:
            differs = (own or None) != (saved or None)
        else:
            is_variant = settings.get("peft_type") == "LORA" and key not in _PLAIN_LORA_SETTINGS
            differs = is_variant and bool(own) != bool(saved)
        if differs:
            raise CheckpointError(
                f"{path} was trained with {key}={saved!r}, but the model's adapter has {getattr(own, 'value', own)!r}.",
                f"give the model's adapter the settings in {hub.ADAPTER_CONFIG}.",
            )


def merged(model: nn.Module, state: Mapping[str, Any], settings: Mapping[str, Any], path: str) -> dict[str, Any]:
    """The weights of `model` that a LoRA adapter changes, with the change added, and the layers that it replaces."""
    if obstacle := _obstacle(settings):
        raise _cannot_merge(path, obstacle)
    own = model.state_dict()
    factors, weights = _split_factors(state)
    names = match_keys({*factors, *weights}, own)
    uses = Counter(value.data_ptr() for value in own.values() if isinstance(value, Tensor))
    for key, pair in factors.items():
        if key not in names or len(pair) < 2:
            raise _cannot_merge(path, f"{type(model).__name__} has no {key}, or the adapter lacks a factor for it")
        current = own[names[key]]
        if uses[current.data_ptr()] > 1:
            raise _cannot_merge(path, f"{key} is tied to another weight, which would change with it")
        base = weights.get(key, current)
        layer = model.get_submodule(names[key].removesuffix(".weight"))
        change = _change(pair["A"], pair["B"], layer, base)
        if change is None:
            raise _cannot_merge(path, f"its factors do not fit {key}, of shape {tuple(base.shape)}")
        weights[key] = (base + _scale(key, len(pair["A"]), settings) * change).to(current.dtype)
    return weights


def _split_factors(state: Mapping[str, Any]) -> tuple[dict[str, dict[str, Tensor]], dict[str, Any]]:
    """The factors "A" and "B" of each adapted weight, and the adapter's other weights, by the base model's keys."""
    factors: dict[str, dict[str, Tensor]] = {}
    others = {}
    for saved_key, value in state.items():
        key = saved_key.removeprefix(_PREFIX).replace(".base_layer.", ".")
        if isinstance(value, Tensor) and (found := _FACTOR.fullmatch(key)):
            factors.setdefault(f"{found['layer']}.weight", {})[found["factor"]] = value
        else:
            others[key] = value
    return factors, others


def _cannot_merge(path: str, reason: str) -> CheckpointError:
    return CheckpointError(
        f"{path} is a PEFT adapter, and cannot be merged into this model: {reason}.",
        f"{_wrap_first(path if os.path.isdir(path) else hub.folder_of(path))}",
    )


def _obstacle(settings: Mapping[str, Any]) -> str | None:
    if not settings:
        return f"its scale is in {hub.ADAPTER_CONFIG}, which is not beside it"
    if settings.get("peft_type") != "LORA":
        return f"it is of the type {settings.get('peft_type')}, not plain LoRA"
    if variants := _variants(settings):
        return f"it sets {variants[0]}, which is not known to be plain LoRA"
    if (start := settings.get("init_lora_weights", True)) not in _PLAIN_STARTS:
        return f"init_lora_weights={start!r} changed the base weights too"
    return _scale_obstacle(settings)


def _variants(settings: Mapping[str, Any]) -> list[str]:
    """The settings of a LoRA adapter that are switched on, and that plain LoRA does not have."""
    return [key for key, value in settings.items() if value and key not in _PLAIN_LORA_SETTINGS]


def _scale_obstacle(settings: Mapping[str, Any]) -> str | None:
    patterns = settings.get("alpha_pattern") or {}
    alphas = [settings.get("lora_alpha"), *(patterns.values() if isinstance(patterns, dict) else [None])]
    if not all(isinstance(alpha, (int, float)) for alpha in alphas):
        return f"{hub.ADAPTER_CONFIG} gives no lora_alpha"
    # PEFT takes these for regular expressions, and one from a file can run for ever.
    return None if all(re.fullmatch(r"[\w.]+", pattern) for pattern in patterns) else "it has an alpha_pattern"


def _change(first: Tensor, second: Tensor, layer: nn.Module, base: Tensor) -> Tensor | None:
    """The product of the factors in the layout of `base`, or None if they do not fit it."""
    if not (base.is_floating_point() and first.dim() > 1 < second.dim() and 0 < len(first) == second[0].numel()):
        return None
    dtype = torch.promote_types(base.dtype, torch.float32)
    product = second.flatten(1).to(dtype) @ first.flatten(1).to(dtype)
    # These store their weight as (inputs, outputs). Conv1D is the transformers library's linear layer for GPT-2.
    is_transposed = isinstance(layer, nn.Embedding) or type(layer).__name__ == "Conv1D"
    product = product.T if is_transposed else product
    fits = len(product) == len(base) and product.numel() == base.numel() and getattr(layer, "groups", 1) == 1
    return product.reshape(base.shape) if fits else None


def _scale(key: str, rank: int, settings: Mapping[str, Any]) -> float:
    layer = "." + key.removesuffix(".weight")
    own_alphas = (alpha for name, alpha in (settings.get("alpha_pattern") or {}).items() if layer.endswith(f".{name}"))
    return next(own_alphas, settings["lora_alpha"]) / (math.sqrt(rank) if settings.get("use_rslora") else rank)
