import shutil

import numpy as np
import pandas as pd
import pytest
import soundfile
from conftest import finish, start_run
from hypothesis import given, settings
from hypothesis import strategies as st

from birdnb.core.calls import Targets
from birdnb.core.clips import CLIPS, converted, read_rows, species_table
from birdnb.core.errors import DataError, SettingError
from birdnb.core.excerpts import read_excerpts, spread_stretches
from birdnb.core.jobs import list_jobs, parent_job
from birdnb.core.scenes import Scenes
from birdnb.core.settings import Examples
from birdnb.tools.cli import main

RATE = 8000
FAST = (f"convert.sample_rate={RATE}", "frontend.max_hz=4000")
RAVEN = "Selection\tView\tChannel\tBegin Time (s)\tEnd Time (s)\tSpecies\n"


def record(path, seconds, channels=1):
    """Write noise that is different for every name."""
    path.parent.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(list(f"{path.parent.name}/{path.name}".encode()))
    soundfile.write(path, audio := rng.uniform(-0.5, 0.5, (seconds * RATE, channels)), RATE)
    return audio


def annotate(path, seconds, calls):
    record(path, seconds)
    lines = [f"{n}\tSpectrogram 1\t1\t{start}\t{end}\t{label}\n" for n, (start, end, label) in enumerate(calls, 1)]
    path.with_suffix(".Table.1.selections.txt").write_text(RAVEN + "".join(lines))


@pytest.fixture
def focal(tmp_path):
    for label in ("eurbla", "winwre"):
        for number in range(2):
            record(tmp_path / "focal" / label / f"{number}.wav", 2)
    names = "label,scientific_name,common_name\neurbla,Turdus merula,Blackbird\nwinwre,Troglodytes hiemalis,Winter Wren"
    (tmp_path / "focal" / "species.csv").write_text(names)
    return tmp_path / "focal"


def convert(data, *overrides, **inputs):
    return finish(start_run(data.parent / "run", data, *FAST, *overrides, **inputs), "convert")


def spans(rows, *more):
    return rows[["file", "start", "end", *more]].to_numpy().tolist()


def problems(run):
    return dict(read_rows(run.folder / "problems.csv")[["file", "problem"]].to_numpy())


@pytest.fixture
def field(tmp_path):
    annotate(tmp_path / "field" / "a.wav", 60, [(10, 11, "blackbird"), (30, 32, ""), (57, 58, "Owl")])
    annotate(tmp_path / "field" / "b.wav", 10, [(4, 6, "Troglodytes hiemalis")])
    for name in ("empty", "unheard"):
        record(tmp_path / "field" / f"{name}.wav", 3)
    (tmp_path / "field" / "empty.txt").touch()
    return tmp_path / "field"


def test_annotations_join_the_training_set_by_any_name(focal, field):
    alone = converted(convert(focal), "recordings")
    run = convert(focal, annotations=[field])
    rows = converted(run, "recordings")
    assert species_table(run)["label"].tolist() == ["eurbla", "winwre", "Owl"]
    pd.testing.assert_frame_equal(rows[:4], alone)
    assert spans(rows[4:], "labels") == [
        ["field/a.wav", 8, 13, "eurbla"],
        ["field/a.wav", 55, 60, "Owl"],
        ["field/b.wav", 2.5, 7.5, "winwre"],
    ]
    assert set(converted(run, "noise")["pool"]) == {"synthetic"}


@pytest.mark.parametrize("joined", [True, False])
def test_only_complete_annotation_gives_noise(focal, field, joined):
    run = convert(focal, annotations=[field], complete=True) if joined else convert(field, complete=True)
    noise = converted(run, "noise").query("pool == 'unlabelled'")
    assert spans(noise.assign(file=noise["file"].str.removeprefix("field/"))) == [
        ["a.wav", 0, 8],
        ["a.wav", 13, 29],
        ["a.wav", 33, 55],
        ["empty.wav", 0, 3],
    ]
    assert problems(run) == {"unheard.wav": "It has no annotation file."}


