import json
import os
import shutil
from dataclasses import replace
from itertools import count

import pytest
from conftest import finish, start_run
from hypothesis import given, settings
from hypothesis import strategies as st

from birdnb.core.audio import read_audio, write_wav
from birdnb.core.budget import Pacer, Plan
from birdnb.core.clips import converted
from birdnb.core.errors import SettingError
from birdnb.core.jobs import SUMMARY, list_jobs, trained
from birdnb.core.learner import Learner
from birdnb.phases.train import lesson

SHORT = ["train.window_s=1", "train.parts=1", "train.warmup_steps=5"]


def weights(run, step="train"):
    return [trained(run, job).path.read_bytes() for job in list_jobs(run, step)]


@pytest.fixture
def steps_taken(monkeypatch):
    taken, learn = [], Learner.learn
    monkeypatch.setattr(Learner, "learn", lambda *args: taken.append(1) or learn(*args))
    return taken


def test_a_killed_run_resumes_to_the_same_weights(data, tmp_path, monkeypatch, steps_taken):
    options = [*SHORT, "train.steps=25", "run.checkpoint_s=0"]
    whole = finish(start_run(tmp_path / "whole", data / "train", *options), "train")
    broken, learn = start_run(tmp_path / "broken", data / "train", *options), Learner.learn

    def dying(*args):
        if len(steps_taken) == 25 + 14:
            raise KeyboardInterrupt
        return learn(*args)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Learner, "learn", dying)
        finish(broken, "train")
    steps_taken.clear()
    assert weights(finish(broken, "train")) == weights(whole)
    assert len(steps_taken) == 15


def test_only_what_a_change_touches_is_done_again(data, tmp_path, steps_taken):
    birds = shutil.copytree(data / "train", tmp_path / "birds")

    def steps_for(*overrides, **inputs):
        steps_taken.clear()
        finish(start_run(tmp_path / "run", birds, *SHORT, *overrides, **inputs), "train.final")
        return len(steps_taken)

    assert steps_for() == 8
    assert steps_for() == 0
    assert steps_for("ensemble.thresholds=fixed", soundscapes=data / "soundscapes") == 0
    assert steps_for("train.seeds=2") == 8  # the new member alone
    assert steps_for("train.final.learning_rate=0.01") == 4
    birds = birds.rename(tmp_path / "moved")
    recording = next(birds.rglob("*.wav"))
    os.utime(recording, (1, 1))
    assert steps_for("train.final.learning_rate=0.01") == 0
    write_wav(recording, read_audio(recording, 32_000)[::-1], 32_000)
    assert steps_for("train.final.learning_rate=0.01") >= 4


def test_a_timed_run_is_repeated_from_its_step_counts(data, tmp_path, monkeypatch):
    after, clock = Pacer.after, count()
    monkeypatch.setattr(Pacer, "after", lambda self, done, now: after(self, done, next(clock) ** 1.2))
    monkeypatch.setattr("birdnb.core.stage.allowance", lambda *args: lambda pace: 100)
    timed = finish(start_run(tmp_path / "timed", data / "train", *SHORT, "train.steps=500", "run.minutes=9"), "train")
    (job,) = list_jobs(timed, "train")
    summary = json.loads((timed.finished(job.name) / SUMMARY).read_text())
    assert 40 < summary["steps"] < 55 and "@" in summary["plan"]
    again = start_run(tmp_path / "again", data / "train", *SHORT, "train.steps=500")
    again = replace(again, settings=again.settings.overlaid({"steps": {job.name: summary["plan"]}}))
    assert weights(finish(again, "train")) == weights(timed)


@settings(derandomize=True, deadline=None)
@given(st.floats(0.05, 3), st.floats(0.6, 1.8), st.floats(0, 1))
def test_a_plan_ends_on_time_when_the_pace_changes(step_s, change, when):
    pacer, clock, done = Pacer(Plan({0: 10**6}), 10**6, 100, lambda pace: 600, warmup=30), 0, 0
    while done < pacer.plan.total(done):
        clock, done = clock + step_s * (change if clock > 600 * when else 1), done + 1
        pacer.after(done, clock)
    assert 540 < clock < 605 + 10 * step_s


def test_bad_files_are_named_and_never_trained_on(data, tmp_path):
    birds = shutil.copytree(data / "train", tmp_path / "birds")
    broken, missing = sorted(birds.rglob("*.wav"))[:2]
    broken.write_text("<html>404</html>")
    missing.unlink()
    run = finish(start_run(tmp_path / "run", birds), "convert")
    problems, files = (tmp_path / "run" / "problems.csv").read_text(), " ".join(converted(run, "recordings")["file"])
    assert len(converted(run, "recordings")) == 28
    assert all(path.name in problems and path.name not in files for path in (broken, missing))


def test_a_region_limits_the_named_folds(data, tmp_path):
    options = ["train.hold_out=each", "train.countries=southland", "train.region_folds=1"]
    run = finish(start_run(tmp_path, data / "train", *options), "convert")
    countries = [set(lesson(run, job).material.clips["country"]) for job in list_jobs(run, "train")]
    assert len(countries[0]) == 2 and countries[1] == {"Southland"}


def test_a_fold_cannot_start_from_weights_that_saw_it(data, tmp_path):
    with pytest.raises(SettingError, match="held out the same fold"):
        finish(start_run(tmp_path, data / "train", *SHORT, "train.final.hold_out=each"))


def test_curves_reach_a_tracker(data, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    finish(start_run(tmp_path, data / "train", *SHORT, "train.steps=20", "run.trackers=tensorboard"), "train")
    events = EventAccumulator(str(next((tmp_path / "logs").iterdir()))).Reload()
    assert [event.step for event in events.Scalars("loss")] == [10, 20]
    with pytest.raises(SettingError, match=r"run\.trackers"):
        finish(start_run(tmp_path, data / "train", "run.trackers=tensorbored"), "train")
