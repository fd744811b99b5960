import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from birdnb.core.catalogue import clips_around, read_catalogue
from birdnb.core.errors import DataError


def make(folder, audio, texts=None):
    for name, text in {**dict.fromkeys(audio.split(), ""), **(texts or {})}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
    return folder


def rows(catalogue, columns="file labels"):
    return catalogue.recordings[columns.split()].to_numpy().tolist()


def test_species_folders(tmp_path):
    catalogue = read_catalogue(make(tmp_path, "all/NA/x/1.wav all/wren/XC7.mp3 all/nocall/3.wav all/loose.wav"))
    assert rows(catalogue, "file labels source_id") == [
        ["all/NA/x/1.wav", "NA", ""],
        ["all/nocall/3.wav", "", ""],
        ["all/wren/XC7.mp3", "wren", "XC7"],
    ]
    assert rows(catalogue, "path start end month fold")[0] == [str(tmp_path / "all/NA/x/1.wav"), 0, math.inf, 0, -1]
    assert catalogue.problems["file"].tolist() == ["all/loose.wav"]


def test_cornell_2020(tmp_path):
    table = (
        "rating,ebird_code,date,filename,species,secondary_labels,sci_name,latitude,primary_label,recordist,country\n"
        "3.5,aldfly,2013-05-25,XC1.mp3,Alder Flycatcher,\"['Corvus b_Crow', 'Bubo b_Owl']\",Empidonax a,44.8,E,Jo,US\n"
        "0,amecro,2013-05-00,XC2.mp3,American Crow,[],Corvus x,Not specified,Corvus b_Crow,Al,US\n"
    )
    texts = {"train.csv": table, "example_test_audio_summary.csv": "filename_seconds,birds\na_5,x\n"}
    catalogue = read_catalogue(make(tmp_path, "train_audio/aldfly/XC1.mp3 train_audio/amecro/XC2.mp3", texts))
    assert rows(catalogue, "labels secondary recordist date month") == [
        ["aldfly", "amecro", "Jo", "2013-05-25", 5],
        ["amecro", "", "Al", "", 5],
    ]
    assert catalogue.recordings[["rating", "latitude"]].fillna(-1).to_numpy().tolist() == [[3.5, 44.8], [-1, -1]]
    assert catalogue.species.iloc[0].tolist() == ["aldfly", "Empidonax a", "Alder Flycatcher"]


def test_birdclef_2025(tmp_path):
    texts = {
        "train.csv": "primary_label,secondary_labels,filename,url\n0139,[''],0139/iNat5.ogg,\n"
        "ani,\"['21', 'ani']\",ani/a.ogg,https://xeno-canto.org/9\n",
        "taxonomy.csv": "primary_label,scientific_name,common_name\n21,A b,Frog\n0139,C d,Cricket\n",
        "train_soundscapes_labels.csv": "filename,start,end,primary_label\ns.ogg,0,5,21\n",
    }
    catalogue = read_catalogue(make(tmp_path, "train_audio/0139/iNat5.ogg train_audio/ani/a.ogg s/s.ogg", texts))
    assert rows(catalogue, "labels secondary source_id") == [["0139", "", "iNat5"], ["ani", "21", "XC9"]]
    assert catalogue.species["label"].tolist() == ["21", "0139", "ani"]


@pytest.mark.parametrize("missing", ["1.ogg", "tit/1.ogg", "/old/tit/1.ogg"])
def test_missing_audio_is_never_replaced(tmp_path, missing):
    table = f"filename,primary_label\n2.ogg,tit\n{missing},tit\n"
    catalogue = read_catalogue(make(tmp_path, "audio/tit/2.ogg audio/wren/1.ogg", {"train_metadata.csv": table}))
    assert rows(catalogue) == [["audio/tit/2.ogg", "tit"]]
    assert catalogue.problems.to_numpy().tolist() == [[missing, "The audio is missing (train_metadata.csv, line 3)."]]


def test_repeats_spellings_and_folds(tmp_path):
    table = (
        "file,label,rating,fold,author\na.wav,wren,,7,\n.\\a.wav,tit,4,3,Jo\nb.wav, Wren,,3,\nc,wren,,,\nd.wav,,,3,\n"
    )
    catalogue = read_catalogue(make(tmp_path, "a.wav b.wav c.wav d.wav", {"my.csv": table}))
    assert rows(catalogue, "labels fold") == [["wren;tit", 1], ["wren", 0], ["wren", -1], ["", 0]]
    assert rows(catalogue, "rating recordist")[0] == [4, "Jo"]
    assert catalogue.problems["problem"].tolist() == ["The label 'Wren' was read as 'wren'."]


