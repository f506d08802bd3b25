"""Look inside a module that Lightning Fabric has wrapped. `tests/parity/test_compare.py` exercises these names."""

from typing import Any

from torch import nn


def unwrap_fabric(model: nn.Module) -> tuple[nn.Module, Any]:
    """The user's own module, and the precision plugin that the wrapper calls it under. None if there is no wrapper.

    Fabric's public `is_wrapped` knows only the wrapper of its own package, of which there are two.
    """
    if not any(cls.__name__ == "_FabricModule" for cls in type(model).__mro__):
        return model, None
    wrapper: Any = model
    return wrapper.module, wrapper._strategy.precision
