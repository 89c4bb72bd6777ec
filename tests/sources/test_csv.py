import csv
import gzip
import io

import pytest

from feedline import pipeline as fp
from feedline.pipeline.pipeline import open_program
from feedline.planner.fingerprint import compute_identity
from source_helpers import (
    count_blocks,
    get_error_message,
    make_failing_function,
    read_rows,
    read_rows_and_drops,
    write_file,
)

TEXTS = ['say "hi"', "a,b;c\td", "two\nlines", "", '\n"1,2"\n3,4\r\n', "né", "NA"]
ROWS = [
    {
        "text": TEXTS[index % 7],
        "id": index,
        "score": index / 2,
        "good": index % 3 == 0,
        "zip": f"{index:05}",
    }
    for index in range(40)
]


def encode_csv(names=tuple(ROWS[0]), **dialect):
    writer = csv.DictWriter(out := io.StringIO(), names, **{"lineterminator": "\n", **dialect})
    writer.writeheader()
    writer.writerows(ROWS)
    return out.getvalue()


SAVED = {
    "clean.csv": encode_csv(),
    "excel.CSV": "\ufeff" + encode_csv(lineterminator="\r\n", quoting=csv.QUOTE_ALL),
    "semicolons.csv": encode_csv(delimiter=";"),
    "hinted.csv": "sep=;\n" + encode_csv(delimiter=";"),
    "a.tsv": encode_csv(delimiter="\t"),
    "blank.csv": "\n" + encode_csv(lineterminator="\n\n") + ",,,,\n",
    "unfinished.csv": encode_csv()[:-1],
    "reordered.csv": encode_csv(tuple(reversed(ROWS[0]))),
    "a.csv.gz": gzip.compress(encode_csv().encode()),
}


@pytest.mark.parametrize("block_bytes", [None, 7, 100])
@pytest.mark.parametrize("name", SAVED)
def test_dialect_variants_give_the_same_rows(tmp_path, name, block_bytes):
    source = fp.read_csv(write_file(tmp_path / name, SAVED[name]), block_bytes=block_bytes)
    assert repr([sorted(r.items()) for r in source]) == repr([sorted(r.items()) for r in ROWS])
    assert block_bytes is None or count_blocks(source) > 5


def test_each_file_has_its_own_header_and_all_have_one_type(tmp_path):
    for name, data in {"a": "x,y\n1,a\n", "b": "y;x\nb;2.5\n", "c": "", "d": "x,y\n"}.items():
        write_file(tmp_path / name, data)
    assert repr(list(fp.read_csv(tmp_path))) == repr([{"x": 1.0, "y": "a"}, {"x": 2.5, "y": "b"}])
    write_file(tmp_path / "e", "x\n3\n")
    assert "e, line 1: the columns are ['x']" in get_error_message(fp.read_csv(tmp_path))
    assert read_rows(fp.read_csv(tmp_path, columns=["x"])) == [{"x": 1}, {"x": 2.5}, {"x": 3}]


def test_no_value_is_none_except_in_text(tmp_path):
    path = write_file(tmp_path / "a", "x,y\n1,\n,NA\nNA,b\n")
    assert read_rows(fp.read_csv(path)) == [
        {"x": 1, "y": ""},
        {"x": None, "y": "NA"},
        {"x": None, "y": "b"},
    ]


def test_a_late_value_of_another_type_names_its_fix(tmp_path):
    path = write_file(tmp_path / "a", "x,y\n" + f"1,{'y' * 1000}\n" * 300 + "2.5,z\n")
    message = get_error_message(fp.read_csv(path))
    assert f"{path}, line 302: '2.5'" in message and "types={'x': float}" in message
    assert read_rows(fp.read_csv(path, types={"x": float}))[-1] == {"x": 2.5, "y": "z"}
    assert read_rows(fp.read_csv(path).select("y"))[-1] == {"y": "z"}
    assert read_rows_and_drops(fp.read_csv(path, on_error="skip"))[1] == {"corrupt": 1}


@pytest.mark.parametrize("block_bytes", [None, 4])
@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (b"3", "has 1 fields"),
        (b"3,c,d", "has 3 fields"),
        (b'3,"c" d', "quote=None"),
        (b"3,\xe9", "UTF-8"),
    ],
)
def test_a_bad_record_is_named_or_skipped(tmp_path, record, cause, block_bytes):
    path = write_file(tmp_path / "a", b'x,y\n1,"a\na"\n' + record + b'\n4,5" disk\n')
    message = get_error_message(fp.read_csv(path, block_bytes=block_bytes))
    assert f"{path}, line 4: " in message and cause in message
    skipping = fp.read_csv(path, block_bytes=block_bytes, on_error="skip")
    expected = [{"x": 1, "y": "a\na"}, {"x": 4, "y": '5" disk'}]
    assert read_rows_and_drops(skipping) == (expected, {"corrupt": 1})
    assert f"{path}, line 5" in get_error_message(skipping.map(make_failing_function("x", 4)))


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_an_unclosed_quote_does_not_consume_later_records(tmp_path, on_error):
    path = write_file(tmp_path / "a.tsv", 'x\ty\n1\t"open\n2\tb\n')
    assert "line 2: " in get_error_message(fp.read_csv(path, on_error=on_error))
    plain = fp.read_csv(path, quote=None, block_bytes=3)
    assert read_rows(plain) == [{"x": 1, "y": '"open'}, {"x": 2, "y": "b"}]


