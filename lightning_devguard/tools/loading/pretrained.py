"""What `from_pretrained` does for a model of the transformers library, which is reached only through the model."""

import contextlib
import copy
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from lightning_devguard.files import hub
from lightning_devguard.files.keys import rename_state

_OLD_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}
# Old files hold these constants. The library passes over them in any model that now computes them itself.
_FORMER_WEIGHTS = ("position_ids", "rotary_emb.inv_freq")
# Wav2Vec2 and its relatives use this only to mask inputs in training, and their fine-tuned files leave it out.
_TRAINING_ONLY = r"(^|\.)masked_spec_embed$"
# A class declares the keys that it can do without in these attributes, for which the library has no public reader.
_DECLARED_MISSING = "_keys_to_ignore_on_load_missing"
_DECLARED_EXTRA = "_keys_to_ignore_on_load_unexpected"


def is_configurable(cls: Any) -> bool:
    """Whether `cls` is built from one config object, as the transformers library's models are."""
    return hasattr(getattr(cls, "config_class", None), "from_dict")


def build_from_config(cls: Any, settings: dict[str, Any], folder: str) -> Any:
    """Build `cls` from the content of `config.json`, with the folder's settings for generation."""
    model = cls(cls.config_class.from_dict(_without_code(settings)))
    if getattr(model, "generation_config", None) and (saved := hub.read_settings(folder, "generation_config.json")):
        model.generation_config = type(model.generation_config).from_dict(saved)
    return model


def _without_code(settings: dict[str, Any]) -> dict[str, Any]:
    """A setting such as `attn_implementation` can name a repository, whose code the library would fetch and run."""
    return {
        key: _without_code(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if "_implementation" not in key and key != "auto_map"
    }


def harmless_missing(model: nn.Module, keys: Sequence[str]) -> list[str]:
    """Those of the model's `keys` that a file may lack, according to a transformers model in it."""
    return _declared(model, keys, _DECLARED_MISSING, [_TRAINING_ONLY])


def harmless_extra(model: nn.Module, keys: Sequence[str]) -> list[str]:
    """Those of a file's `keys` that a transformers model in `model` has no use for."""
    buffers = [name for name, _ in model.named_buffers()]
    computed = [name for name in _FORMER_WEIGHTS if any(buffer.endswith(name) for buffer in buffers)]
    return _declared(model, keys, _DECLARED_EXTRA, [rf"(^|\.){re.escape(name)}$" for name in computed])


def _declared(model: nn.Module, keys: Sequence[str], attribute: str, always: Iterable[str]) -> list[str]:
    """The `keys` that match a pattern of a module above them."""
    found: set[str] = set()
    for path, module in model.named_modules():
        if hasattr(module, attribute):
            prefix = f"{path}." if path else ""
            for pattern in (*(getattr(module, attribute) or ()), *always):
                found.update(key for key in keys if key.startswith(prefix) and re.search(pattern, key[len(prefix) :]))
    return sorted(found)


def with_models_names(state: Mapping[str, Any], model: nn.Module) -> Mapping[str, Any]:
    """`state` under the keys of `model`, if that has a `base_model_prefix`.

    A published file may be of the bare network or of the network with a head, which differ by that prefix.
    """
    base = getattr(model, "base_model_prefix", None)
    if not (isinstance(base, str) and base):
        return state
    own = model.state_dict().keys()
    prefix = f"{base}."
    renamings = [
        {key: _current_name(change(key), own) for key in state}
        for change in (lambda key: key, lambda key: prefix + key, lambda key: key.removeprefix(prefix))
    ]
    best = max(renamings, key=lambda mapping: len(own & mapping.values()))
    renamed = rename_state(state, best) if len(set(best.values())) == len(best) else state
    if _has_new_layout(renamed, model):
        # A subclass with its own constructor, or an older release, cannot do this. The keys are then reported.
        with contextlib.suppress(Exception):
            return _converted_by_library(state, model)
    return renamed


def _has_new_layout(state: Mapping[str, Any], model: nn.Module) -> bool:
    """Whether a tensor that the model lacks has the shape of one that the file lacks, as after a renaming."""
    own = model.state_dict()
    missing, extra = (
        {value.shape for key, value in one.items() if key not in other and isinstance(value, Tensor)}
        for one, other in ((own, state), (state, own))
    )
    return not missing.isdisjoint(extra)


def _converted_by_library(state: Mapping[str, Any], model: Any) -> dict[str, Any]:
    """Since version 5 the library renames, splits and joins the tensors of many published files as it loads them."""
    dtype = reduce(torch.promote_types, (value.dtype for value in state.values() if value.is_floating_point()))
    config = copy.deepcopy(model.config)
    options = {"config": config, "state_dict": dict(state), "dtype": dtype, "output_loading_info": True}
    loaded, info = type(model).from_pretrained(None, **options)
    converted = {key: value for key, value in loaded.state_dict().items() if key not in info["missing_keys"]}
    return converted | {key: state.get(key) for key in sorted(info["unexpected_keys"])}


def _current_name(key: str, own: Any) -> str:
    for old, new in _OLD_NAMES.items():
        if key.endswith(old) and key not in own:
            return key.removesuffix(old) + new
    return key
