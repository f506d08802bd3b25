"""A test vector, and the plain data that it is stored as. Reading one runs no code."""

import base64
import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from lightning_devguard.vector import inputs
from lightning_devguard.vector.limits import WIDEST_LIMIT, output_limit
from lightning_devguard.vector.numbers import LAYER_WIDTH, OUTPUT_WIDTH, Sketch

VERSION = 1
MOST_BYTES = 1 << 20
MOST_PROBES = 16
_WIDEST_STORED = 2 * WIDEST_LIMIT  # a stored gain is rounded


class VectorError(Exception):
    """A stored vector cannot be used. The text completes the sentence "the test vector ..."."""


@dataclass(frozen=True)
class Layer:
    """One module of the trained model. All but its path only serve to explain a difference.

    Attributes:
        kind: Its class and settings, as `print(model)` shows them.
        parameters: How many it has, with those of the modules inside it.
        weights: Of its saved tensors, without those of the recorded layers inside it.
    """

    kind: str
    parameters: int
    weights: Sketch | None


@dataclass(frozen=True)
class Output:
    shape: tuple[int, ...]
    sketch: Sketch


@dataclass(frozen=True)
class Probe:
    """One call of the model, or of a network inside it, with synthetic arguments.

    Attributes:
        path: Of the module that is called; "" for the whole model.
        arguments: The description of `(args, kwargs)`.
        outputs: The tensors that it returned, by their place in the returned value.
        layer_outputs: What the layers returned, by their paths in the whole model and in the order of finishing.
        gain: By what factor rounding errors in the layers grow on their way to the outputs.
    """

    path: str
    arguments: inputs.Description
    outputs: dict[str, Output]
    layer_outputs: dict[str, Sketch]
    gain: float


@dataclass(frozen=True)
class TestVector:
    """What one file's model computed when it passed its check.

    Attributes:
        gaps: The modules that validation ran and that no probe covers, each with the reason.
        versions: Of Python and of the libraries that the model's classes come from.
    """

    __test__ = False  # pytest would take the class for a test

    probes: list[Probe]
    layers: dict[str, Layer]
    gaps: dict[str, str]
    versions: dict[str, str]


def encode_sketch(sketch: Sketch) -> str:
    numbers = np.array([sketch.norm, *sketch.sums], "<f4")
    return f"{sketch.count} {base64.b64encode(numbers.tobytes()).decode()}"


def decode_sketch(text: str, width: int) -> Sketch:
    count, encoded = text.split()
    numbers = np.frombuffer(base64.b64decode(encoded), "<f4").astype(np.float64)
    if len(numbers) != 1 + width:
        raise ValueError("a sketch has the wrong length")
    return Sketch(int(count), float(numbers[0]), numbers[1:])


def _canonical(content: Any) -> bytes:
    return json.dumps(content, separators=(",", ":")).encode()


def to_plain(vector: TestVector) -> dict[str, Any]:
    """Lists stand wherever order matters, and a probe names a layer by its position in `layers`."""
    position = {path: index for index, path in enumerate(vector.layers)}
    layers = [
        [path, layer.kind, layer.parameters, encode_sketch(layer.weights) if layer.weights else None]
        for path, layer in vector.layers.items()
    ]
    probes = [
        {
            "path": probe.path,
            "arguments": probe.arguments,
            "outputs": [[place, list(one.shape), encode_sketch(one.sketch)] for place, one in probe.outputs.items()],
            "layer_outputs": [[position[path], encode_sketch(one)] for path, one in probe.layer_outputs.items()],
            "gain": probe.gain,
        }
        for probe in vector.probes
    ]
    content = {"probes": probes, "layers": layers, "gaps": vector.gaps, "versions": vector.versions}
    return {"version": VERSION, "sha256": hashlib.sha256(_canonical(content)).hexdigest(), "content": content}


def from_plain(plain: Any) -> TestVector:
    """Raises VectorError."""
    try:
        if plain["version"] > VERSION:
            raise VectorError("was made by a newer lightning-devguard")
        text = _canonical(plain["content"])
        if len(text) > MOST_BYTES:
            raise VectorError(f"is too large: it has {len(text):,} bytes, and the limit is {MOST_BYTES:,}")
        if hashlib.sha256(text).hexdigest() != plain["sha256"]:
            raise VectorError("is damaged: its checksum does not match")
        return _vector(plain["content"])
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise VectorError("is damaged") from error


def _vector(content: Mapping[str, Any]) -> TestVector:
    layers = {
        str(path): Layer(str(kind), int(parameters), decode_sketch(weights, LAYER_WIDTH) if weights else None)
        for path, kind, parameters, weights in content["layers"]
    }
    if len(content["probes"]) > MOST_PROBES:
        raise VectorError(f"is too large: it has more than {MOST_PROBES} inputs")
    probes = [_probe(plain, list(layers)) for plain in content["probes"]]
    if not all(path in layers for path in ("", *(probe.path for probe in probes))):
        raise ValueError("a probe names no layer")
    gaps = {str(path): str(reason) for path, reason in content["gaps"].items()}
    versions = {str(name): str(version) for name, version in content["versions"].items()}
    return TestVector(probes, layers, gaps, versions)


def _probe(plain: Mapping[str, Any], paths: list[str]) -> Probe:
    elements = inputs.count_elements(plain["arguments"])
    if elements > inputs.MOST_ELEMENTS:
        raise VectorError(f"is too large: its input has {elements:,} values, and the limit is {inputs.MOST_ELEMENTS:,}")
    outputs = {
        str(place): Output(tuple(shape), decode_sketch(text, OUTPUT_WIDTH)) for place, shape, text in plain["outputs"]
    }
    gain = float(plain["gain"])
    if not outputs or not all(one.sketch.is_finite for one in outputs.values()) or output_limit(gain) > _WIDEST_STORED:
        raise ValueError("any model would pass this probe")
    layer_outputs = {paths[index]: decode_sketch(text, LAYER_WIDTH) for index, text in plain["layer_outputs"]}
    return Probe(str(plain["path"]), plain["arguments"], outputs, layer_outputs, gain)
