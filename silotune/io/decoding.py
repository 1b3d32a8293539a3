"""Bytes to text, for files as editors and spreadsheets save them."""

import codecs
import re

from silotune.errors import InputError

# UTF-32 comes first, because its little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# Western languages do not put four accented letters in a row. Cyrillic, Greek and East Asian code pages look just so.
_OTHER_SCRIPT = re.compile(rb"[\xc0-\xff]{4}")
_FENCE = re.compile(r"\s*```\w* *\n")
_SURROGATE = re.compile("[\ud800-\udfff]")


def decode(raw: bytes, source: str, encoding: str | None = None, *, keep_invalid: bool = False) -> str:
    """The text of a file, without its byte-order mark.

    Unless `encoding` names one, the file is UTF-16 or UTF-32 if it looks so. Otherwise each line is UTF-8 or, failing
    that, Windows-1252. Choosing by the line keeps one pasted line from changing how all others are read.

    Bytes that fit no encoding are an error. With `keep_invalid` they become lone surrogates where the encoding allows,
    so that the caller can refuse just the rows that hold them.
    """
    encoding = encoding or _wide_encoding(raw)
    if encoding:
        return _decode_as(raw, source, encoding, keep_invalid).lstrip("\ufeff")
    raw = raw.removeprefix(codecs.BOM_UTF8)
    try:
        return raw.decode().lstrip("\ufeff")
    except UnicodeDecodeError:
        lines = [_decode_line(line) for line in raw.splitlines(keepends=True)]
    for number, line in enumerate(() if keep_invalid else lines, 1):
        if not is_valid(line):
            raise InputError(f"{source}, line {number}: the text is not UTF-8 or Windows-1252. Save the file as UTF-8.")
    return "".join(lines)


def unix_lines(text: str) -> str:
    # DOS-era exporters end the file with Ctrl-Z.
    return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")


def unfenced(text: str) -> str:
    """Without the Markdown fence that comes along when a file is copied from a page. Lines keep their numbers."""
    opening = _FENCE.match(text)
    if opening and (body := text.rstrip()).endswith("\n```"):
        return "\n" * opening[0].count("\n") + body[opening.end() : -3]
    return text


def is_valid(text: str) -> bool:
    """False for text with a lone surrogate, which tokenizers and UTF-8 both refuse."""
    return text.isascii() or not _SURROGATE.search(text)


def _wide_encoding(raw: bytes) -> str | None:
    for mark, encoding in _MARKS:
        if raw.startswith(mark):
            return encoding
    # In UTF-16, every ASCII character brings a zero byte, always on the same side.
    start = raw[:256]
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if 0 in start[:4] and max(even, odd) > max(len(start) // 16, 4 * min(even, odd), 1):
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def _decode_as(raw: bytes, source: str, encoding: str, keep_invalid: bool) -> str:
    try:
        wide = codecs.lookup(encoding).name.startswith(("utf-16", "utf-32"))
        lenient = "surrogatepass" if wide else "surrogateescape"
        return raw.decode(encoding, lenient if keep_invalid else "strict")
    except UnicodeDecodeError as error:
        line = raw[: error.start].decode(encoding, "replace").count("\n") + 1
        raise InputError(
            f"{source}, line {line}: the text is not valid {encoding}. Save the file as UTF-8, or correct `encoding`."
        ) from None
    except (LookupError, ValueError):
        raise InputError(f'{source}: unknown encoding {encoding!r}. Use a name such as "utf-8" or "cp1252".') from None


def _decode_line(line: bytes) -> str:
    try:
        return line.decode()
    except UnicodeDecodeError:
        return line.decode("ascii" if _OTHER_SCRIPT.search(line) else "cp1252", "surrogateescape")
