import gzip
import io
import sys

import pytest

from harness.errors import InputError
from harness.util import text
from harness.util.text import read_lines, read_text

TEXT = "one\n\ndeux é \u2028 still deux\n"
READERS = [read_text, lambda path: list(read_lines(path))]
SAVED_AS = {
    **{name: TEXT.encode(name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-16-le", "utf-32")},
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
    "gzip": gzip.compress(TEXT.encode("utf-16")),
    "joined": "one\n\n".encode("utf-8-sig") + TEXT[5:].encode("utf-8-sig"),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_every_way_of_saving_reads_the_same(tmp_path, monkeypatch, form):
    path = tmp_path / "file"
    path.write_bytes(SAVED_AS[form])
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(SAVED_AS[form])))
    assert read_text(path) == read_text("-") == TEXT
    assert list(read_lines(path)) == TEXT.split("\n")[:-1]


@pytest.mark.parametrize("piece", range(1, 6))
def test_lines_are_the_same_wherever_a_piece_ends(tmp_path, monkeypatch, piece):
    monkeypatch.setattr(text, "_LINES_PIECE", piece)
    monkeypatch.setattr(text, "MAX_LINE_CHARACTERS", 6)
    (tmp_path / "file").write_bytes(b"a\r\n\n\n123456\n\xef\xbb\xbfb\n\n")
    assert list(read_lines(tmp_path / "file")) == ["a", "", "", "123456", "b", ""]
    (tmp_path / "file").write_bytes(b"a\n\n1234567\n")
    with pytest.raises(InputError, match="file:3: the line is too long"):
        list(read_lines(tmp_path / "file"))


@pytest.mark.parametrize("read", READERS)
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"ok\ncaf\xe9\n", "file:2: byte 0xe9 is not UTF-8"),
        (gzip.compress(b"ok\n" * 99, mtime=0)[:-9], "file: cannot read: Compressed file ended"),
        (None, "file: cannot read: No such file"),
    ],
)
def test_an_unreadable_file_is_named(tmp_path, read, content, message):
    if content:
        (tmp_path / "file").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read(tmp_path / "file")
