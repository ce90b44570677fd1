"""The fixed value tables that the IQ and FP4 types index, as the `gguf` package gives them."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

GRID_TYPES = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")
_NIBBLE_VALUES = {"IQ4_NL": "IQ4_NL", "IQ4_XS": "IQ4_NL", "MXFP4": "MXFP4", "NVFP4": "MXFP4"}
_FIRST_SIGN_BITS = {"IQ2_XXS": 0, "IQ2_XS": 1}
"""Where seven signs start in the byte by which the GPU looks them up."""
_IQ3_ZEROS = {"IQ3_XXS": 128, "IQ3_S": 15}


class Widening(NamedTuple):
    """How the GPU makes a word of a 16-bit entry: it multiplies, and keeps the bits of a mask."""

    factor: int
    mask: int

    def entries_for(self, words: NDArray[np.uint32]) -> NDArray[np.uint16]:
        """The entries that widen to these words. Products have carries, so all are tried."""
        widened = np.arange(1 << 16) * self.factor & self.mask
        found, entries = np.unique(widened, return_index=True)
        places = np.searchsorted(found, words)
        assert np.array_equal(found[places], words)
        return np.array(entries[places], np.uint16)


WIDENINGS = {
    "IQ1_S": Widening(0x8008, 0x78787878),
    "IQ1_M": Widening(0x8008, 0x78787878),
    "IQ3_S": Widening(0x2002, 0x1E1E1E1E),
}


def codebook(type_name: str) -> NDArray[np.int8]:
    """A type's lookup table: `[entries, 4 or 8]` for a grid, `[16]` for 4 bits, or else empty."""
    if type_name not in (*GRID_TYPES, *_NIBBLE_VALUES):
        return np.zeros(0, np.int8)
    from gguf import quants

    if type_name in _NIBBLE_VALUES:
        return np.array(getattr(quants, _NIBBLE_VALUES[type_name]).kvalues, np.int8)
    layout = getattr(quants, type_name)
    layout.init_grid()
    return np.array(layout.grid.reshape(layout.grid_shape), np.int8)


def packed_codebook(type_name: str) -> NDArray[np.uint8]:
    """A type's lookup table as the GPU reads it. A grid's entry is, or widens to, these four bytes:

    - IQ1: byte `i` has weight `i`, plus 1, from bit 3, and weight `i + 4` likewise from bit 5.
    - IQ2_XXS and IQ2_XS: a nibble for each weight, with 0, 1 or 2 for its size. They store seven
      signs for eight weights, so row `n` has all eight for the byte `n`, in bit 2 of its nibbles.
    - IQ2_S has only two bytes, whose nibbles have the sizes of weights 0 and 2, 1 and 3, and so on.
    - IQ3: the codes of four positive weights.

    Row `n` has the entries `n`, `n + 256` and so on. A 4-bit type has the sizes of its 16 values.
    """
    values = codebook(type_name).astype(np.int64)
    if type_name in ("IQ1_S", "IQ1_M"):
        packed = ((values[:, :4] + 1) << 3) | ((values[:, 4:] + 1) << 5)
    elif type_name.startswith("IQ2"):
        nibbles = np.searchsorted(np.unique(values), values)
        if type_name in _FIRST_SIGN_BITS:
            rows = np.arange(len(values))[:, None] % 256
            seven = (rows >> (_FIRST_SIGN_BITS[type_name] + np.arange(7))) & 1
            nibbles |= np.column_stack([seven, seven.sum(1) % 2]) << 2
        else:
            nibbles = nibbles[:, [0, 1, 4, 5]] | (nibbles[:, [2, 3, 6, 7]] << 2)
        packed = nibbles[:, 0::2] | (nibbles[:, 1::2] << 4)
    else:
        packed = np.abs(values) + _IQ3_ZEROS.get(type_name, 0)
    table = np.array(packed, np.uint8).ravel()
    if type_name not in GRID_TYPES:
        return table
    entries = table.view(f"u{packed.shape[1]}")
    if widening := WIDENINGS.get(type_name):
        entries = widening.entries_for(entries)
    return entries.reshape(-1, 256).T.ravel().view(np.uint8)
