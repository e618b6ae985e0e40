"""Turning bytes into text, as input files, knowledge documents and datasets all do."""

import io
import tracemalloc

import pytest

from papayya._util import text_files

TEXTS = {
    "cp1252": "Le café coûte très cher à Genève.",
    "cp1251": "Возврат товара возможен в течение тридцати дней.",
    "cp1253": "Η επιστροφή είναι δωρεάν για τριάντα ημέρες.",  # noqa: RUF001
    "cp1254": "İade işlemi otuz gün içinde ücretsiz yapılır, değişim de öyle.",  # noqa: RUF001
    "cp932": "返品は三十日以内であれば無料で受け付けています。",
    "cp949": "반품은 삼십 일 이내에 무료로 가능합니다.",
    "cp950": "約翰‧史密斯可以在三十天內免費退貨。",
    "gb18030": "您可以在三十天内免费退货。",
}
ENGLISH = "1,Late delivery of the order,25\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_unicode_is_read_without_a_warning(encoding, caplog):
    for text in (f"id,text\n1,{each}\n" for each in (*TEXTS.values(), "plain", "hi 🙂")):
        assert text_files.decode(text.encode(encoding)) == text
    assert caplog.text == ""


@pytest.mark.parametrize("encoding", TEXTS)
@pytest.mark.parametrize("rows", [0, 5000])
def test_a_code_page_is_read_and_named_however_far_in_it_shows(encoding, rows, caplog):
    text = f"{ENGLISH * rows}2,{TEXTS[encoding]},3\n{ENGLISH * rows}"
    assert text_files.decode(text.encode(encoding), name="a.csv") == text
    assert f"a.csv is not UTF-8, and is read as {encoding}, as in" in caplog.text


@pytest.mark.parametrize("cell", ["Genève", "naïve", "Citroën", "£20", "€15", "½ cup", "Ærø", "città"])
def test_a_short_file_from_excel_is_western_european(cell):
    text = f"id;name\n1;{cell}\n"
    assert text_files.detect(io.BytesIO(text.encode("cp1252")))[0] == "cp1252"


@pytest.mark.parametrize(
    ("encoding", "line"),
    [
        ("cp1250", "Zwrot jest bezpłatny, jeśli wyślą Państwo przesyłkę w ciągu miesiąca.\n"),
        ("cp1257", "Prekes galite grąžinti nemokamai per trisdešimt dienų nuo užsakymo.\n"),
        ("cp1252", "Le café coûte très cher à Genève.\n"),
    ],
)
def test_with_enough_accents_the_lookalikes_of_western_european_are_told_apart(encoding, line):
    assert text_files.detect(io.BytesIO(line.encode(encoding) * 10))[0] == encoding


def test_a_guess_quotes_a_word_and_a_named_encoding_overrides_it(caplog):
    data = "Zwrot jest bezpłatny.\r\n".encode("cp1250")
    assert text_files.decode(data, "windows-1250") == "Zwrot jest bezpłatny.\n" and caplog.text == ""
    text_files.decode(data)
    assert "as in 'bezp³atny'. If that is wrong, give --encoding" in caplog.text


@pytest.mark.parametrize("shift", range(3))
def test_the_sample_may_end_inside_a_character(shift):
    text = "x" * shift + "返品" * 5000
    assert text_files.decode(text.encode() + b"\x92") == f"{text}\ufffd"


@pytest.mark.parametrize(
    ("data", "encoding", "says"),
    [
        (bytes(range(32)) * 9, None, "not text.*--encoding"),
        (TEXTS["cp1251"].encode("cp1251"), "utf-8", "not utf-8 text.*--encoding"),
        (b"PK\x03\x04\x14\0\x06\0", None, "office document"),
        (b"text", "klingon", "no encoding 'klingon'"),
    ],
)
def test_what_cannot_be_decoded_is_refused(data, encoding, says):
    with pytest.raises(ValueError, match=says):
        text_files.decode(data, encoding)


def test_an_empty_file_is_empty_text():
    assert text_files.decode(b"") == ""


def test_a_large_file_is_not_held_in_memory():
    file = io.BytesIO(ENGLISH.encode() * 500_000 + "Zoë".encode())
    text_files.detect(io.BytesIO("Zoë".encode()))  # Loads the library.
    tracemalloc.start()
    try:
        assert text_files.detect(file) == ("utf-8", None)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()
