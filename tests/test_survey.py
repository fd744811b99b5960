import re
import shutil

import numpy as np
import pandas as pd
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from birdnb.core import excerpts, survey
from birdnb.core.audio import read_audio, write_wav
from birdnb.core.errors import AudioError, DataError
from birdnb.core.locator import Locator
from birdnb.core.survey import RATE, name_sites, read_clip, read_survey
from birdnb.core.tables import write_csv
from birdnb.tools import survey_report
from birdnb.tools.cli import main
from birdnb.tools.survey_report import count_activity

HEADER = "file,start,end,species,score"
MARKUP = "<img src=x onerror=\"document.title='hacked'\"> $\\x^$ & {{7*7}}"


def table(folder, text):
    (folder / "detections.csv").write_text(text, encoding="utf-8")
    return folder / "detections.csv"


@pytest.mark.parametrize(
    "text",
    [
        f"{HEADER},time\na.wav,2.5,5,NA,0.75,2024-05-23 17:30:00\n",
        f"{HEADER},time\na.wav,2.5,5,NA,0.75,2024-05-23T17:30:00.500-05:00\n",
        f"{HEADER},time\na.wav,2.5,5,NA,0.75,5/23/2024 5:30 PM\n",
        f"{HEADER},time\na.wav,2.5,5,NA,0.75,2024-05-23 05:30:00 pm\n",
        "\ufeffSpring\r\n\r\nFile;Start;End;Species;Score;Time\r\na.wav;2,5;5;NA;0,75;23.05.2024 17:30\r\n;;;;;\r\n",
    ],
)
def test_a_table_reads_the_same_after_a_spreadsheet(tmp_path, text):
    [row] = read_survey(table(tmp_path, text)).rows.drop(columns="site").to_numpy().tolist()
    assert row == ["a.wav", 2.5, 5, "NA", 0.75, pd.Timestamp("2024-05-23 17:30")]


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("a.wav,0,5,wren,75,", "line 3: score is '75'"),
        ("a.wav,5,5,wren,0.5,", "line 3: end is '5'"),
        ("a.wav,0,5,,0.5,", "line 3: species"),
        ("a.wav,0,5", "line 3: score"),
        ("a.wav,0,5,wren,0.5,01/05/2024 05:30", "line 3: time is .01/05/2024"),
        ("a.wav,0,5,wren,0.5,2024-05-01", "line 3: time"),
        ("a,b.wav,0,5,wren,0.5,x", "line 3"),
    ],
)
def test_a_bad_row_is_named(tmp_path, monkeypatch, large, row, message):
    monkeypatch.setattr(survey, "LARGE_BYTES", 0 if large else 1e9)
    with pytest.raises(DataError, match=message):
        read_survey(table(tmp_path, f"{HEADER},time\na.wav,0,5,wren,0.5,\n{row}\n"))


NAMES = st.text("ab=,\"'é<", min_size=1, max_size=4)


@settings(derandomize=True, deadline=None, max_examples=20)
@given(st.lists(st.tuples(NAMES, st.integers(0, 86_400), NAMES, st.floats(0, 1)), min_size=1, max_size=7))
def test_a_table_read_in_parts_is_what_was_written(tmp_path_factory, cells):
    path = tmp_path_factory.mktemp("parts") / "detections.csv"
    rows = [[file, start, start + 5, species, score] for file, start, species, score in cells]
    write_csv(pd.DataFrame(rows, columns=HEADER.split(",")), path)
    path.write_bytes(path.read_bytes() + b"\n" + path.read_bytes())  # two tables, joined with cat
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(survey, "LARGE_BYTES", 0)
        patch.setattr(survey, "PART_ROWS", 3)
        assert read_survey(path).rows.iloc[:, :5].to_numpy().tolist() == rows + rows