def test_site_folders_are_not_taken_for_species(focal, tmp_path):
    for site in ("marsh", "wood"):
        record(tmp_path / "sites" / site / "1.wav", 1)
    with pytest.raises(DataError, match="holds no Raven or Audacity file"):
        convert(focal, annotations=[tmp_path / "sites"])


def test_two_long_recordings_are_held_out_in_blocks(tmp_path, capsys):
    for name in ("owl", "tit"):
        calls = [(at, at + 1.5, "wren" if at % 2 else name) for at in range(0, 200, 3)]
        annotate(tmp_path / "long" / f"{name}.wav", 240, calls)
    run = convert(tmp_path / "long", complete=True)
    rows = converted(run, "recordings")
    for fold in (0, 1):
        assert set(rows.loc[rows["fold"] == fold, "labels"].str.split(";").explode()) >= {"owl", "tit", "wren"}
    pairs = rows.merge(rows, on="key").query("fold_x != fold_y")
    assert not ((pairs["start_x"] < pairs["end_y"]) & (pairs["start_y"] < pairs["end_x"])).any()
    assert read_rows(run.finished("convert/recordings") / "notes.csv")["note"].str.contains("blocks of time").all()
    assert "so blocks of time are" in capsys.readouterr().out


def test_enough_long_recordings_stay_whole(tmp_path):
    for number in range(3):
        annotate(tmp_path / "long" / f"{number}.wav", 70, [(5, 6, "wren"), (35, 36, "tit"), (65, 66, "wren")])
    rows = converted(convert(tmp_path / "long"), "recordings")
    assert rows.groupby("file")["fold"].nunique().tolist() == [1, 1, 1] and set(rows["fold"]) == {0, 1}


@pytest.mark.parametrize(("complete", "files"), [(False, ["a.wav", "b.wav"]), (True, ["a.wav", "b.wav", "empty.wav"])])
def test_soundscapes_have_negatives_only_if_complete(focal, field, complete, files):
    scenes = Scenes.load(convert(focal, soundscapes=field, complete=complete).finished("convert/soundscapes"))
    assert scenes.lengths.index.tolist() == files and ("partial" in scenes.labels.table) != complete


def test_verdicts_are_partly_labelled_clips(focal, field, tmp_path):
    audio = record(tmp_path / "night.wav", 120)[:, 0]
    shutil.copy(field / "a.wav", tmp_path / "copy.wav")
    header = "file,start,end,species,score,verdict\n"
    (tmp_path / "first.csv").write_text(
        f"{header}night.wav,5,10,Blackbird,1,yes\nnight.wav,5,10,winwre,1,no\nnight.wav,20,25,winwre,1,yes\n"
        "night.wav,100,105,eurbla,1,yes\nnight.wav,500,505,eurbla,1,yes\nnight.wav,40,45,dodo,1,no\n"
        "copy.wav,0,5,eurbla,1,yes\ngone.wav,0,5,eurbla,1,yes\n"
    )
    (tmp_path / "second.csv").write_text(f"{header}night.wav,20,25,winwre,1,unsure\nnight.wav,100,105,eurbla,1,no\n")
    run = convert(focal, verdicts=[tmp_path / "first.csv", tmp_path / "second.csv"], soundscapes=field)
    rows = converted(run, "recordings").query("partial != ''")
    assert spans(rows, "labels", "absent", "fold") == [
        ["night.wav", 5, 10, "eurbla", "winwre", -1],
        ["night.wav", 100, 105, "", "eurbla", -1],
    ]
    key = rows["key"].iloc[1]
    np.testing.assert_allclose(run.store.read(key, 101, 60), audio[101 * RATE : 105 * RATE], atol=1e-4)
    assert set(converted(run, "noise")["pool"]) == {"synthetic"}
    assert species_table(run)["label"].tolist() == ["eurbla", "winwre"]
    assert {"copy.wav", "gone.wav", "night.wav"} <= problems(run).keys()