def test_table_may_point_outside_its_folder(tmp_path):
    table = f"file,label\n../a.wav,x\n{tmp_path}/b.wav,y\n"
    catalogue = read_catalogue(make(tmp_path, "a.wav b.wav", {"t/t.csv": table}) / "t/t.csv")
    assert rows(catalogue, "file path") == [[f"../{name}", str(tmp_path / name)] for name in ("a.wav", "b.wav")]


def test_dcase(tmp_path):
    catalogue = read_catalogue(make(tmp_path, "wav/1.wav wav/2.wav", {"ff.csv": "itemid,hasbird\n1,1\n2,0\n"}))
    assert rows(catalogue) == [["wav/1.wav", "bird"], ["wav/2.wav", ""]]


def test_annotation_files(tmp_path):
    texts = {
        "notes/a.Table.1.selections.txt": "Begin Time (s)\tEnd Time (s)\tSpecies\n1\t2\twren\n30\t31\t\n",
        "notes/b.txt": "20\t21\ttit\n",
        "notes/bad.txt": "5\t1\ttit\n",
        "notes/quiet.Table.1.selections.txt": "Begin Time (s)\tEnd Time (s)\tSpecies\n",
    }
    catalogue = read_catalogue(make(tmp_path, "wav/a.wav wav/b.wav wav/c.wav wav/quiet.wav", texts))
    assert rows(catalogue, "file start end labels") == [["wav/a.wav", 0, 5, "wren"], ["wav/b.wav", 18, 23, "tit"]]
    assert catalogue.problems["file"].tolist() == ["notes/bad.txt", "wav/c.wav"]


def test_calls_of_other_species_in_a_species_folder(tmp_path):
    table = "file,start,end,label\na.wav,1,2,tit\na.wav,2,3,wren\n"
    assert rows(read_catalogue(make(tmp_path, "tit/a.wav", {"calls.csv": table}))) == [["tit/a.wav", "tit;wren"]]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 6000), st.integers(0, 2000)), max_size=12), st.sampled_from([0.7, 5.0]))
def test_clips_cover_the_calls_and_nothing_else(spans, clip_s):
    events = [(start / 100, (start + length) / 100, str(row), row) for row, (start, length) in enumerate(spans)]
    clips = list(clips_around(events, clip_s))
    for start, end, labels, _ in clips:
        assert start >= 0 and clip_s <= end - start < clip_s + 1e-6
        sure = {label for begin, stop, label, _ in events if begin < end - 1e-3 and stop > start + 1e-3}
        near = {label for begin, stop, label, _ in events if begin < end + 1e-3 and stop > start - 1e-3}
        assert sure <= set(labels.split(";")) <= near
    for begin, stop, label, _ in events:
        for time in (begin, (begin + stop) / 2, stop):
            assert any(a - 1e-3 <= time <= b + 1e-3 and label in cell.split(";") for a, b, cell, _ in clips)


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        ({}, "Found no labels"),
        ({"t.csv": "file,bird_sp\na.wav,x\n"}, "t.csv is not used"),
        ({"t.csv": "file,label\na.wav,x\n", "u.csv": "file,label\na.wav,y\n"}, "t.csv, u.csv"),
        ({"t.csv": "file,label\ngone.wav,x\n"}, "no labelled audio.*gone.wav"),
        ({"t.csv": "file,label\na.wav,start\n"}, "cannot be named 'start'"),
        ({"t.csv": 'file,label\na.wav,x\nb.wav,"x, y"\n'}, "looks like several labels"),
        ({"t.csv": "file,label,lat\na.wav,x,95\n"}, "line 2: lat is '95'"),
        ({"t.csv": "file,start,end,label\na.wav,1,1e12,x\n"}, "in seconds"),
        ({"a.txt": "5\t1\tx\n"}, "line 1 ends at 1"),
    ],
)
def test_refusals(tmp_path, texts, message):
    with pytest.raises(DataError, match=message):
        read_catalogue(make(tmp_path, "audio/a.wav audio/b.wav", texts))