def test_columns_without_a_name_are_left_out(tmp_path):
    assert read_rows(fp.read_csv(write_file(tmp_path / "a", ",x,\n0,5,\n"))) == [{"x": 5}]


def test_files_without_a_header(tmp_path):
    path = write_file(tmp_path / "a", "1,a\n2,b\n")
    assert read_rows(fp.read_csv(path, names=["x", "y"])) == [
        {"x": 1, "y": "a"},
        {"x": 2, "y": "b"},
    ]
    assert "names=" in get_error_message(fp.read_csv(path))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("x;y\n1,5;a\n", "decimal point"),
        ("x,y;z\n1,2;3\n", "delimiter="),
        ("x\n1\n2\n#DIV/0!\n", "mostly numbers, but also '#div/0!'"),
        ("x,x\n1,2\n", "two columns are named 'x'"),
        ("A title\nx,y\n1,2\n", "skip_lines=1"),
        ("A title\nname\t2024\t2025\na\t1\t2\n", "skip_lines=1"),
        ("x,y\n".encode("utf-16"), "UTF-16"),
    ],
)
def test_ambiguous_files_are_refused(tmp_path, data, cause):
    assert cause in get_error_message(fp.read_csv(write_file(tmp_path / "a", data)))


def write_with_late_cell(path, early_cell, late_cell, is_regular=True):
    """Writes `late_cell` on line 302, past the part of the file that gives column x its type."""
    text = "y" * 1000 if is_regular else '5" ' * 333  # Only Python's parser reads the second.
    return write_file(path, "x,y\n" + f"{early_cell},{text}\n" * 300 + f"{late_cell},z\n")


@pytest.mark.parametrize("is_regular", [True, False])
@pytest.mark.parametrize(
    ("early_cell", "late_cell"),
    [
        ("1", "00501"),
        ("1", " -07"),
        ("", "00501"),
        ("1", "0x1F"),
        ("1", "2021_01"),
        ("1", str(2**63 + 5)),
        ("0.5", "00501"),
        ("0.5", str(2**53 + 1)),
        ("NaN", str(-(2**62) - 1)),
    ],
)
def test_a_late_cell_is_never_retyped_or_rounded(tmp_path, early_cell, late_cell, is_regular):
    path = write_with_late_cell(tmp_path / "a", early_cell, late_cell, is_regular)
    if early_cell:
        message = get_error_message(fp.read_csv(path))
        assert f"line 302: {late_cell!r}" in message and "types={'x': str}" in message
        assert read_rows_and_drops(fp.read_csv(path, on_error="skip"))[1] == {"corrupt": 1}
    assert (
        read_rows(fp.read_csv(path, types={"x": str} if early_cell else None))[-1]["x"] == late_cell
    )


@pytest.mark.parametrize("is_regular", [True, False])
@pytest.mark.parametrize(
    ("early_cell", "late_cell", "expected"),
    [
        ("0", "-0", 0),
        ("0", "", None),
        ("10", " 7 ", 7),
        ("10", str(2**63 - 1), 2**63 - 1),
        ("-0.5", "0e0", 0.0),
        ("0.05", "1e-05", 1e-5),
        ("0.5", "6.02e23", 6.02e23),
        ("0.5", str(2**60), 2.0**60),
    ],
)
def test_a_late_exact_number_is_read(tmp_path, early_cell, late_cell, expected, is_regular):
    path = write_with_late_cell(tmp_path / "a", early_cell, late_cell, is_regular)
    assert repr(read_rows(fp.read_csv(path))[-1]["x"]) == repr(expected)


def test_a_declared_type_converts_any_spelling(tmp_path):
    path = write_file(tmp_path / "a", f"x,y\n007,{2**53 + 1}\n")
    assert read_rows(fp.read_csv(path, types={"x": int, "y": float})) == [{"x": 7, "y": 2.0**53}]


