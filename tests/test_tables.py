import math

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from birdnb.core import tables
from birdnb.core.dates import parse_dates
from birdnb.core.errors import DataError
from birdnb.core.tables import find_column, parse_labels, parse_numbers, parse_times, read_table, write_csv

seeded = settings(derandomize=True, deadline=None, max_examples=60)


def read(folder, text):
    (folder / "t.csv").write_bytes(text.encode() if isinstance(text, str) else text)
    return read_table(folder / "t.csv", expect=["file", "value"])


def column(folder, *cells, delimiter="\t"):
    return read(folder, f"file{delimiter}value\n" + "".join(f"a{delimiter}{cell}\n" for cell in cells))


@pytest.mark.parametrize(
    "text",
    [
        "file,value\na.wav,1.5\nNA,2",
        "\ufeffFILE;Value\r\na.wav;1,5\r\nNA;2\r\n;\r\n",
        "file\tvalue\t\ra.wav\t1,5\r\rNA\t2\t\r",
        'Survey, spring\n\n File , "value"\n "a.wav" ,"1,5"\nNA , 2\n',
        "File\n,file,value\n0,a.wav,1.5\n,file,value\n1,NA,2\n",
    ],
)
def test_ways_of_saving_agree(tmp_path, text):
    table = read(tmp_path, text)
    assert table[find_column(table, ["file"])].tolist() == ["a.wav", "NA"]
    assert parse_numbers(table, find_column(table, ["value"])).tolist() == [1.5, 2]


def test_index_is_the_line_and_header_case_is_kept(tmp_path):
    table = read(tmp_path, 'title\nfile,Wren,wren\n\n"two\nlines",1,2\nshort\n')
    assert table.to_dict("index") == {
        4: {"file": "two\nlines", "Wren": "1", "wren": "2"},
        6: {"file": "short", "Wren": "", "wren": ""},
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file\nMésange".encode("cp1252"), "Save it as UTF-8"),
        ("file\na".encode("utf-16"), "Save it as UTF-8"),
        ("", "no header row"),
        ("file,value,value\n", "2 columns are named 'value'"),
        ("file,value\na,1,5\n", "line 2 has more cells"),
        ('file,value\na,1\nb,"2\n', "line 3: a quotation mark"),
        ('file,value\na,"1\nb,2\nc,"3"\n', "line 2: a quotation mark"),
    ],
)
def test_refusals_name_the_cause(tmp_path, text, message):
    with pytest.raises(DataError, match=message):
        read(tmp_path, text)


def test_missing_and_oversized_files(tmp_path, monkeypatch):
    with pytest.raises(DataError, match="Cannot read"):
        read_table(tmp_path / "gone.csv", expect=["file"])
    monkeypatch.setattr(tables, "MAX_TABLE_BYTES", 3)
    with pytest.raises(DataError, match="larger than"):
        read(tmp_path, "file\na\n")


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["1,234", "0,5"], [1.234, 0.5]),
        (["1.234", "1e-3", "\N{MINUS SIGN}2"], [1.234, 0.001, -2]),
        (["1,234.5", "1.234,5", "1 234,5"], [1234.5] * 3),
        (["", "n/a", "3"], [0, 0, 3]),
    ],
)
def test_numbers(tmp_path, cells, numbers):
    assert parse_numbers(column(tmp_path, *cells), "value", default=0).tolist() == numbers


def test_semicolons_imply_decimal_commas(tmp_path):
    assert parse_numbers(column(tmp_path, "1,234", delimiter=";"), "value").tolist() == [1.234]


@pytest.mark.parametrize("cells", [["1", "1,234"], ["0,5", "1.234"], ["1", "nan"], ["1", "inf"], ["1", ""], ["1", "x"]])
def test_doubtful_numbers_are_named(tmp_path, cells):
    with pytest.raises(DataError, match=f"t.csv, line 3: value is '{cells[1]}'"):
        parse_numbers(column(tmp_path, *cells), "value")


@seeded
@given(st.integers(0, 400_000_000))
def test_clock_times_equal_seconds(tmp_path_factory, ms):
    clock = f"{ms // 3_600_000:02}:{ms // 60_000 % 60:02}:{ms % 60_000 / 1000:06.3f}"
    table = column(tmp_path_factory.mktemp("t"), clock, ms / 1000, "inf")
    assert parse_times(table, "value").tolist() == pytest.approx([ms / 1000, ms / 1000, math.inf])


@pytest.mark.parametrize("cell", ["-1", "12:00:05 AM", "0:61", "1:75:00"])
def test_bad_times(tmp_path, cell):
    with pytest.raises(DataError, match="line 2"):
        parse_times(column(tmp_path, cell), "value")


@seeded
@given(
    st.dates(pd.Timestamp("1970-01-01").date(), pd.Timestamp("2060-01-01").date()),
    st.sampled_from(["%Y-%m-%dT06:30Z", "%Y/%m/%d", "%Y%m%d", "%d.%m.%Y", "%d/%m/%y", "%m/%d/%Y 6:30", "%B %d, %Y"]),
)
def test_date_spellings(tmp_path_factory, day, form):
    days = [day, day.replace(day=23)]
    table = column(tmp_path_factory.mktemp("t"), *(day.strftime(form) for day in days))
    assert parse_dates(table, "value") == [day.isoformat() for day in days]


def test_partial_and_doubtful_dates(tmp_path):
    table = column(tmp_path, "0000-00-00", "2012-00-00", "2012-06-31", "")
    assert parse_dates(table, "value") == ["", "2012", "2012-06", ""]
    for cells in (["01/02/2024"], ["13/02/2024", "02/13/2024"], ["2024-13-01"], ["spring"]):
        with pytest.raises(DataError, match=r"line 2.*YYYY-MM-DD"):
            parse_dates(column(tmp_path, *cells), "value")


def test_label_lists(tmp_path):
    table = column(tmp_path, "b ; a;b;", "[]", """['a', "Say's, Phoebe"]""", "[1, 2]", "nan", "nocall")
    assert parse_labels(table, "value") == ["b;a", "", "a;Say's, Phoebe", "1;2", "nan", ""]


cell = st.text("=+-@'\",;\t\n1.aé ", max_size=6).map(str.strip)


@seeded
@given(st.lists(cell, min_size=1, max_size=5), cell.filter(lambda name: name and "\n" not in name))
def test_written_tables_read_back(tmp_path_factory, cells, name):
    path = tmp_path_factory.mktemp("t") / "out.csv"
    write_csv(pd.DataFrame({"file": cells, "value": -1.5, name: "=x"}), path)
    table = read_table(path, expect=["file", "value"])
    assert table.to_dict("list") == {"file": cells, "value": ["-1.5"] * len(cells), name: ["=x"] * len(cells)}


def test_formulas_are_written_as_text(tmp_path):
    table = pd.DataFrame({"file": ["=A1", None], "@x": pd.Categorical(["+y", "z"]), "n": [-1, 2]})
    write_csv(table, tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text() == "file,'@x,n\n'=A1,'+y,-1\n,z,2\n"
    assert table["file"][0] == "=A1"


def test_a_carriage_return_starts_no_new_row(tmp_path):
    write_csv(pd.DataFrame({"file": ["a\r=1"]}), tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_bytes() == b'file\n"a\n=1"\n'
