import json
import shutil

import numpy as np
import pandas as pd
import pytest
import soundfile
from conftest import finish, start_run
from safetensors.numpy import load_file
from scipy.special import logit
from teachers import make_onnx_teacher

import birdnb
from birdnb.core.calls import Guesses
from birdnb.core.clips import converted, species_table
from birdnb.core.errors import SettingError
from birdnb.core.guesses import guess, quiet_parts, sharpened
from birdnb.core.heard import EVEN, Heard
from birdnb.core.jobs import list_jobs, trained
from birdnb.core.material import material
from birdnb.core.teacher import Teacher
from birdnb.phases import publish as publishing
from birdnb.phases.teach import rescaled

QUICK = ["teach.mixtures=240", "convert.unlabelled_hours=0.04"]


@pytest.fixture(scope="module")
def best(data, tmp_path_factory):
    """A whole run of the best recipe, with unlabelled audio and a teacher that lacks the last species."""
    folder = tmp_path_factory.mktemp("best")
    species = species_table(finish(start_run(folder / "run", data / "train"), "convert"))
    teacher = make_onnx_teacher(folder / "teacher", species[:-1])
    inputs = {"recipe": "best", "teacher": teacher, "unlabelled": [data / "soundscapes"]}
    run = finish(start_run(folder / "run", data / "train", *QUICK, **inputs))
    return run, species["label"].iloc[-1]


def test_the_card_and_the_report_name_the_teacher_and_what_it_lacks(best):
    run, lacking = best
    about = json.loads((run.folder / "model" / "model.json").read_text())["about"]
    assert (about["teacher"]["licence"], about["teacher"]["unknown_species"]) == ("CC0-1.0", [lacking])
    assert str(run.options.teacher) not in json.dumps(about)
    assert f"<b>{lacking}</b>" in (run.folder / "report.html").read_text()
    assert trained(run, list_jobs(run, "train.final")[0]).blueprint.embedding == 48
    assert not [name for name in load_file(next((run.folder / "model").glob("*seed0*"))) if "projection" in name]


def test_the_model_carries_its_teacher_and_head(best, data, tmp_path):
    run, _ = best
    model = birdnb.load(shutil.copytree(run.folder / "model", tmp_path / "moved"))
    assert [weights[2] > 0 for weights in model.card.teacher.weights] == [True] * (len(model.card.classes) - 1) + [
        False
    ]
    rows = converted(run, "recordings")
    scores = model.predict(data / "train", format="scores")
    top = scores.groupby("file")[model.card.classes].max().idxmax(axis=1)
    truth = [rows.loc[[file.endswith(name) for name in rows["file"]], "labels"].item() for file in top.index]
    assert (top == truth).mean() > 2 / 6  # twice chance. The network had four steps, so this is the head's doing


