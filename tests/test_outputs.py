"""Formats, options and broken runs, with an engine that scores a window by its own samples."""

import io
import json
import os
import shutil
import signal
import subprocess
import sys
import tracemalloc
from datetime import datetime
from pathlib import Path

import crowsetta
import numpy as np
import pandas as pd
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

import birdnb
from birdnb.core.annotations import read_labels
from birdnb.core.audio import write_wav
from birdnb.core.card import Blueprint, Card, write_card
from birdnb.core.detections import parse_threshold
from birdnb.core.errors import SettingError
from birdnb.core.held_out import Scored
from birdnb.core.journal import Journal, Work
from birdnb.core.outputs import _workroom
from birdnb.core.postprocess import PostProcess
from birdnb.core.recorders import recorder_name, start_time
from birdnb.core.settings import FrontEnd
from birdnb.core.submission import submit
from birdnb.tools.cli import main

RATE = 1000
CLASSES = ["wren", "NA", "=owl"]
NAMES = {"wren": {"scientific_name": "Troglodytes aedon", "common_name": "House Wren"}}
FORMATS = ["csv", "scores", "raven", "audacity"]


class Engine:
    """A class's score is one sample of the window. After `limit` windows it calls `snap`."""

    threads, batch, rates = 2, 2, ()

    def __init__(self, limit=np.inf, snap=None, classes=3):
        self.seen, self.limit, self.snap, self.classes = [], limit, snap, classes

    def __call__(self, windows):
        self.seen += [1] * len(windows)
        if len(self.seen) > self.limit:
            self.snap()
        return [np.abs(windows[:, : self.classes])]


def interrupt():
    raise KeyboardInterrupt


def make_model(classes=CLASSES, **fields):
    Path("model").mkdir(exist_ok=True)
    Path("model/a.safetensors").write_text("weights")
    member = Blueprint("a.safetensors", "resnet18", "gem", len(classes), RATE, FrontEnd())
    write_card(Path("model"), Card(classes, 5, [member], dict.fromkeys(classes, 0.5), **fields))


def record(name, seconds, *calls):
    """Write a recording in which each call is a window and a class."""
    audio = np.zeros(round(seconds * RATE))
    for window, label in calls:
        audio[window * 5 * RATE + CLASSES.index(label)] = 0.75
    write_wav(name, audio, RATE)