def test_sites_and_times_come_from_columns_and_else_from_names(tmp_path):
    rows = read_survey(
        table(
            tmp_path,
            f"{HEADER},time,site\n"
            "a/20240501_235959.WAV,5,10,wren,0.5,,\n"
            "b/20240501_235959.WAV,5,10,wren,0.5,2024-05-04T06:00:00,Pond\n"
            "b/dawn.wav,5,10,owl,0.5,,\n",
        )
    ).rows
    assert rows["site"].tolist() == ["a", "Pond", "b"]
    activity = count_activity(rows)
    assert activity.hours.nonzero()[1].tolist() == [0, 6]
    assert activity.dates.tolist() == [[0, 0, 0], [1, 0, 1]]
    shifted = count_activity(rows, -1.5)
    assert (str(shifted.first), shifted.hours.nonzero()[1].tolist()) == ("2024-05-01", [4, 22])


@pytest.mark.parametrize("cell", ["03/05/2024 05:30", "5/3/2024 5:30 AM"])
def test_a_recordings_name_settles_day_and_month(tmp_path, cell):
    rows = read_survey(table(tmp_path, f"{HEADER},time\n20240503_053000.WAV,5,10,wren,0.5,{cell}\n")).rows
    assert rows["time"][0] == pd.Timestamp("2024-05-03 05:30:05")
    with pytest.raises(DataError, match="line 2: time"):
        read_survey(table(tmp_path, f"{HEADER},time\n20240503_093000.WAV,5,10,wren,0.5,{cell}\n"))


def test_equal_names_in_different_folders_are_different_sites():
    files = [f"D:\\cards\\{folder}_20240501_053000.wav" for folder in ("x\\S1", "y\\S1", "y\\S2")]
    assert name_sites(files) == ["x", "y/S1", "y/S2"]


def test_moved_audio_is_found_but_never_another_sites(tmp_path):
    write_wav(tmp_path / "disk" / "north" / "x.wav", np.zeros(9), RATE)
    write_wav(tmp_path / "disk" / "x.wav", np.zeros(9), RATE)
    files = ["D:\\cards\\north\\x.wav", "D:\\cards\\south\\x.wav"]
    locate = Locator(tmp_path / "detections.csv", files, tmp_path / "disk")
    assert locate(files[0]) == str(tmp_path / "disk" / "north" / "x.wav")
    with pytest.raises(AudioError, match="no such file"):
        read_clip(locate(files[1]), 0, 5)


@pytest.mark.parametrize("suffix", ["wav", "flac", "ogg"])
def test_a_clip_is_what_prediction_heard_and_is_reached_by_seeking(tmp_path, monkeypatch, suffix):
    time = np.arange(8 * 22_050) / 22_050
    soundfile.write(path := tmp_path / f"sweep.{suffix}", 0.5 * np.sin(1500 * time**2), 22_050)
    whole = read_audio(path, RATE)
    monkeypatch.delattr(excerpts, "_streamed")
    assert np.corrcoef(read_clip(path, 6, 7), whole[6 * RATE : 7 * RATE])[0, 1] > 0.98


def test_a_sought_clip_is_mixed_as_a_stream_is_with_no_scratch_file(tmp_path, monkeypatch):
    tone = 0.5 * np.sin(np.arange(48_000) / 3)
    soundfile.write(path := tmp_path / "reversed.wav", np.stack([tone, -tone / 2], axis=1), 48_000)
    soundfile.write(slow := tmp_path / "slow.wav", tone[:500], 500)
    monkeypatch.delattr(soundfile, "write")
    whole = read_audio(path, RATE)
    np.testing.assert_allclose(read_clip(path, 0, 1), whole, atol=1e-4)
    np.testing.assert_allclose(read_clip(path, 0, 1, channel=1), -whole / 2, atol=1e-4)
    with pytest.raises(AudioError, match="no channel 2"):
        read_clip(path, 0, 1, channel=2)
    with pytest.raises(AudioError, match="500 Hz"):
        read_clip(slow, 0, 1)


def test_the_page_plays_the_chosen_channel(tmp_path, monkeypatch):
    soundfile.write(tmp_path / "a.wav", np.tile([0.5, 0.25], (RATE, 1)), RATE)
    path, played = str(table(tmp_path, f"{HEADER}\na.wav,0,1,wren,0.5\n")), []
    monkeypatch.setattr(survey_report, "player", lambda audio, *_, **__: played.append(audio[0]) or "")
    assert [main(["report", path, f"--channel={channel}"]) for channel in (1, 2, -1)] == [0, 1, 2]
    assert played == [0.25]


