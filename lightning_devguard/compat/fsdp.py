"""The private names behind FSDP's `use_orig_params=False`. `tests/save/test_flat_parameters.py` pins each one.

In that mode a wrapped layer has one flat parameter. Its layers' own parameters become plain attributes, which are views
of memory that FSDP frees after each use. Reading one then ends the process.
"""

from collections.abc import Iterable

from torch import nn

from lightning_devguard.compat.torch import PARAMETERS

_FLAT_PARAMETER = "_flat_param"


def flattened_parameters(layers: Iterable[nn.Module]) -> dict[int, set[str]]:
    """The names of the attributes that stand for parameters, by the id of their layer."""
    names: dict[int, set[str]] = {}
    for layer in layers:
        parameters = getattr(layer, PARAMETERS)  # a scripted layer's table has no `get`
        if _FLAT_PARAMETER in parameters:
            flat = parameters[_FLAT_PARAMETER]
            for place in (*flat._param_infos, *flat._shared_param_infos):
                names.setdefault(id(place.module), set()).add(place.param_name)
    return names
