import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import birdnb
from birdnb.core.audio import read_audio, write_wav
from birdnb.core.card import Trained
from birdnb.core.errors import BirdnbError
from birdnb.core.openvino_engine import OpenVinoEngine
from birdnb.core.ranges import Ranges
from birdnb.core.torch_engine import TorchEngine
from birdnb.tools.cli import main


@pytest.fixture(scope="module")
def model(demo):
    return birdnb.load(demo / "model", device="cpu")


@pytest.fixture(scope="module")
def files(demo):
    return sorted((demo / "synthetic" / "soundscapes").glob("*.wav"))[:3]


def edited(model, folder, **changes):
    shutil.copytree(model.folder, folder)
    (folder / "model.json").write_text(json.dumps(json.loads((folder / "model.json").read_text()) | changes))
    return folder


def test_openvino_agrees_with_torch(model, files):
    members = [Trained(model.folder, blueprint) for blueprint in model.card.members]
    windows = read_audio(files[0], 16_000).reshape(6, -1)
    ours = OpenVinoEngine(members, window_s=5, precision="float32")(windows)
    assert np.ptp(ours) > 0.3
    np.testing.assert_allclose(ours, TorchEngine.load(members, device="cpu", precision="float32")(windows), atol=1e-3)


def test_scores_depend_on_neither_the_batch_nor_the_other_files(model, files, monkeypatch):
    together = model.predict(files, format="scores")
    monkeypatch.setattr(model.engine, "batch", 1)
    pd.testing.assert_frame_equal(
        together[6:12].reset_index(drop=True), model.predict(files[1], format="scores"), check_exact=True
    )


@pytest.mark.parametrize("format", ["csv", "scores"])
def test_the_command_writes_what_python_returns(model, files, tmp_path, format, monkeypatch):
    expected = model.predict(files, format=format)
    monkeypatch.setattr("birdnb.core.detections.WINDOWS_A_TABLE", 5)
    assert (
        main(["predict", str(model.folder), *map(str, files), "--out", str(tmp_path / "o.csv"), "--format", format])
        == 0
    )
    columns = ["species", "score"] if format == "csv" else model.card.classes
    assert list(expected)[: 3 + len(columns)] == ["file", "start", "end", *columns] and len(expected) > 5
    written = pd.read_csv(tmp_path / "o.csv", keep_default_na=False)
    pd.testing.assert_frame_equal(written, expected, check_dtype=False, atol=1e-7)


def test_detections_are_the_scores_that_reach_a_threshold(model, files):
    scores = model.predict(files, format="scores").iloc[:, 3:]
    assert len(model.predict(files)) == (scores >= pd.Series(model.card.thresholds)).sum().sum()
    assert len(model.predict(files, threshold=0.1)) == (scores >= 0.1).sum().sum()
    assert len(model.predict(files, threshold="birds_per_row:0.5")) == 9
    assert len(model.predict(files, threshold="quantile:0.75")) == 27


def test_every_window_is_scored_and_silence_is_quiet(model, tmp_path):
    write_wav(tmp_path / "a.wav", np.zeros(round(11.5 * 44_100)), 44_100)
    write_wav(tmp_path / "b.wav", np.sin(np.arange(80)), 8000)
    scores = model.predict(tmp_path, format="scores")
    assert scores[["start", "end"]].to_numpy().tolist() == [[0, 5], [5, 10], [10, 11.5], [0, 0.01]]
    assert model.predict(tmp_path / "a.wav", threshold=0).empty


def test_a_bad_file_is_named_and_stops_nothing(model, files, tmp_path, capsys):
    shutil.copy(files[0], tmp_path / "good.wav")
    (tmp_path / "bad.wav").write_text("not audio")
    assert main(["predict", str(model.folder), str(tmp_path), "--format=scores", "--out", str(tmp_path / "o.csv")]) == 1
    assert "bad.wav: Skipped: it is not audio" in capsys.readouterr().err
    assert pd.read_csv(tmp_path / "o.csv")["file"].tolist() == [str(tmp_path / "good.wav")] * 6
    with pytest.warns(UserWarning, match="bad.wav"):
        nothing = model.predict(tmp_path / "bad.wav")
    assert nothing.empty and list(nothing.attrs["problems"]) == [str(tmp_path / "bad.wav")]


def test_the_output_never_replaces_an_input(model, files, capsys):
    for out in (files[0], model.folder / "model.json"):
        before = out.read_bytes()
        assert main(["predict", str(model.folder), str(files[0].parent), "--out", str(out)]) == 2
        assert "Name a new file" in capsys.readouterr().err and out.read_bytes() == before


def test_the_place_filter(model, files, tmp_path):
    absent, *others = model.card.classes
    rows = pd.DataFrame({"labels": absent, "latitude": [50.0] * 40, "longitude": 5.0, "month": 5})
    filtered = birdnb.load(edited(model, tmp_path / "m", ranges=Ranges.from_recordings(rows).to_json()))
    plain = model.predict(files[0], format="scores")
    for latitude, date, dropped in ((50, "2024-06-01", False), (50, "2024-12-01", True), (-30, None, True)):
        scores = filtered.predict(files[0], format="scores", latitude=latitude, longitude=5, date=date)
        assert scores[absent].equals(plain[absent] * (not dropped)) and scores[others].equals(plain[others])
    (tmp_path / "sites.csv").write_text("site,latitude,longitude\nelsewhere,1,2\n")
    with pytest.raises(BirdnbError, match="does not say where"):
        filtered.predict(files[0], sites=tmp_path / "sites.csv")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 3}, "Upgrade birdnb"),
        ({"window_s": "long"}, "window_s"),
        ({"classes": ["x"]}, "do not match"),
    ],
)
def test_a_card_that_cannot_be_used_is_refused(model, tmp_path, changes, message):
    with pytest.raises(BirdnbError, match=message):
        birdnb.load(edited(model, tmp_path / "m", **changes))


def test_openvino_sends_no_telemetry_whoever_imports_it():
    code = "import sys, birdnb; print(sys.modules['openvino_telemetry'])"
    assert subprocess.check_output([sys.executable, "-c", code]).strip() == b"None"


def test_prediction_imports_no_torch_and_no_telemetry(model, files, tmp_path):
    model.predict(files[0])
    code = (
        "import sys, birdnb; birdnb.load(sys.argv[1], device='cpu').predict(sys.argv[2]);"
        "print(list(filter(sys.modules.get, ['torch', 'librosa', 'audiomentations', 'openvino_telemetry'])))"
    )
    env = os.environ | {"CI": "", "HOME": str(tmp_path)}
    assert subprocess.check_output([sys.executable, "-c", code, model.folder, files[0]], env=env).strip() == b"[]"
    assert not list(tmp_path.iterdir())
