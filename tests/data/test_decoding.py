import pytest

from silotune.errors import InputError
from silotune.io.decoding import decode, is_valid

TEXT = 'name = "Zoë – café"\n'  # noqa: RUF001


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_detects_the_encoding(encoding):
    assert decode(TEXT.encode(encoding), "f") == TEXT


def test_one_pasted_line_does_not_change_the_others():
    assert decode("café\n".encode() + "naïve\n".encode("cp1252"), "f") == "café\nnaïve\n"


def test_another_script_is_refused_unless_named():
    raw = "ok\nпривет\n".encode("cp1251")  # noqa: RUF001
    with pytest.raises(InputError, match=r"f, line 2: .* Save the file as UTF-8"):
        decode(raw, "f")
    assert decode(raw, "f", "cp1251").split() == ["ok", "привет"]
    assert [is_valid(line) for line in decode(raw, "f", keep_invalid=True).split()] == [True, False]


def test_a_wrong_encoding_names_the_line():
    with pytest.raises(InputError, match="line 2: the text is not valid utf-8"):
        decode(b"a\ncaf\xe9\n", "f", "utf-8")


@pytest.mark.parametrize("encoding", ["klingon", "base64"])
def test_an_unknown_encoding(encoding):
    with pytest.raises(InputError, match="unknown encoding"):
        decode(b"a", "f", encoding)