@pytest.fixture(autouse=True)
def use(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_model(names=NAMES)
    record("card/a/20241231_235955.WAV", 12.5, (0, "wren"), (1, "NA"))
    record("card/a/quiet.wav", 7.25)
    record("card/b/20241231_235955.WAV", 10, (1, "=owl"))
    record("card/b/é, two.wav", 5, (0, "wren"))

    def use(engine):
        monkeypatch.setattr("birdnb.core.model.open_engine", lambda *_, **__: engine)
        return engine

    use(Engine())
    return use


def predict(*options, out="out"):
    return main(["predict", "model", "card", "--out", out, *options])


def read(path="out", **options):
    return pd.read_csv(path, keep_default_na=False, **options)


def beside():
    return sorted(path.name for path in Path().iterdir())


def contents(path):
    files = sorted(Path(path).rglob("*.txt")) if Path(path).is_dir() else [Path(path)]
    return {file.relative_to(path).as_posix(): file.read_bytes() for file in files}


@pytest.mark.parametrize(
    ("name", "recorder", "time"),
    [
        ("20240501_053000.WAV", "", "2024-05-01 05:30:00"),
        ("20240501_053000T.WAV", "", "2024-05-01 05:30:00"),
        ("242A2604603691DD_20250503_031300.WAV", "242A2604603691DD", "2025-05-03 03:13:00"),
        (r"D:\20200101_000000\S4A03895_20190522_060000.wav", "S4A03895", "2019-05-22 06:00:00"),
        ("Swift_2_20240229_235959(-0500).wav", "Swift_2", "2024-02-29 23:59:59"),
        ("5E90A4D4.WAV", "", "2020-04-10 16:54:44"),
        *((name, "", None) for name in ["20230229_053000.WAV", "20240501_250000.WAV", "19700101_000012.WAV"]),
        *((name, "", None) for name in ["60123456.WAV", "DEADBEEF.WAV", "20240501_053000/a.wav", "20240501.wav"]),
    ],
)
def test_recorder_names(name, recorder, time):
    assert (recorder_name(name), start_time(name)) == (recorder, time and datetime.fromisoformat(time))


def test_thresholds_are_read():
    assert parse_threshold("1e-5") == parse_threshold(1e-5) == ("fixed", 1e-5)
    assert parse_threshold("Birds-per-row: 2e-1") == ("birds_per_row", 0.2)
    for text in ["", "nan", "-0.1", "1.5", "quantile:0", "species:0.5", "birds_per_row:inf"]:
        with pytest.raises(SettingError, match="cannot be"):
            parse_threshold(text)


def test_detections_have_times_and_names():
    assert predict() == 0
    assert Path("out").read_text().splitlines() == [
        "file,start,end,species,score,time,common_name,scientific_name",
        "card/a/20241231_235955.WAV,0.0,5.0,wren,0.75,2024-12-31 23:59:55,House Wren,Troglodytes aedon",
        "card/a/20241231_235955.WAV,5.0,10.0,NA,0.75,2025-01-01 00:00:00,,",
        "card/b/20241231_235955.WAV,5.0,10.0,'=owl,0.75,2025-01-01 00:00:00,,",
        '"card/b/é, two.wav",0.0,5.0,wren,0.75,,House Wren,Troglodytes aedon',
    ]
    assert beside() == ["card", "model", "out"]
    make_model()
    assert list(birdnb.load("model").predict("card/a/quiet.wav")) == ["file", "start", "end", "species", "score"]


def test_raven_times_run_on_across_files():
    Path("card/a/broken.wav").touch()
    assert predict("--format=raven") == 1
    boxes = crowsetta.formats.bbox.Raven.from_file(Path("out").rename("out.txt"), annot_col="Begin Path").to_bbox()
    assert [(box.onset, box.offset) for box in boxes] == [(0, 5), (5, 10), (24.75, 29.75), (29.75, 34.75)]
    assert (boxes[0].low_freq, boxes[0].high_freq) == (FrontEnd().min_hz, FrontEnd().max_hz)
    expected = birdnb.load("model").predict(["card/a/20241231_235955.WAV", "card/b"])
    table = read_labels(Path("out.txt")).table
    assert table[["file", "start", "end", "labels"]].to_numpy().tolist() == [
        [str(Path(file).absolute()), *rest] for file, *rest in expected.iloc[:, :4].to_numpy().tolist()
    ]


def test_audacity_labels_keep_namesakes_apart():
    record("card/a/quiet.flac", 5, (0, "NA"))
    Path("card/a/broken.wav").touch()
    assert predict("--format=audacity") == 1
    assert contents("out") == {
        "a/20241231_235955.WAV.birdnb.txt": b"0.000000\t5.000000\twren\n5.000000\t10.000000\tNA\n",
        "a/quiet.flac.birdnb.txt": b"0.000000\t5.000000\tNA\n",
        "a/quiet.wav.birdnb.txt": b"",
        "b/20241231_235955.WAV.birdnb.txt": b"5.000000\t10.000000\t=owl\n",
        "b/é, two.wav.birdnb.txt": b"0.000000\t5.000000\twren\n",
    }
    labels = crowsetta.formats.seq.AudSeq.from_file("out/b/é, two.wav.birdnb.txt")
    assert (labels.labels.tolist(), labels.end_times.tolist()) == (["wren"], [5])


def test_audacity_replaces_only_its_own_folder(capsys):
    assert predict("--format=audacity") == predict("--format=audacity", "--species=NA") == 0
    Path("out/a/notes.txt").write_text("mine")
    before = contents("out")
    for out in ("out", "card", "out/a/notes.txt", "."):
        assert predict("--format=audacity", out=out) == 2
        assert "folder of their own" in capsys.readouterr().err
    assert contents("out") == before


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
@pytest.mark.parametrize("format", FORMATS)
def test_odd_file_names(format):
    for name in (b"caf\xe9.wav", b'tab\tand "quote".wav', b"new\rline.wav", b"100%s.wav"):
        shutil.copy("card/b/é, two.wav", Path("card", os.fsdecode(name)))
    assert predict("--format", format) == 0
    if format != "audacity":
        assert len(read(sep="\t" if format == "raven" else ",")) == (12 if format == "scores" else 8)


def test_species_by_any_name(capsys):
    for names in (["wren"], ["HOUSE WREN"], ["Troglodytes aedon,", "wren"]):
        assert predict("--species", *names) == 0 and read()["species"].tolist() == ["wren", "wren"]
    assert list(birdnb.load("model").predict("card", format="scores", species=["NA", "wren"]))[3:] == ["wren", "NA"]
    assert predict("--species", "House Wern") == 2
    assert "Did you mean House Wren?" in capsys.readouterr().err


def test_species_from_a_checklist(capsys):
    Path("list.txt").write_text("NA\nHouse Wern\nDodo\n")
    assert predict("--species", "list.txt") == 0 and read()["species"].tolist() == ["NA"]
    assert "2 of the 3 species in list.txt: House Wern (Did you mean House Wren?), Dodo." in capsys.readouterr().err
    with pytest.warns(UserWarning, match="Dodo"):
        birdnb.load("model").predict("card", species=Path("list.txt"))
    assert predict("--species", "list.txt", out="list.txt") == 2
    Path("list.txt").write_text("Dodo\n")
    assert predict("--species", "list.txt") == 2


def test_a_channel_is_chosen(capsys):
    audio = np.zeros((5 * RATE, 2))
    audio[0, 0] = audio[1, 1] = 0.75
    soundfile.write("card/stereo.wav", audio, RATE)
    assert birdnb.load("model").predict("card/stereo.wav", channel=0)["species"].tolist() == ["wren"]
    assert predict("--channel=1", "--format=raven") == 1
    assert read(sep="\t")[["Channel", "Species"]].to_numpy().tolist() == [[2, "NA"]]
    assert "quiet.wav: Skipped: it has no channel 1" in capsys.readouterr().err
    assert predict("--channel=-1") == 2 and beside() == ["card", "model", "out"]


@pytest.fixture
def survey():
    """Add an unreadable file, a damaged one, and 600 windows in one."""
    make_model(names=NAMES, postprocess=PostProcess(file_mean=0.5, neighbours=0.1))
    Path("card/a/0.wav").touch()
    Path("card/a/1.wav").write_bytes(Path("card/a/20241231_235955.WAV").read_bytes()[:15_000])
    write_wav("card/c/long.wav", np.random.default_rng(0).uniform(-1, 1, 2_998_000), RATE)


@pytest.mark.parametrize("format", FORMATS)
def test_an_interrupted_run_ends_as_an_unbroken_one(survey, use, capsys, format):
    assert predict("--format", format, out="whole") == 1
    problems = capsys.readouterr().err.splitlines()[:2]
    for _ in range(2):
        use(Engine(250, interrupt))
        assert predict("--format", format) == 130 and not Path("out").exists()
    capsys.readouterr()
    engine = use(Engine())
    assert predict("--format", format) == 1
    assert capsys.readouterr().err.splitlines()[1:3] == problems
    assert contents("out") == contents("whole") and len(engine.seen) <= 250
    assert beside() == ["card", "model", "out", "whole"]


@pytest.mark.skipif(os.name == "nt", reason="no SIGKILL")
def test_a_killed_run_with_a_torn_journal_goes_on(survey, use):
    code = (
        "import os, birdnb.core.model as model, test_outputs as test;"
        "model.open_engine = lambda *_, **__: test.Engine(400, lambda: os.kill(os.getpid(), 9));"
        "test.predict()"
    )
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parent)}
    assert subprocess.run([sys.executable, "-c", code], env=env).returncode == -signal.SIGKILL
    journal = Path(".out.birdnb/journal")
    journal.write_bytes(journal.read_bytes()[:-7])
    engine = use(Engine())
    assert predict() == 1 and len(engine.seen) <= 360
    assert predict(out="whole") == 1 and contents("out") == contents("whole")
    assert beside() == ["card", "model", "out", "whole"]


