"""Name the first layer that differs from the test vector, and say whether its weights or its code are the cause."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from lightning_devguard.findings import Finding, dtype_name, format_names
from lightning_devguard.state import modules
from lightning_devguard.vector import layers as layer_facts
from lightning_devguard.vector.format import Layer, TestVector
from lightning_devguard.vector.limits import OUTPUT_LIMIT
from lightning_devguard.vector.match import Subject, relative
from lightning_devguard.vector.numbers import LAYER_WIDTH, distance, sketch
from lightning_devguard.vector.trace import Trace

CODE_CHANGED = "code-changed"
OTHER_WEIGHTS = "other-weights"
TRAIN_MODE = "train-mode"
_SAME_WEIGHTS = 1e-5
_LOAD_THE_WEIGHTS = "load this file's weights with load_model(model, path), which accounts for every key."
_RESTORE = "restore {} that the file was trained with, or train again with the new ones."


def _effect(subject: Subject, now: Trace, error: float, limit: float) -> str:
    """A sentence on the difference in the output."""
    output = f"the output of {subject.path}" if subject.path else "the model's output"
    if math.isfinite(error):
        return f"On the test vector, {output} is off by {error:.2g} (relative; the limit is {limit:.2g})."
    if not all(one.sketch.is_finite for one in now.outputs.values()):
        return f"On the test vector, {output} holds NaN or infinity."
    old, new = (format_names(str(one.shape) for one in side.values()) for side in (subject.probe.outputs, now.outputs))
    return f"On the test vector, the shape of {output} was {old} and is now {new or 'empty'}."


def _first_difference(subject: Subject, now: Trace, error: float, limit: float) -> str:
    """The recorded path of the first layer that differs, or else that of the probed module.

    A small difference may grow on its way to the output, so a layer is held to a tighter limit than the output.
    """
    layer_limit = min(limit, max(limit / 10, error / 100))
    for path, recorded in subject.probe.layer_outputs.items():
        if path in now.layer_outputs and distance(recorded, now.layer_outputs[path]) > layer_limit:
            return path
    return subject.probe.path


def _owner_of_other_weights(subject: Subject, vector: TestVector, first: str) -> str | None:
    """`first`, or a module around it, if its weights have the recorded size and other values."""
    tensors = layer_facts.tensors_by_layer(subject.module, vector.layers, subject.probe.path)
    for path in (first, *layer_facts.ancestors(first)):
        if path in vector.layers and _has_other_values(vector.layers[path], tensors.get(path)):
            return path
    return None


def _has_other_values(recorded: Layer, tensors: list[Tensor] | None) -> bool:
    if recorded.weights is None or not tensors or recorded.weights.count != sum(one.numel() for one in tensors):
        return False
    rounding = max(_SAME_WEIGHTS, *(2 * torch.finfo(tensor.dtype).eps for tensor in tensors))
    return distance(recorded.weights, sketch(tensors, LAYER_WIDTH)) > rounding


def _other_weights(subject: Subject, path: str, effect: str) -> Finding:
    message = f"{_named(subject, path)} has other weights than the file. {effect}"
    return Finding("error", OTHER_WEIGHTS, subject.own_name(path) or "forward", message, _LOAD_THE_WEIGHTS)


def other_embeddings(subject: Subject, vector: TestVector) -> Finding | None:
    """For a model whose outputs agree. One input reaches nearly all other weights, but few rows of an embedding."""
    for name, layer in modules.layers(subject.module).items():
        path = modules.join(subject.probe.path, name)
        if not isinstance(layer, (nn.Embedding, nn.EmbeddingBag)) or path not in vector.layers:
            continue
        if _has_other_values(vector.layers[path], [layer.weight]):
            return _other_weights(subject, path, "They differ in rows that the test vector does not look up.")
    return None


def _layer(subject: Subject, recorded_path: str) -> nn.Module:
    return modules.layers(subject.module)[relative(recorded_path, subject.probe.path)]


def _named(subject: Subject, recorded_path: str) -> str:
    class_name = type(_layer(subject, recorded_path)).__name__
    name = subject.own_name(recorded_path)
    return f"{name} ({class_name})" if name else class_name


def _where(subject: Subject, vector: TestVector, now: Trace, first: str) -> str:
    """A sentence on where the code has changed."""
    order = list(subject.probe.layer_outputs)
    old_kind = vector.layers[first].kind
    new_kind = layer_facts.kind(_layer(subject, first))
    if first == subject.probe.path and order:
        return f"No layer that kept its name differs, so the change is in the forward of {_named(subject, first)}."
    found = f"{_named(subject, first)} is the first layer whose output differs"
    if old_kind != new_kind:
        return f"{found}: it was {old_kind} and is now {new_kind}."
    before = order[order.index(first) - 1] if first in order[1:] else None
    if before is not None and before not in now.layer_outputs:
        return f"{found}, and {subject.own_name(before)}, which came just before it, is no longer called."
    return f"{found}, so the change is in that layer or in the code that leads to it."


def _swap(recorded: Layer, layer: nn.Module | None) -> str:
    """Such as "was ReLU and is now GELU", if one of torch's activations has replaced another."""
    old = recorded.kind.partition("(")[0]
    new = type(layer).__name__
    is_swapped = old != new and layer_facts.is_activation(old) and layer_facts.is_activation(new)
    return f"was {old} and is now {new}" if is_swapped else ""


