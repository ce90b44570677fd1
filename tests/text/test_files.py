import pytest

from noria.base.errors import NoriaError
from noria.text.files import decode_text

TEXT = "Grüße aus Köln 🦙\n\nzweite Zeile\n"


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [(mark, name) for mark in ("", "\ufeff") for name in ("utf-8", "utf-16-le", "utf-16-be")]
    + [("\ufeff", "utf-32-le"), ("\ufeff", "utf-32-be")],
)
def test_as_people_save_it(mark, encoding, ending):
    assert decode_text((mark + TEXT.replace("\n", ending)).encode(encoding), "f") == TEXT


def test_an_empty_file():
    assert decode_text(b"", "f") == decode_text(b"\xef\xbb\xbf", "f") == ""


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("one\nKöln".encode("cp1252"), "line 2 has the byte 0xF6"),
        (TEXT.encode("utf-16")[:-1], "not UTF-16-LE"),
        ("plain".encode("utf-32-le"), "zero bytes"),
        (b"GGUF\x03\0\0\0", "zero bytes"),
        (b"%PDF-1.4\nplain enough", "PDF"),
        (b"PK\x03\x04", "zip"),
    ],
)
def test_anything_else_is_refused(data, cause):
    with pytest.raises(NoriaError, match=f"notes.txt .*{cause}.*UTF-8"):
        decode_text(data, "notes.txt")
