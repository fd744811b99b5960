import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from birdnb.core.errors import DataError, SettingError
from birdnb.core.places import places
from birdnb.core.sites import Place, month_in_name, parse_month, read_sites


@pytest.fixture
def sites(tmp_path):
    def read(text):
        (tmp_path / "sites.csv").write_text(text)
        return read_sites(tmp_path / "sites.csv")

    return read


def test_a_site_is_a_folder_or_a_part_of_the_name(sites):
    table = sites("site,latitude,longitude,date\nCOR,10,-84,\nCOR_2,11,-85,2020-02-03\nSSW,42,-76,\n")
    assert table.place("7019_COR_20190904.ogg") == Place(10, -84, 9)
    assert table.place("COR/cor_2_20190904.ogg") == Place(11, -85, 2)
    assert table.place("D:\\COR\\ssw\\20240501_053000.WAV") == Place(42, -76, 5)
    assert table.place("CORK_20190904.ogg") is None
    with pytest.raises(DataError, match="cor and ssw"):
        table.place("SSW/1_COR.ogg")


def test_a_file_row_comes_before_a_site_row(sites):
    table = sites("File;Site;Lat;Lon\n;a;1,5;2\na/1.wav;;3;4\nb/1.wav;;5;6\n")
    assert [table.place(f"audio/{name}").latitude for name in ("a/2.wav", "a/1.flac", "b/1.wav")] == [1.5, 3, 5]
    assert table.place("c/1.wav") is None


def test_a_file_row_is_not_lent_to_a_namesake(sites):
    table = sites("file,latitude,longitude\na/20240501_053000.WAV,3,4\n")
    assert table.place("survey/a/20240501_053000.WAV") == Place(3, 4, 5)
    assert table.place("survey/b/20240501_053000.WAV") is None


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("a,91,0,", "line 2: A latitude"),
        ("a,,0,", "line 2: latitude"),
        ("a,1,2,03/04/2024", "line 2.*day first"),
        ("a,1,2,\nA,1,3,", "line 3.*second place"),
        (",1,2,", "line 2 names no site"),
        ("", "no rows"),
    ],
)
def test_bad_rows_are_named(sites, rows, message):
    with pytest.raises(DataError, match=message):
        sites(f"site,latitude,longitude,date\n{rows}\n")


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.dates().filter(lambda day: day.year >= 1000).map(lambda day: day.replace(year=2000 + day.year % 24 * 4)))
def test_dates_give_their_month(day):
    for pattern in ("%Y-%m-%d", "%Y%m%d", "%Y/%m/%d 05:30", "%Y-%m-%dT05:30:00Z", "%d %b %Y", "%B %d, %Y"):
        assert parse_month(day.strftime(pattern)) == day.month
    assert month_in_name(f"S4A01234_{day:%Y%m%d}_053000.wav") == day.month


@pytest.mark.parametrize(("name", "month"), [("5E90A4D4.WAV", 4), ("Pond20240501_053000.wav", 5)])
def test_a_name_that_gives_a_clock_time_gives_its_month(name, month):
    assert places(18.3, -65.8, None, None)(name).month == month
    assert places(18.3, -65.8, "2024-12-01", None)(name).month == 12


@pytest.mark.parametrize("place", [(float("nan"), 0), (0, 181), (0, 0, 13)])
def test_a_place_is_on_earth(place):
    with pytest.raises(SettingError):
        Place(*place)