def change_beyond_the_probes(layers: Mapping[str, nn.Module], vector: TestVector, part: str) -> tuple[Finding, ...]:
    """An error for a layer that validation ran and no probe does, such as a second head, if it has plainly changed."""
    reached = {path for probe in vector.probes for path in (probe.path, *probe.layer_outputs)}
    reached |= {holder for probe in vector.probes for holder in layer_facts.ancestors(probe.path)}
    for path, recorded in vector.layers.items():
        name = relative(path, part)
        if path in reached or not modules.is_under(path, part) or name not in layers:
            continue
        if swap := _swap(recorded, layers[name]):
            message = f"The code has changed since the file was saved: {name}, which validation ran, {swap}."
            return (Finding("error", CODE_CHANGED, name, message, _RESTORE.format("the code and settings")),)
        if _has_other_values(recorded, layer_facts.tensors_by_layer(layers[name], vector.layers, path).get(path)):
            message = f"{name}, which validation ran, has other weights than the file."
            return (Finding("error", OTHER_WEIGHTS, name, message, _LOAD_THE_WEIGHTS),)
    return ()


def swapped_activations(subject: Subject, vector: TestVector) -> tuple[Finding, ...]:
    """A note for a model that has passed. Two activations may agree on one input and not on the next."""
    layers = modules.layers(subject.module)
    for path in subject.probe.layer_outputs:
        if swap := _swap(vector.layers[path], layers.get(relative(path, subject.probe.path))):
            name = subject.own_name(path)
            message = f"{name} {swap}. They agree on the test vector, but may not on other inputs."
            return (Finding("note", "layer-changed", name, message),)
    return ()


def versions_sentence(vector: TestVector) -> str:
    changed = layer_facts.changed_versions(vector.versions)
    return f"These versions have changed since the file was saved: {', '.join(changed)}." if changed else ""


def explain_difference(subject: Subject, vector: TestVector, now: Trace, error: float, limit: float) -> Finding:
    first = _first_difference(subject, now, error, limit)
    effect = _effect(subject, now, error, limit)
    lead = "The code has changed since the file was saved."
    if (dtype := modules.float_dtype(subject.module)) in modules.HALF:
        lead = f"The code has changed since the file was saved, or the model does not bear {dtype_name(dtype)}."
        effect += " To rule out the cast, verify the model in float32."
    if (owner := _owner_of_other_weights(subject, vector, first)) is not None:
        return _other_weights(subject, owner, effect)
    versions = versions_sentence(vector)
    sentences = [lead, _where(subject, vector, now, first), effect, versions]
    fix = _RESTORE.format("the code, settings and library versions" if versions else "the code and settings")
    return Finding("error", CODE_CHANGED, subject.own_name(first) or "forward", " ".join(sentences).strip(), fix)


def explain_train_mode(subject: Subject, training: list[str], now: Trace | None) -> Finding:
    """`training` has the recorded paths of the layers in train mode. `now` is None if the call raised in that mode."""
    first = subject.probe.path if now is None else _first_difference(subject, now, math.inf, OUTPUT_LIMIT)
    path = first if first in training else training[0]
    message = (
        f"{_named(subject, path)} is in train mode, and that changes the output. "
        "In eval mode the model computes what it did in training's validation."
    )
    return Finding("error", TRAIN_MODE, subject.own_name(path) or "forward", message, "call model.eval() first.")