def test_an_overruled_yes_makes_no_class(focal, tmp_path):
    record(tmp_path / "night.wav", 10)
    for verdict in ("yes", "no"):
        (tmp_path / f"{verdict}.csv").write_text(
            f"file,start,end,species,score,verdict\nnight.wav,0,5,dodo,1,{verdict}"
        )
    run = convert(focal, verdicts=[tmp_path / "yes.csv", tmp_path / "no.csv"])
    assert species_table(run)["label"].tolist() == ["eurbla", "winwre"]


def test_pseudo_labels_keep_what_verdicts_say_and_no_more(focal, tmp_path):
    record(tmp_path / "night.wav", 30)
    (tmp_path / "verdicts.csv").write_text(
        "file,start,end,species,score,verdict\nnight.wav,5,15,eurbla,1,yes\nnight.wav,20,22,winwre,1,no\n"
    )
    options = [*FAST, "train.hold_out=one", "pseudo_label.export=yes"]
    run = start_run(tmp_path / "run", focal, *options, recipe="stackup", verdicts=[tmp_path / "verdicts.csv"])
    clips = read_rows(finish(run, "pseudo_label").finished("pseudo_label/fold0") / CLIPS)
    targets = Targets(clips, ["eurbla", "winwre"], Examples())
    taught = {(file == "night.wav", *targets[row], *targets.known(row)) for row, file in clips["file"].items()}
    assert taught == {(0, 1, 0, 1, 1), (0, 0, 1, 1, 1), (1, 1, 0, 1, 0), (1, 0, 0, 0, 1)}
    assert spans(clips.query("labels == ''")) == [["night.wav", 20, 21], ["night.wav", 21, 22]]
    assert set(read_rows(run.folder / "exports" / "calls" / "labels.csv")["labels"]) == {"eurbla", "winwre"}


def test_the_stage_for_unlabelled_audio_may_be_left_out(focal, tmp_path):
    steps = "run.steps=convert, train, train.final, ensemble, validate"
    run = convert(focal, steps)
    assert [parent_job(run, *list_jobs(run, "train.final"))] == list_jobs(run, "train.adapt") == list_jobs(run, "train")
    with pytest.raises(SettingError, match=r"Nothing in run\.steps uses --unlabelled"):
        convert(focal, steps, unlabelled=[focal])


def test_only_a_sample_of_unlabelled_audio_is_stored(focal, field, tmp_path):
    audio = {f"card/{name}.flac": record(tmp_path / "card" / f"{name}.flac", 180)[:, 0] for name in "xy"}
    shutil.copy(field / "a.wav", tmp_path / "card" / "renamed.wav")
    record(tmp_path / "card" / "b.flac", 10)
    (tmp_path / "card" / "bad.wav").write_text("no sound")
    assert converted(convert(focal), "unlabelled").empty
    run = convert(focal, "convert.unlabelled_hours=0.05", unlabelled=[tmp_path / "card"], soundscapes=field)
    rows = converted(run, "unlabelled")
    assert (rows["end"] - rows["start"]).tolist() == [60] * 3 and set(rows["file"]) == audio.keys()
    for key, file, start, end in rows[["key", "file", "start", "end"]].to_numpy():
        expected = audio[file][round(start * RATE) : round(end * RATE)]
        np.testing.assert_allclose(run.store.read(key, start, 60), expected, atol=1e-4)
    assert {"card/renamed.wav", "card/b.flac", "card/bad.wav"} <= problems(run).keys()