@pytest.mark.parametrize("delimiter", ",\t;")
@pytest.mark.parametrize(
    "preamble",
    [
        "# exported 2025-01-02\n",
        "# exported on Jan 2, at noon\r\n# by Ann\r\n",
        "\ufeffReviews\n\n",
        'The "best reviews\nOf 2025\n',
        "Reviews{0}{0}\n{0}{0}\n",
        "# source: shop{0} region: north{0} year: last\n",
    ],
)
def test_a_title_above_the_header_is_named_or_skipped(tmp_path, preamble, delimiter):
    table = "user,item,text\nann,cup,good\nbob,pen,bad\n".replace(",", delimiter)
    path = write_file(tmp_path / "a", preamble.format(delimiter) + table)
    line_count = preamble.count("\n")
    for source in (fp.read_csv(path, on_error="skip"), fp.read_csv(path).select("text")):
        message = get_error_message(source)
        assert "title or comment" in message and f"skip_lines={line_count}." in message
    for block_bytes in (None, 5):
        source = fp.read_csv(path, skip_lines=line_count, block_bytes=block_bytes)
        assert [row["user"] for row in source] == ["ann", "bob"]
    assert f"line {line_count + 3}" in get_error_message(
        source.map(make_failing_function("user", "bob"))
    )


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        ("# x,y\n1,2\n3,4\n", {"# x": 1, "y": 2}),
        ("#id\ttext\na\tb\nc\td\n", {"#id": "a", "text": "b"}),
        ("text\na; b\nc\nd\ne\n", {"text": "a; b"}),
        ('text\n"a,b"\n"c,d"\n"e,f"\n', {"text": "a,b"}),
        ("code\nx = 1;\ny = 2;\nz = 3;\n", {"code": "x = 1;"}),
        ("text,,\na,,note\nb,,\nc,,\n", {"text": "a"}),
        ("v1,v2,,,\na,b,,,\nc,d,note,,\ne,f,,,\ng,h,,,\n", {"v1": "a", "v2": "b"}),
        (" \nx\ty\n1\t2\n", {"x": 1, "y": 2}),
    ],
)
def test_an_unusual_header_is_not_taken_for_a_title(tmp_path, data, expected):
    assert read_rows(fp.read_csv(write_file(tmp_path / "a", data)))[0] == expected


def test_columns_confirm_a_header_that_looks_like_a_title(tmp_path):
    path = write_file(tmp_path / "a", "tags\na|b\nc|d\n")
    assert "columns=" in get_error_message(fp.read_csv(path))
    assert read_rows(fp.read_csv(path, columns=["tags"])) == [{"tags": "a|b"}, {"tags": "c|d"}]


def test_skip_lines_is_validated_and_part_of_the_fingerprint(tmp_path):
    path = write_file(tmp_path / "a", "x,y\na,b\nc,d\n")
    identities = [
        compute_identity(open_program(fp.read_csv(path, **arguments)))
        for arguments in ({}, {"quote": '"'}, {"skip_lines": 1})
    ]
    assert identities[0] == identities[1] != identities[2]
    with pytest.raises(ValueError, match="skip_lines"):
        fp.read_csv(path, skip_lines=-1)


@pytest.mark.parametrize("prefix", ["", "\ufeff"])
def test_a_repeated_header_is_a_bad_record(tmp_path, prefix):
    path = write_file(tmp_path / "a", f"{prefix}x,y\na,1\n" * 2)
    for source in (fp.read_csv(path), fp.read_csv(path).select("x")):
        assert "line 3: the record repeats the header" in get_error_message(source)
    expected = ([{"x": "a", "y": 1}] * 2, {"corrupt": 1})
    assert read_rows_and_drops(fp.read_csv(path, on_error="skip")) == expected


@pytest.mark.parametrize("block_bytes", [None, 9])
@pytest.mark.parametrize(
    "data",
    [
        'id\ttext\n1\t"Come in\n2\tIt was late\n\n3\tHe left"\n',
        'id,text\r\n1,"Come in\r\n2,It was late\r\n3,He left"\r\n',
        'en\tde\n"Come in\tKomm\nLate\tSpät\nHe left"\tEr ging\n',
        'en\tde\n"Come in\tKomm\nLate\tSpät\nHe left\tEr ging"\n',
    ],
)
def test_a_pair_of_quotes_does_not_join_records(tmp_path, data, block_bytes):
    path = write_file(tmp_path / "a", data)
    message = get_error_message(fp.read_csv(path, on_error="skip", block_bytes=block_bytes))
    assert "line 2: a quote joins" in message and "quote=None" in message
    assert len(read_rows(fp.read_csv(path, quote=None, block_bytes=block_bytes))) == 3


@pytest.mark.parametrize(
    ("data", "arguments", "expected"),
    [
        ('x,y\n1,"a\n2,b"\n', {"quote": '"'}, "a\n2,b"),
        ('x,y\n0,"c, d"\n1,"a\n2,b"\n', {}, "a\n2,b"),
        ('x\ty\n0\t"5"" disk"\n1\t"a\n2\tb"\n', {}, "a\n2\tb"),
        ('x,y\n1,"Hello\nWell, yes"\n', {}, "Hello\nWell, yes"),
    ],
)
def test_a_quoted_field_may_contain_lines_that_look_like_records(
    tmp_path, data, arguments, expected
):
    assert read_rows(fp.read_csv(write_file(tmp_path / "a", data), **arguments))[-1] == {
        "x": 1,
        "y": expected,
    }
