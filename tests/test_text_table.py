"""The text example reads every row of a table as it was meant, or says which to mend."""

import csv
import io
import sys
import unicodedata
from unittest import mock

import pytest

from tests.helpers import ROOT, once

pytestmark = once

EXAMPLE = ROOT / "examples" / "finetune_text.py"
ROWS = [
    ("Hello, café; a | b", "reçu"),
    ('A 5" disk,\nand a "second" line, too', "NA"),
    ("null", "007"),
    ("日本語\u2028です", "reçu"),
]


def run_until_exit(*arguments):
    """The example's variables and exit code, when it stops before it needs keras-hub."""
    variables = {"__name__": "__main__"}
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as stop:
        patch.setitem(sys.modules, "keras_hub", mock.Mock())
        patch.setattr(sys, "argv", [str(EXAMPLE), *map(str, arguments)])
        exec(compile(EXAMPLE.read_text("utf-8"), EXAMPLE, "exec"), variables)
    return variables, stop.value.code


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    read_table = run_until_exit("--help")[0]["read_table"]
    path = tmp_path_factory.mktemp("tables") / "table.csv"

    def read(content, encoding="utf-8"):
        path.write_bytes(content.encode(encoding))
        return read_table(path)

    return read


def written(rows=ROWS, header=("text", "label"), **options):
    csv.writer(file := io.StringIO(), lineterminator="\n", **options).writerows([header, *rows])
    return file.getvalue()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("separator", ",;\t|")
def test_separators_line_ends_and_byte_order_marks(read, separator, line_end, encoding):
    assert read(written(delimiter=separator).replace("\n", line_end), encoding) == ROWS


@pytest.mark.parametrize(
    "encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252", "mac-roman"]
)
def test_other_encodings_are_refused(read, encoding):
    with pytest.raises(ValueError, match="not in UTF-8"):
        read(written(ROWS[:3]), encoding)


def test_utf_16_that_passes_for_utf_8_is_refused(read):
    with pytest.raises(ValueError, match=r"expected UTF-8.*t\\x00e\\x00"):
        read(written(ROWS[1:3]), "utf-16-le")


@pytest.mark.parametrize(
    "above", ["\n", ";\n \n", "sep=;\n", "Tickets, by label\n\n", "Tickets;\n", '"Title\n']
)
def test_lines_above_the_header(read, above):
    assert read(above + written(delimiter=";")) == ROWS


FORMS = {
    "all quoted": written(quoting=csv.QUOTE_ALL),
    "other columns": written([(1, y, x, "") for x, y in ROWS], ["", " Label", "TEXT ", ""]),
    "padded": written([(f" {x} ", f"{y}\xa0") for x, y in ROWS]),
    "empty rows": written([(), *ROWS[:2], ("", ""), *ROWS[2:], ("", "", "")]),
    "trailing separators": written([(*row, "") for row in ROWS]),
    "two files joined": written(ROWS[:2]) + "\ufeff" + written(ROWS[2:]),
    "two kinds of accent": written([*ROWS[:3], [unicodedata.normalize("NFD", x) for x in ROWS[3]]]),
    "no last line end": written().rstrip(),
}


@pytest.mark.parametrize("form", FORMS)
def test_other_forms_of_the_same_table(read, form):
    assert read(FORMS[form]) == ROWS


def test_a_long_text(read):
    rows = [*ROWS, ("word, " * 25_000 + "end", "NA")]
    assert read(written(rows)) == rows


def test_quotes_inside_unquoted_texts_are_kept(read):
    assert read('text\tlabel\n5" disk\ta\n3" disk\tb\n') == [('5" disk', "a"), ('3" disk', "b")]


def test_a_text_of_several_lines_is_not_taken_for_rows(read):
    rows = [("a", "Hi, Bob\nthanks, Ann\nbye, now"), ("b", "Hi")]
    assert read(written(rows, ["label", "text"])) == [(x, y) for y, x in rows]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("text,label\nx,a\nwell, no,b\n", "line 3 .* cells, not 3.*well, no"),
        ("text,label\nwell, no,b\nso, yes,a\n", "line 2 .* cells, not 3"),
        ("label;text\na;x\nb;well; no\n", "line 3 .* cells, not 3"),
        ("text,label,note\nx,a,\nwell, no,b,\n", "line 3 .* cells, not 4"),
        ("text,label,note\nwell, no,b\nx,a\n", "line 3 .* cells, not 2"),
        ('Title\n\ntext,label\n"x\ny",a\n\nwell, no,b\n', "line 7 .* cells, not 3"),
        ("text,label\nx,a\ntwo\nlines,b\n", "line 3 .* cells, not 1"),
        ("text,label,\nx,a,\nwell, no,b\n", "line 3 has more cells than the header has names"),
        ("text,label\nx,a\ny,\n", "line 3 lacks a text or a label"),
        ("text,label\nx,a\n ,b\n", "line 3 lacks a text or a label"),
        ("Text,text,label\nx,y,a\n", "more than one column"),
        ("label,text,label\na,y,a\n", "more than one column"),
        ('text\tlabel\nx\ta\n"y\tb\nz\ta\n', "line 3 has a stray quote"),
        ('text\tlabel\nx\ta\n"y" and z\tb\n', "line 3 has a stray quote"),
        ('text\tlabel\nx\ta\n"y\tc\nz"\tb\n', "line 3 .* swallows the rows up to line 4"),
        ('label\ttext\na\tx\nb\t"y\nc\tz"\n', "line 3 .* swallows"),
        ('text,label\nx,a\n"y,a\nw,b\n5",b\n', "line 3 .* swallows the rows up to line 5"),
        ("apple,a\ntext,label\nx,a\ny,b\n", "line 1 .* above the header"),
        ("sentence,class\nx,a\n", "columns text and label.*sentence,class"),
        ("", "columns text and label"),
        ("text,label\n", "two or more labels"),
        ("text,label\nx,a\ny,a\n", "two or more labels"),
        ("text,label\nx,a\ny,A\nz,b\n", "differ by more than case"),
        ("text,label\nx,top up\ny,top\xa0 up.\nz,b\n", "case, spacing or a full stop"),
    ],
)
def test_refusals_name_the_cause(read, content, cause):
    with pytest.raises(ValueError, match=cause):
        read(content)


@pytest.mark.parametrize(("name", "cause"), [("bad.csv", "line 2"), ("absent.csv", "No such")])
def test_the_program_stops_with_the_message(name, cause, tmp_path, capsys):
    (tmp_path / "bad.csv").write_text("text,label\nwell, no,b\n")
    assert run_until_exit(tmp_path / name, "--output", tmp_path / "model.keras")[1] == 2
    assert cause in capsys.readouterr().err