def test_a_bundle_holds_the_teacher_and_asks_for_its_runtime(best, tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(publishing, "lacking_wheels", lambda python, teacher: asked.append(teacher) or [])
    bundle = publishing.publish(best[0].folder / "model", id="owner/best-model", out=tmp_path / "bundle")
    assert asked == ["bands.onnx"] and birdnb.load(bundle).card.teacher.files == ["bands.onnx"]


def test_a_teacher_that_lacks_a_species_waits_for_a_network_that_knows_it(best):
    run, _ = best
    assert guess(run, None) is None
    helped, taught = guess(run, list_jobs(run, "train")[0]).scores, Heard.load(run.finished("teach/unlabelled")).scores
    believed = helped[:, -1] < 0.5
    assert believed.any() and np.isnan(taught[:, -1]).all() and not np.isnan(helped).any()
    np.testing.assert_array_equal(helped[believed, :-1], sharpened(taught, EVEN)[believed, :-1])


def test_quiet_parts_are_the_stillest_windows_with_no_guess(best):
    run, _ = best
    guessed = Heard.load(run.finished("teach/unlabelled"))
    assert quiet_parts(guessed, run.store).empty  # any window may hold the species that the teacher lacks
    scores = np.zeros_like(guessed.scores)
    scores[::2, 0] = 0.9
    quiet = quiet_parts(Heard(guessed.windows, scores, guessed.embeddings), run.store)
    assert len(quiet) == int(0.3 * (len(scores) // 2)) > 0 and (quiet.index % 2 == 1).all()


def test_with_no_teacher_each_later_stage_learns_from_the_one_before(data, tmp_path):
    run = finish(start_run(tmp_path, data / "train", *QUICK, unlabelled=[data / "soundscapes"]), "train.adapt")
    assert "teach" not in run.steps and "train.adapt" in run.steps
    first, second = (material(run, list_jobs(run, step)[0]) for step in ("train", "train.adapt"))
    assert first.guessed is None and set(second.guessed.windows["key"]) == set(converted(run, "unlabelled")["key"])
    assert not np.isnan(second.guessed.scores).any()


def test_a_teacher_that_would_use_up_the_time_stops_the_run_early(best, tmp_path, monkeypatch):
    monkeypatch.setattr("birdnb.phases.teach.PART_WINDOWS", 1)
    options = best[0].options
    with pytest.raises(SettingError, match="The teacher needs about"):
        finish(start_run(tmp_path, options.data, "run.minutes=0.001", teacher=options.teacher))


def test_a_teacher_hears_no_window_twice(best, data, tmp_path, monkeypatch):
    monkeypatch.setattr("birdnb.phases.teach.PART_WINDOWS", 5)
    monkeypatch.setattr("birdnb.core.parallel.cores", lambda: 1)
    heard, listen, stop_at = [], Teacher.listen, [10]

    def counting(teacher, audio, rate):
        if len(heard) in stop_at:
            raise KeyboardInterrupt(stop_at.pop())
        heard.append(len(audio))
        return listen(teacher, audio, rate)

    def taught(**more):
        return finish(start_run(tmp_path, data / "train", *QUICK, teacher=best[0].options.teacher, **more), "teach")

    monkeypatch.setattr(Teacher, "listen", counting)
    with pytest.raises(KeyboardInterrupt):
        taught()
    taught()
    run = taught(unlabelled=[data / "soundscapes"])
    names = ["teach/recordings", "teach/unlabelled"]
    ours, whole = ([Heard.load(one.finished(name)) for name in names] for one in (run, best[0]))
    assert len(heard) == sum(len(one.windows) for one in ours)
    for resumed, unbroken in zip(ours, whole, strict=True):
        np.testing.assert_array_equal(resumed.scores, unbroken.scores)
        np.testing.assert_array_equal(resumed.embeddings, unbroken.embeddings)


def test_a_table_of_detections_teaches(data, tmp_path):
    rows = converted(finish(start_run(tmp_path / "run", data / "train"), "convert"), "recordings")
    file, label, key = rows[["file", "labels", "key"]].iloc[0]
    table = pd.DataFrame({"file": [file], "start": 0, "end": 3, "species": label, "score": 0.75})
    table.to_csv(tmp_path / "results.csv", index=False)
    run = finish(start_run(tmp_path / "run", data / "train", teacher=tmp_path / "results.csv"), "train")
    heard = Heard.load(run.finished("teach/recordings"))
    column = species_table(run)["label"].tolist().index(label)
    assert heard.scores[heard.near(key, 1), column] == 0.75
    assert heard.scores[heard.near(key, 99), column] == 0
    assert np.isnan(heard.scores[(heard.windows["key"] != key).to_numpy()]).all()


def test_a_table_keeps_each_sites_detections_to_its_own_audio(data, tmp_path):
    label = species_table(finish(start_run(tmp_path / "run", data / "train"), "convert"))["label"][0]
    for number, site in enumerate("abcd"):
        (tmp_path / "cards" / site).mkdir(parents=True)
        noise = np.random.default_rng(number).normal(size=32_000 * 30) / 20
        soundfile.write(tmp_path / "cards" / site / "0600.wav", noise, 32_000)
    inputs = {"unlabelled": [tmp_path / "cards"]}
    run = finish(start_run(tmp_path / "run", data / "train", "convert.unlabelled_hours=0.009", **inputs), "convert")
    (sampled,) = converted(run, "unlabelled")["file"].unique()
    others = [f"{site}/0600.wav" for site in "abcd" if not sampled.endswith(f"{site}/0600.wav")]
    table = pd.DataFrame({"file": others, "start": 0, "end": 30, "species": label, "score": 0.9})
    table.to_csv(tmp_path / "results.csv", index=False)
    inputs["teacher"] = tmp_path / "results.csv"
    run = finish(start_run(tmp_path / "run", data / "train", "convert.unlabelled_hours=0.009", **inputs), "teach")
    assert np.isnan(Heard.load(run.finished("teach/unlabelled")).scores).all()


@pytest.mark.parametrize(("scores", "expected"), [([0, 0.1, 0.8], [0, 0.1, 0.8]), ([0.01, 0.4], [0.001, 0.05])])
def test_with_nothing_labelled_to_judge_by_only_a_list_of_detections_is_believed(scores, expected):
    np.testing.assert_allclose(rescaled(logit(np.array(scores)), None), expected, atol=1e-3)


def test_stray_guesses_of_absent_species_are_seldom_drawn():
    labels = [*np.repeat(np.arange(30), 200).astype(str), *np.repeat(np.arange(30, 200), 3).astype(str), *[""] * 5500]
    windows = pd.DataFrame({"key": "k", "start": 0.0, "end": 3.0, "labels": labels})
    chances = np.diff(Guesses(Heard(windows, None, None), None).pool.cumulative, prepend=0)
    assert chances[6000:6510].sum() < 0.1 * chances.sum()


@pytest.mark.parametrize(
    ("recipe", "name", "message"),
    [
        ("best", "", "needs a .tflite or .onnx"),
        ("stackup", "teacher", "--teacher"),
        ("longcrop", "unlabelled", "--unl"),
    ],
)
def test_an_input_is_never_ignored(data, tmp_path, recipe, name, message):
    with pytest.raises(SettingError, match=message):
        start_run(tmp_path, data / "train", recipe=recipe, **{name: data / "noise"} if name else {})
