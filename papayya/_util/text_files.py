"""Tells how a file is encoded."""

import codecs

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# What Windows and its spreadsheets save as, where they do not write UTF-8. The commonest is first.
_ENCODINGS = [f"cp{page}" for page in (1252, 1250, 1251, 1253, 1254, 1255, 1256, 1257, 932, 949, 950)]
_ENCODINGS += ["gb18030", "utf_16_le", "utf_16_be"]


def marked(start: bytes) -> str | None:
    """The encoding that a UTF-16 or UTF-32 byte order mark names."""
    return next((name for mark, name in _MARKS.items() if start.startswith(mark)), None)


def is_office_file(start: bytes) -> bool:
    return start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0"))


def is_wide(start: bytes) -> bool:
    """Whether it has the NULs of UTF-16, and so is not UTF-8 however well it decodes."""
    return bool(start) and start.count(0) * 4 >= len(start)


def is_utf8(data: bytes) -> bool:
    try:
        codecs.utf_8_decode(data, "strict", False)
    except UnicodeDecodeError:
        return False
    return True


def _is_mostly_utf8(data: bytes) -> bool:
    """A stray byte, pasted in from elsewhere, does not make it a code page."""
    text = data.decode(errors="replace")
    strays = text.count("\ufffd") - data.count("\ufffd".encode())
    return strays * 3 <= len(text) - len(text.encode("ascii", "ignore"))


def guess(sample: bytes) -> str | None:
    """For text that is neither marked nor UTF-8."""
    import charset_normalizer

    matches = charset_normalizer.from_bytes(sample, cp_isolation=_ENCODINGS, threshold=0.5)
    if (best := matches.best()) is None:
        return None
    as_good = {name for m in matches if m.chaos <= best.chaos for name in m.could_be_from_charset}
    return "cp1252" if "cp1252" in as_good else best.encoding


def decode(data: bytes) -> str:
    """A whole file's text, with its line ends made newlines. Raises `ValueError` if it is not text."""
    if is_office_file(data):
        raise ValueError("it is an office document or an archive, not text")
    if not (encoding := marked(data)):
        if is_wide(data[:4096]):
            encoding = "utf_16_le" if data[1:4096:2].count(0) > data[:4096:2].count(0) else "utf_16_be"
        elif _is_mostly_utf8(data):
            encoding = "utf-8"
        else:
            encoding = guess(b"\n".join([line for line in data.split(b"\n") if not line.isascii()][:500]))
    text = data.decode(encoding, "replace") if encoding else "\0"
    sample = text[:4096]
    if sum((each < " " and each not in "\t\n\r\f\x1b") or each == "\ufffd" for each in sample) * 4 > len(
        sample
    ):
        raise ValueError("it is not text, or its encoding is unknown")
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