@pytest.mark.parametrize("change", ["weights", "audio", "channel", "thresholds"])
def test_stale_work_is_not_used(survey, use, change):
    use(Engine(400, interrupt))
    assert predict() == 130
    long, card = Path("card/c/long.wav"), json.loads(Path("model/model.json").read_text())
    if change == "weights":
        Path("model/a.safetensors").write_text("WEIGHTS")
    elif change == "audio":
        before = long.stat()
        write_wav(long, soundfile.read(long)[0][::-1], RATE)
        os.utime(long, ns=(before.st_atime_ns, before.st_mtime_ns))
    elif change == "thresholds":
        Path("model/model.json").write_text(json.dumps(card | {"thresholds": dict.fromkeys(CLASSES, 0.9)}))
    engine, options = use(Engine()), ["--channel=0"] * (change == "channel")
    predict(*options)
    assert (len(engine.seen) >= 600) == (change != "thresholds")
    predict(*options, out="whole")
    assert contents("out") == contents("whole")


def test_a_run_on_a_cluster_goes_on_by_whole_files(survey, use, monkeypatch):
    monkeypatch.setattr("birdnb.core.model.spread", lambda work, tasks, _: map(work, tasks))
    monkeypatch.setattr("birdnb.core.model._worker_model", lambda folder, *_: birdnb.load(folder))
    monkeypatch.setattr("birdnb.core.model.FILES_A_TASK", 1)
    assert predict(out="whole") == 1
    use(Engine(400, interrupt))
    assert predict("--scheduler=elsewhere") == 130
    engine = use(Engine())
    assert predict("--scheduler=elsewhere") == 1
    assert contents("out") == contents("whole") and len(engine.seen) == 600