def test_a_clip_of_an_unfinished_file_is_decoded(tmp_path):
    write_wav(path := tmp_path / "flat.wav", np.linspace(0, 1, 40 * RATE), RATE)
    expected, whole = read_clip(path, 28, 33), path.read_bytes()
    path.write_bytes(whole[:40] + bytes(4) + whole[44:])
    assert np.allclose(read_clip(path, 28, 33), expected, atol=1e-4)
    with pytest.raises(AudioError, match="ends before 50 s"):
        read_clip(path, 50, 55)


@pytest.mark.parametrize(
    ("rows", "status", "words"),
    [("", 0, ["no detections"]), ("gone.wav,0,5,wren,0.5\n", 1, ["No times are known", "gone.wav: no such file"])],
)
def test_a_page_with_little_to_show_says_so(tmp_path, rows, status, words):
    assert main(["report", str(table(tmp_path, f"{HEADER}\n{rows}"))]) == status
    assert all(word in (tmp_path / "detections.html").read_text(encoding="utf-8") for word in words)


def test_the_page_never_replaces_the_table(tmp_path):
    path = table(tmp_path, f"{HEADER}\n")
    assert main(["report", str(path), "--out", str(path)]) == 2
    assert path.read_text() == f"{HEADER}\n"


def test_a_page_past_its_limits_keeps_the_commonest(tmp_path, monkeypatch):
    monkeypatch.setattr(survey_report, "MAX_SPECIES", 2)
    monkeypatch.setattr(survey_report, "MAX_SITES", 1)
    rows = [f"site{n}/{2000 + n}0501_053000.WAV,{i},{i + 1},bird{n},0.5\n" for n in range(5) for i in range(n)]
    main(["report", str(table(tmp_path, f"{HEADER}\n{''.join(rows)}"))])
    page = (tmp_path / "detections.html").read_text(encoding="utf-8")
    assert set(re.findall(r"bird\d", page)) == {"bird3", "bird4"}
    assert re.findall(r'<th title="(\w+)"', page) == ["site4"]
    assert "2 species with the most detections, of 4" in page


def test_the_page_in_a_browser(tmp_path):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("chromium is not installed")
    files = ["<b>'north'/20240501_053000.wav", 'south"$x$/20240501_053000.wav']
    for file in files:
        write_wav(tmp_path / file, 0.3 * np.sin(np.arange(10 * RATE) / 2), RATE)
    cells = [(files[0], 0, 5, MARKUP, 0.9), (files[0], 5, 10, MARKUP, 0.8), (files[1], 0, 5, MARKUP, 0.6)]
    rows = pd.DataFrame([*cells, (files[1], 0, 5, "wren", 0.5)], columns=HEADER.split(","))
    write_csv(rows.assign(scientific_name="</i><script>"), tmp_path / "found.csv")
    write_csv(rows.assign(verdict=["", "", "no", ""]), tmp_path / "verdicts.csv")
    assert main(["report", str(tmp_path / "found.csv")]) == 0
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=["--disable-background-networking"])
        page, requests = browser.new_page(), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto((tmp_path / "found.html").as_uri())
        assert (page.title(), page.locator("script, img[src=x]").count()) == ("Survey: found.csv", 0)
        grid = [row.locator("th, td").all_text_contents() for row in page.locator("#sites tr").all()]
        assert grid == [["", "<b>'north'", 'south"$x$'], [MARKUP, "2", "1"], ["wren", "", "1"]]
        captions = [" ".join(text.split()) for text in page.locator("#s1 figcaption").all_text_contents()]
        assert captions[:2] == [f"0.90 {files[0]} at 0:00:00", f"0.60 reviewed: no {files[1]} at 0:00:00"]
        page.locator("#species a").first.click()
        seconds = page.locator("audio").first.evaluate("async sound => { await sound.play(); return sound.duration }")
        assert seconds == pytest.approx(5, abs=0.2)
        assert page.evaluate("[...document.images].map(image => image.naturalWidth)") == [420] * 4
        assert [url for url in requests if not url.startswith("data:")] == [page.url.partition("#")[0]]
