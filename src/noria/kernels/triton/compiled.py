"""Launch a kernel that Triton has launched before, without Triton's search for it.

That search and Triton's hooks for profilers take most of a launch's time, and a prompt makes
thousands of launches.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from triton import JITFunction
from triton.compiler import CompiledKernel
from triton.runtime import driver

_MOST_ALIGNMENT = 256
_MOST_VARIANTS = 512
_NO_HOOKS = (None, None, None)


class _Places:
    """The positions of those arguments that a key does not hold by value, given all their types."""

    def __init__(self, types: Sequence[type], parameters: Sequence[Any]) -> None:
        self.tensors = [at for at, kind in enumerate(types) if issubclass(kind, Tensor)]
        self.functions = [at for at, kind in enumerate(types) if kind is JITFunction]
        self.unspecialised = [
            at for at, kind in enumerate(types) if kind is int and parameters[at].do_not_specialize
        ]


class _Variant(NamedTuple):
    """A loaded kernel. Its `run` takes a grid, a stream, `handles`, the arguments and `named`."""

    run: Callable[..., object]
    stream: Callable[[], int]
    handles: tuple[Any, ...]
    named: list[Any]


class CompiledVariants:
    """One kernel's compiled variants, by a key that tells apart all that Triton does.

    That is each tensor's type and alignment, the width of each unspecialised integer, and the
    type and value of every other argument.
    """

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel
        self._variants: dict[Hashable, _Variant] = {}
        self._places: dict[tuple[type, ...], _Places] = {}

    def launch(
        self, grid: tuple[int, ...], arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> None:
        """Do `kernel[grid](*arguments, **options)`."""
        types = tuple(map(type, arguments))
        places = self._places.get(types)
        if places and (variant := self._variants.get(_key(places, arguments, options))):
            run, stream, handles, named = variant
            run(*(*grid, 1, 1)[:3], stream(), *handles, *arguments, *named)
            return
        compiled = self._kernel[grid](*arguments, **options)
        if isinstance(compiled, CompiledKernel):  # Triton's interpreter compiles nothing.
            parameters = self._kernel.params
            places = self._places.setdefault(types, _Places(types, parameters))
            named = [options.get(each.name, each.default) for each in parameters[len(arguments) :]]
            if len(self._variants) == _MOST_VARIANTS:
                self._variants.clear()
            stream = partial(driver.active.get_current_stream, driver.active.get_current_device())
            handles = compiled.function, compiled.packed_metadata, *_NO_HOOKS
            variant = _Variant(compiled.run, stream, handles, named)
            self._variants[_key(places, arguments, options)] = variant


def _key(places: _Places, arguments: tuple[Any, ...], options: dict[str, Any]) -> Hashable:
    key: list[Any] = [*arguments, places, *options, *options.values()]
    for at in places.tensors:
        tensor = key[at]
        address = tensor.data_ptr() | _MOST_ALIGNMENT
        key[at] = tensor.dtype, address & -address
    for at in places.unspecialised:
        key[at] = -(2**31) <= key[at] < 2**31
    for at in places.functions:
        key[at] = key[at].fn  # Triton's wrapper takes a lock to give its hash.
    return tuple(key)
