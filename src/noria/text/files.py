"""Text files as people save them."""

import codecs

from noria.base.errors import NoriaError

# UTF-32's little-endian mark starts with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF8, "UTF-8"),
    (codecs.BOM_UTF32_LE, "UTF-32-LE"),
    (codecs.BOM_UTF32_BE, "UTF-32-BE"),
    (codecs.BOM_UTF16_LE, "UTF-16-LE"),
    (codecs.BOM_UTF16_BE, "UTF-16-BE"),
)
_DOCUMENTS = ((b"%PDF-", "a PDF"), (b"PK\x03\x04", "a zip archive or an office document"))


def decode_text(data: bytes, source: str) -> str:
    """The text, without a byte order mark and with `\\n` for line ends. `source` is for errors."""
    for signature, kind in _DOCUMENTS:
        if data.startswith(signature):
            raise NoriaError(f"{source} is {kind}. Save its text as a plain UTF-8 file.")
    mark, encoding = next(
        (entry for entry in _MARKS if data.startswith(entry[0])), (b"", _unmarked_encoding(data))
    )
    data = data.removeprefix(mark)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding).count("\n") + 1
        raise NoriaError(
            f"{source} is not {encoding} text: line {line} has the byte "
            f"0x{data[error.start]:02X}. Save it as UTF-8."
        ) from None
    if "\0" in text:
        raise NoriaError(f"{source} holds zero bytes, so it is not plain text. Save it as UTF-8.")
    return text.replace("\r\n", "\n") if "\n" in text else text.replace("\r", "\n")


def _unmarked_encoding(data: bytes) -> str:
    """UTF-8 text has no zero bytes. In UTF-16, most of a Latin text's high bytes are zero."""
    for high, encoding in ((data[1::2], "UTF-16-LE"), (data[::2], "UTF-16-BE")):
        if len(data) % 2 == 0 and 2 * high.count(0) > len(high):
            return encoding
    return "UTF-8"
