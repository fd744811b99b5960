import shutil

import numpy as np
import pandas as pd
import pytest
from conftest import finish, start_run

from birdnb.core.audio import write_wav
from birdnb.core.clips import CLIPS, converted, read_rows
from birdnb.core.errors import DataError
from birdnb.core.export import export_clips
from birdnb.core.scenes import Scenes, recordings_as_scenes


def test_one_long_noise_file_serves_every_fold(data, tmp_path):
    write_wav(tmp_path / "noise" / "night.wav", np.random.default_rng(0).normal(size=80 * 8000) / 9, 8000)
    noise = converted(
        finish(start_run(tmp_path / "run", data / "train", noise=[tmp_path / "noise"]), "convert"), "noise"
    )
    assert noise.loc[noise["pool"] == "noise1", "fold"].tolist() == [0, 0, 0, 0, 1, 1, 1, 1]


def test_exported_noise_keeps_the_folds_of_its_sources(data, tmp_path):
    run = finish(start_run(tmp_path / "run", data / "train"), "convert")
    recordings = converted(run, "recordings")
    export_clips(recordings.assign(end=1.0), run.store, tmp_path / "noise")
    again = finish(start_run(tmp_path / "run", data / "train", "convert.seed=5", noise=[tmp_path / "noise"]), "convert")
    assert (
        converted(again, "noise").query("pool == 'noise1'")["fold"].tolist()
        == converted(again, "recordings")["fold"].tolist()
    )


def test_soundscape_labels_may_use_common_names_but_must_name_a_class(data, tmp_path):
    def truth(label):
        (tmp_path / "labels.csv").write_text(
            f"filename,labels\n{min((data / 'soundscapes').glob('*.wav')).name},{label}"
        )
        run = start_run(
            tmp_path / "run",
            data / "train",
            soundscapes=data / "soundscapes",
            soundscape_labels=tmp_path / "labels.csv",
        )
        return Scenes.load(finish(run, "convert").finished("convert/soundscapes")).labels.table["labels"].tolist()

    assert truth("tin ticker;Dodo") == ["ticker;Dodo"]
    with pytest.raises(DataError, match=r"No label in .* \(Dodo\) is a class"):
        truth("Dodo")


def test_numbers_as_labels_several_or_none_to_a_row(data, tmp_path):
    files = sorted(shutil.copytree(data / "extra", tmp_path / "birds").rglob("*.wav"))
    labels = ["007;12", "12", "", "007;12", "12", "3"] * 3
    pd.DataFrame({"file": files, "labels": labels}).to_csv(tmp_path / "birds" / "labels.csv", index=False)
    run = finish(start_run(tmp_path / "run", tmp_path / "birds", "train.hold_out=one", recipe="stackup"))
    clips = read_rows(run.finished("pseudo_label/fold0") / CLIPS)
    assert set(clips["labels"].str.split(";").explode()) == {"007", "12", "3"}
    assert not clips.duplicated(["key", "start"]).any()


def test_a_stretch_of_a_scene_is_that_stretch_of_the_whole(data, tmp_path):
    run = finish(start_run(tmp_path, data / "train"), "mix_cv")
    plain = recordings_as_scenes(converted(run, "recordings"), max_s=60, most=1)
    for scenes in (plain, Scenes.load(run.finished("mix_cv/fold0"))):
        name = scenes.lengths.index[0]
        np.testing.assert_array_equal(
            scenes.render(name, run.store, 3, 7), scenes.render(name, run.store)[96_000:224_000]
        )
