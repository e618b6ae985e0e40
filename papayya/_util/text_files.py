"""Turns the bytes of a user's file into text. chardet chooses the encoding, unless the user names it."""

import codecs
import io
import re
from typing import BinaryIO

from papayya._util.log import logger

# Unicode, and the code pages that Windows and its spreadsheets save in.
_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_CODE_PAGES = ("gb18030", *(f"cp{page}" for page in (1252, 1251, 1253, 1254, 1255, 1256, 932, 949, 950)))
# With fewer non-ASCII bytes than this, chardet often mistakes Western European text for these code pages.
_LOOKALIKES, _LOOKALIKE_MIN_BYTES = ("cp1250", "cp1257"), 30
_READ_BYTES, _BLOCK_BYTES, _SAMPLE_BYTES = 2**16, 32, 4096
_OPTION = "--encoding (encoding= in Python)"

OFFICE_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
"""How workbooks and other office documents start. They only choose the wording of a refusal."""


def detect(file: BinaryIO) -> tuple[str | None, str | None]:
    """Detect the encoding of an open file, without holding the file in memory.

    Returns:
        The encoding, or `None` if the file does not look like text. Then, if the encoding is a code page and
        so only a guess, a clause that says so and quotes a word by which a person can check it.
    """
    import chardet  # Only the commands that read a file pay for the import.

    tried = _candidates(sample := _sample(file))
    found = chardet.detect(
        sample,
        max_bytes=_SAMPLE_BYTES,
        include_encodings=tried,
        no_match_encoding="utf-8",
        compat_names=False,
    )
    if (name := found["encoding"]) is None or name in _UNICODE:
        return name, None
    name = name.replace("big5hkscs", "cp950")  # chardet has one name for both, and Windows writes cp950.
    word = re.search(r"\w{0,20}[^\0-\x7f]\w{0,20}", sample.decode(name, "ignore"))
    return name, word and f"is not UTF-8, and is read as {name}, as in {word[0]!r}"


def _candidates(sample: bytes) -> tuple[str, ...]:
    """The encodings that chardet may choose from. It is not offered those that it would choose wrongly."""
    high_bytes, as_utf8 = sum(byte > 0x7F for byte in sample), sample.decode(errors="replace")
    if as_utf8.count("\ufffd") * 3 <= sum(character > "\x7f" for character in as_utf8):
        return _UNICODE  # One stray byte in UTF-8 would otherwise have every other character misread.
    return _UNICODE + _CODE_PAGES + (_LOOKALIKES if high_bytes >= _LOOKALIKE_MIN_BYTES else ())


def _sample(file: BinaryIO) -> bytes:
    """The start of the file, with long runs of ASCII shortened, since they show nothing of the encoding.

    The first block of each run is kept, so that no multi-byte character is cut in two.
    """
    sample, in_ascii_run = b"", False
    while data := file.read(_READ_BYTES):
        if in_ascii_run and data.isascii():
            continue
        for start in range(0, len(data), _BLOCK_BYTES):
            block = data[start : start + _BLOCK_BYTES]
            if not (in_ascii_run and block.isascii()):
                sample += block
            if len(sample) > _SAMPLE_BYTES:  # The excess shows chardet that the file goes on.
                return sample
            in_ascii_run = block.isascii()
    return sample


def codec_name(encoding: str) -> str:
    """Python's own name for a text encoding. Raises `ValueError` if there is no such encoding."""
    try:
        "".encode(encoding)  # This also refuses the codecs that are not for text, such as hex.
    except (LookupError, TypeError):
        raise ValueError(f"there is no encoding {encoding!r}, so use a name like utf-8 or cp1252") from None
    return codecs.lookup(encoding).name


def decode(data: bytes, encoding: str | None = None, *, name: object = "The file") -> str:
    """Decode a whole file, and turn its line ends into newlines. A stray byte becomes U+FFFD.

    If the encoding is a guess at a code page, a warning says so, and calls the file by `name`.

    Raises:
        ValueError: There is no such encoding, or the file is not text.
    """
    encoding, guess = (codec_name(encoding), None) if encoding else detect(io.BytesIO(data))
    if encoding is None and data.startswith(OFFICE_SIGNATURES):
        raise ValueError("it is an office document or an archive, not text")
    if encoding is None:
        raise ValueError(f"it is not text, or its encoding is unknown and needs {_OPTION}")
    text = data.decode(encoding, "replace")
    if text.count("\ufffd") * 4 > len(text):
        raise ValueError(f"it is not {encoding} text, so give the right {_OPTION}")
    if guess:
        logger.warning("%s %s. If that is wrong, give %s.", name, guess, _OPTION)
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def pdf_text(data: bytes) -> str:
    """The text of a PDF file. Raises `ValueError`, saying why, if it has none that can be read."""
    try:
        import pypdf
    except ModuleNotFoundError:
        raise ValueError("reading a PDF needs pypdf, so run `pip install pypdf`") from None
    try:
        text = "\n\n".join(page.extract_text() for page in pypdf.PdfReader(io.BytesIO(data)).pages)
    except pypdf.errors.FileNotDecryptedError:
        raise ValueError("it needs a password, so save a copy that has none") from None
    except Exception as error:  # A damaged file can break the parser anywhere.
        raise ValueError(f"it is not a readable PDF ({error})") from None
    if not text.strip():
        raise ValueError("it has no text, so if it is a scan, put it through OCR")
    return text.replace("\r\n", "\n").replace("\r", "\n")
