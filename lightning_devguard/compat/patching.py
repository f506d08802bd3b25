"""Replace an attribute or step into a method for a while, and leave no trace of it."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

ContextFactory = Callable[[], contextlib.AbstractContextManager[Any]]
_ABSENT = object()


@contextlib.contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute in `owner`'s own namespace, and leave that namespace as it was."""
    before = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if before is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, before)


class WrappedMethod:
    """Stands in for a method. A copy or pickle of its owner gets the plain method back, and none of the guard."""

    def __init__(self, through: Callable[..., Any], method: Callable[..., Any], name: str, hides_own: bool) -> None:
        self.through: Callable[..., Any] | None = through
        self.method = method
        self.name = name
        self.hides_own = hides_own

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.through(self.method, *args, **kwargs) if self.through else self.method(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        if not self.hides_own and self.name != getattr(self.method, "__name__", self.name):
            # Pickle looks a method up by its function's name, which a decorator may have changed. The copy of the owner
            # has no attributes of its own yet, so this finds the class's method.
            return getattr, (self.method.__self__, self.name)  # type: ignore[attr-defined]
        return functools.partial, (self.method,)


def _comes_from_the_class(owner: Any, name: str, method: Any) -> bool:
    """`vars` is the last resort. Asking for it slows every later method call on `owner`, which shows in a tiny step."""
    is_bound = isinstance(method, MethodType) and method.__self__ is owner
    return (is_bound and method.__func__ is getattr(type(owner), name, None)) or name not in vars(owner)


@contextlib.contextmanager
def wrap_method(owner: Any, name: str, through: Callable[..., Any]) -> Iterator[WrappedMethod]:
    """Send the calls of a method to `through(method, *args, **kwargs)`. Several wrappers may end in any order."""
    method = getattr(owner, name)
    wrapper = WrappedMethod(through, method, name, hides_own=not _comes_from_the_class(owner, name, method))
    setattr(owner, name, wrapper)
    try:
        yield wrapper
    finally:
        wrapper.through = None
        while isinstance(outer := getattr(owner, name, None), WrappedMethod) and outer.through is None:
            if outer.hides_own:
                setattr(owner, name, outer.method)
            else:
                delattr(owner, name)