def test_a_second_run_on_one_output_is_refused(capsys):
    with _workroom(Path("out").resolve(), "") as (_, draft):
        draft.write_text("half")
        assert predict() == 2 and "Another run" in capsys.readouterr().err
        assert draft.read_text() == "half"


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.floats(0, 1), st.sampled_from([b"", bytes(40), b"\xff" * 40]))
def test_a_journal_cut_anywhere_keeps_its_whole_records(share, junk):
    journal = Journal(file := io.BytesIO(), "")
    work = Work(Path(__file__), journal.key(Path(__file__)))
    for number in range(4):
        work.parts.append(np.full((2, 3), number + 0.1, np.float32))
        journal.keep(work)
    size = len(file.getvalue())
    again = Journal(file := io.BytesIO(file.getvalue()[: round(share * size)] + junk), "")
    whole = round(share * size) * 4 // size
    np.testing.assert_array_equal(again.recall(work.path, work.key).parts, work.parts[:whole])
    assert len(file.getvalue()) == whole * size // 4


def test_a_submission_goes_on_past_a_link_to_nothing(capsys):
    record("comp/test_soundscapes/b.wav", 5, (0, "wren"))
    Path("comp/test_soundscapes/a.wav").symlink_to("gone.wav")
    Path("comp/sample_submission.csv").write_text("row_id,wren\na_5,0\nb_5,0\n")
    table = submit(birdnb.load("model"), Path("comp"), Path("submission.csv"))
    assert table.to_numpy().tolist() == [["a_5", 0], ["b_5", 0.75]]
    assert "a.wav: Skipped" in "".join(capsys.readouterr())


def test_a_run_scores_digital_silence_as_prediction_does():
    make_model(postprocess=PostProcess(file_mean=1, neighbours=0.2))
    record("gap.wav", 15, (0, "wren"), (2, "wren"))
    model, raw = birdnb.load("model"), np.float32([[0.75, 0, 0], [0, 0, 0], [0.75, 0, 0]])
    table = model.predict("gap.wav", format="scores")
    held_out = Scored(None, CLASSES, table.iloc[:, :3], raw, np.ones(3)).processed(model.card)
    assert table["wren"].tolist() == held_out[:, 0].tolist() == pytest.approx([0.8, 0, 0.8])


def test_postprocessing_by_a_few_classes_changes_nothing(survey, monkeypatch):
    whole = birdnb.load("model").predict("card/c", format="scores")
    monkeypatch.setattr("birdnb.core.model.SCORES_AT_ONCE", 1)
    pd.testing.assert_frame_equal(birdnb.load("model").predict("card/c", format="scores"), whole, check_exact=True)


def test_memory_does_not_grow_with_the_files(use, monkeypatch):
    make_model([f"bird{number}" for number in range(400)])
    use(Engine(classes=400))
    monkeypatch.setattr("birdnb.core.detections.WINDOWS_A_TABLE", 100)
    monkeypatch.setattr("birdnb.core.scanner.cores", lambda: 1)
    record("card/0.wav", 100)
    for number in range(1, 200):
        os.link("card/0.wav", f"card/{number}.wav")
    tracemalloc.start()
    assert predict() == 0
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200 * 20 * 400 * 4 / 2  # half of what the scores come to