def test_a_reviewed_recording_still_serves_as_unlabelled_audio(focal, tmp_path):
    record(tmp_path / "card" / "night.wav", 60)
    (tmp_path / "verdicts.csv").write_text("file,start,end,species,score,verdict\ncard/night.wav,5,10,eurbla,1,yes\n")
    run = convert(focal, verdicts=[tmp_path / "verdicts.csv"], unlabelled=[tmp_path / "card"])
    assert spans(converted(run, "recordings").query("partial != ''")) == [["card/night.wav", 5, 10]]
    assert spans(converted(run, "unlabelled")) == [["card/night.wav", 0, 60]]


def test_a_channel_is_chosen_and_mono_files_still_serve(focal):
    audio = record(focal / "eurbla" / "stereo.wav", 1, channels=2)
    for channel, expected in ((-1, audio.mean(axis=1)), (0, audio[:, 0]), (1, audio[:, 1])):
        run = convert(focal, f"convert.channel={channel}")
        keys = converted(run, "recordings").set_index("file")["key"]
        assert len(keys) == 5
        np.testing.assert_allclose(run.store.read(keys["eurbla/stereo.wav"]), expected, atol=1e-4)


def test_an_extra_row_cannot_follow_two_folds(tmp_path):
    def table(folder, rows):
        for file, *_ in rows:
            record(tmp_path / folder / file, 1)
        frame = pd.DataFrame(rows, columns=["file", "labels", "recordist", "fold"])
        frame.to_csv(tmp_path / folder / "train.csv", index=False)
        return tmp_path / folder

    own = table(
        "own", [("1.wav", "a", "Ana", 0), ("2.wav", "b", "Ana", 1), ("3.wav", "a", "", 1), ("4.wav", "b", "", 0)]
    )
    extra = table("extra", [("5.wav", "a;b", "Ana", ""), ("6.wav", "b", "Ana", ""), ("7.wav", "a;b", "Ben", "")])
    run = finish(start_run(tmp_path / "run", own, recipe="stackup", extra=extra), "convert")
    assert converted(run, "extra")[["file", "fold"]].to_numpy().tolist() == [["6.wav", 1], ["7.wav", -1]]


def test_the_options_reach_the_settings(monkeypatch):
    seen = []
    monkeypatch.setattr("birdnb.tools.runner.run_recipe", lambda out, given, began: seen.append(given) or 1 / 0)
    options = ["--annotations", "a", "--annotations", "b", "--complete", "--channel", "0", "--verdicts", "v.csv"]
    with pytest.raises(ZeroDivisionError):
        main(["run", "birds", "--out", "run", *options])
    assert seen[0].values["run"].items() >= {"annotations": "a,b", "complete": "True", "verdicts": "v.csv"}.items()
    assert seen[0].values["convert"]["channel"] == "0"


@pytest.mark.parametrize("name", ["seeks.wav", "streams.au"])
def test_excerpts_are_those_stretches_of_the_whole(tmp_path, name):
    audio = record(tmp_path / name, 100, channels=2)[:, 1]
    wanted = [(0, 5), (3, 8), (28, 65), (29, 30), (97, 102), (200, 205)]
    for (start, end), excerpt in zip(wanted, read_excerpts(tmp_path / name, wanted, RATE, channel=1), strict=True):
        np.testing.assert_allclose(excerpt, audio[start * RATE : end * RATE], atol=1e-4)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.integers(0, 5000), max_size=20), st.integers(60, 20_000))
def test_a_sample_fills_its_allowance_and_no_more(lengths, most_s):
    stretches = spread_stretches(lengths, most_s)
    assert all(0 <= start < end <= lengths[file] for file, start, end in stretches)
    assert len(set(stretches)) == len(stretches)
    assert min(most_s - 60, sum(lengths) - len(lengths)) <= sum(end - start for _, start, end in stretches) <= most_s


def test_a_sample_does_not_fall_into_step_with_a_schedule():
    files = [file for file, _, _ in spread_stretches([60] * 24 * 500, 60 * 500)]  # a minute in each hour
    assert np.bincount(np.array(files) % 24).min() >= 10 and np.diff(files).max() < 3 * 24
