"""Launch a kernel that Triton has launched before, without Triton's search for it.

That search takes most of a launch's time, and a prompt makes thousands of launches.
"""

from collections.abc import Hashable
from typing import Any

from torch import Tensor
from triton.compiler import CompiledKernel

_MOST_ALIGNMENT = 256
_MOST_VARIANTS = 512


class CompiledVariants:
    """One kernel's compiled variants, by a key that tells apart all that Triton does.

    That is each tensor's type and alignment, the width of each unspecialised integer, and the
    value of every other argument.
    """

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel
        self._variants: dict[Hashable, tuple[Any, list[Any]]] = {}
        self._is_unspecialised: list[bool] = []

    def launch(
        self, grid: tuple[int, ...], arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> None:
        """Do `kernel[grid](*arguments, **options)`."""
        if variant := self._variants.get(self._key(arguments, options)):
            compiled, named = variant
            compiled[(*grid, 1, 1)](*arguments, *named)
            return
        compiled = self._kernel[grid](*arguments, **options)
        if isinstance(compiled, CompiledKernel):  # Triton's interpreter compiles nothing.
            parameters = self._kernel.params
            self._is_unspecialised = [each.do_not_specialize for each in parameters]
            named = [options.get(each.name, each.default) for each in parameters[len(arguments) :]]
            if len(self._variants) == _MOST_VARIANTS:
                self._variants.clear()
            self._variants[self._key(arguments, options)] = compiled, named

    def _key(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> Hashable:
        key: list[Any] = [*options.items()]
        for value, is_unspecialised in zip(arguments, self._is_unspecialised, strict=False):
            kind = type(value)
            if kind is int:
                key.append((-(2**31) <= value < 2**31) if is_unspecialised else value)
            elif isinstance(value, Tensor):
                address = value.data_ptr() | _MOST_ALIGNMENT
                key.append((value.dtype, address & -address))
            else:
                key.append((kind, value))
        return tuple(key)
