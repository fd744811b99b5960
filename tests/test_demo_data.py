import numpy as np
import pandas as pd
import pytest
import soundfile

from birdnb.core.errors import DataError
from birdnb.tools import demo_data
from birdnb.tools.demo_data import RATE, SPECIES, make_demo_data, soundscape


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    make_demo_data(folder)
    return folder


def test_training_set(demo):
    table = pd.read_csv(demo / "train" / "train_metadata.csv")
    assert table.primary_label.value_counts().tolist() == [10] * 6
    assert sorted(table.groupby("primary_label").country.nunique()) == [1, 2, 2, 2, 2, 2]
    assert table.author.value_counts().min() > 2 and table.groupby("primary_label").author.nunique().min() >= 4
    assert 0 < (table.rating == 0).sum() < 10 and 0 < (table.secondary_labels != "[]").sum() < 30
    for name in table.filename:
        info = soundfile.info(demo / "train" / "train_audio" / name)
        assert info.samplerate == RATE and 8 <= info.duration <= 16
    assert (demo / "train" / "SYNTHETIC").read_bytes() == b""


def test_one_extra_recording_of_each_species_is_a_copy(demo):
    for species in SPECIES:
        train = {path.read_bytes() for path in (demo / "train" / "train_audio" / species.label).iterdir()}
        copies = [path.read_bytes() in train for path in (demo / "extra" / species.label).iterdir()]
        assert sorted(copies) == [False, False, True]


def test_soundscapes(demo):
    table = pd.read_csv(demo / "soundscapes" / "labels.csv", keep_default_na=False)
    assert table.start.tolist() == [0, 5, 10, 15, 20, 25] * 8 and (table.end == table.start + 5).all()
    assert table.labels.eq("").groupby(table.filename).all().sum() == 1
    assert set(table.labels.str.split(";").explode()) == {"", *(species.label for species in SPECIES)}
    assert {soundfile.info(demo / "soundscapes" / name).duration for name in table.filename} == {30}


def test_soundscape_labels_are_exact(monkeypatch):
    monkeypatch.setattr(demo_data, "_background", lambda rng, seconds, rms: np.zeros(seconds * RATE, np.float32))
    rng = np.random.default_rng(0)
    for species in SPECIES * 5:
        audio, windows = soundscape(rng, [species])
        heard = np.abs(audio.reshape(6, -1)).max(axis=1) > 1e-3
        assert windows == [{species.label} if sound else set() for sound in heard]


def test_the_seed_decides_and_a_made_set_is_left_alone(demo, tmp_path):
    make_demo_data(tmp_path, recordings=1)
    make_demo_data(tmp_path, seed=1)
    assert len(list(tmp_path.glob("train/train_audio/*/*"))) == 6
    for path in [*tmp_path.glob("soundscapes/*"), *tmp_path.glob("noise/*"), *tmp_path.glob("train/*/beeper/*")]:
        assert path.read_bytes() == (demo / path.relative_to(tmp_path)).read_bytes()


def test_a_folder_in_use_is_not_replaced(tmp_path):
    (tmp_path / "mine.wav").touch()
    with pytest.raises(DataError, match="holds something else"):
        make_demo_data(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["mine.wav"]
