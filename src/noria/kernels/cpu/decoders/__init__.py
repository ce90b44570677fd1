"""One decoder for each type, and the walk along a row that every kernel shares."""

from collections.abc import Callable, Iterator, Mapping

from noria.formats.tensor_types import TYPES, TensorType
from noria.kernels.cpu.decoders import codebook, k_quants, simple
from noria.kernels.cpu.decoders.span import Span, span_weights
from noria.kernels.cpu.decoders.weights import Codes, Floats
from noria.kernels.cpu.jit.ir import Value
from noria.kernels.cpu.scratch import GROUP

DECODERS: Mapping[str, Callable[[Span], Codes | Floats]] = {
    name.upper(): decoder
    for module in (simple, k_quants, codebook)
    for name, decoder in vars(module).items()
    if name.islower() and name.upper() in TYPES
}
"""A type's decoder is the function that has its name in lower case."""


def span_bytes(kind: TensorType) -> int:
    """The bytes that one span of this type takes in a row."""
    return kind.bytes_for(span_weights(kind))


def spans(kind: TensorType, inputs: Value) -> Iterator[tuple[Value, Callable[..., Codes | Floats]]]:
    """Write a loop over a row's whole spans, then a branch for a last short one.

    Yields the span's number, and a function that decodes it from the address of any row. Given
    the addresses of several rows, it decodes them side by side.
    """
    f, size = inputs.function, span_weights(kind)

    def decoder(index: Value, groups: Value | None) -> Callable[..., Codes | Floats]:
        decode, offset = DECODERS[kind.name], index * span_bytes(kind)
        return lambda *rows: decode(Span(kind, [row + offset for row in rows], groups))

    with f.range(0, inputs // size) as index:
        yield index, decoder(index, None)
    if kind.block_weights < size:
        with f.when(inputs % size > 0):
            yield inputs // size, decoder(inputs // size, inputs % size // GROUP)
