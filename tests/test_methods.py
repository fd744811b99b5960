"""The two published methods, end to end on synthetic data."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import finish, start_run

import birdnb
from birdnb.core import stage
from birdnb.core.annotations import read_labels
from birdnb.core.batches import Batches
from birdnb.core.catalogue import read_catalogue
from birdnb.core.clips import CLIPS, SECONDS, converted, read_rows
from birdnb.core.cnn14 import Cnn14Tagger
from birdnb.core.files import read_json
from birdnb.core.held_out import read_sets
from birdnb.core.scenes import Scenes
from birdnb.core.settings import MineNoise, PseudoLabel
from birdnb.core.store import Store
from birdnb.core.torch_engine import TorchEngine
from birdnb.phases import mine_noise, pseudo_label
from birdnb.phases.detector import examples

LENIENT = ["mine_noise.max_bird_score=1", "mine_noise.max_species_score=1", "pseudo_label.min_clips=10"]


@pytest.fixture(scope="module")
def traced(data, tmp_path_factory):
    """A stackup run, with a record of what each network really read, started from and taught."""
    run = start_run(
        tmp_path_factory.mktemp("stackup"),
        data / "train",
        *LENIENT,
        "train.batch=16",
        "mix_cv.export=yes",
        "mine_noise.export=yes",
        recipe="stackup",
        noise=[data / "noise"],
        extra=data / "extra",
    )
    heard, parents, teachers, now = {}, {}, {}, {}
    train, batch, read, load = stage._train, Batches.__getitem__, Store.read, stage.load_network
    label, load_teachers = pseudo_label._label_fold, TorchEngine.load

    def name(network):
        return network.folder.relative_to(run.folder / "work").as_posix()

    def spy_batch(self, step):
        with pytest.MonkeyPatch.context() as inner:
            keys = heard.setdefault(now["job"], set())
            inner.setattr(Store, "read", lambda store, key, *args: keys.add(key) or read(store, key, *args))
            return batch(self, step)

    def spy_label(run, fold, settings):
        with pytest.MonkeyPatch.context() as inner:
            own = teachers.setdefault(fold, set())
            inner.setattr(
                TorchEngine, "load", lambda nets, **more: own.update(map(name, nets)) or load_teachers(nets, **more)
            )
            label(run, fold, settings)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stage, "_train", lambda run, job, *args: now.update(job=job.name) or train(run, job, *args))
        patch.setattr(
            stage, "load_network", lambda net, **more: parents.update({now["job"]: name(net)}) or load(net, **more)
        )
        patch.setattr(Batches, "__getitem__", spy_batch)
        patch.setattr(pseudo_label, "_label_fold", spy_label)
        finish(run)
    return run, heard, parents, teachers


@pytest.mark.parametrize("fold", [0, 1])
def test_nothing_crosses_a_fold(traced, fold):
    run, heard, parents, teachers = traced
    rows = pd.concat([converted(run, name) for name in ("recordings", "extra", "noise")])
    assert rows.groupby("key")["fold"].nunique().max() == 1
    held_out = set(rows.loc[rows["fold"] == fold, "key"])

    def ancestry(job):
        return heard[job] | (ancestry(parents[job]) if job in parents else set())

    stage1, stage2, stage3 = (f"train.stage{number}/test_resnet_fold{fold}_seed0" for number in (1, 2, 3))
    assert (parents[stage3], parents[stage2], teachers[fold]) == (stage2, stage1, {stage1, stage2})
    learned_from = ancestry(stage3).union(*map(ancestry, teachers[fold]))
    assert len(learned_from) > 20 and held_out and not learned_from & held_out
    for phase in ("pseudo_label", "mine_noise"):
        clips = read_rows(run.finished(f"{phase}/fold{fold}") / CLIPS)
        assert set(clips["teacher_fold"]) == {fold}
        assert set(clips.loc[clips["fold"] == fold, "key"]) == set(clips["key"]) & held_out
    assert set(Scenes.load(run.finished(f"mix_cv/fold{fold}")).pieces["key"]) <= held_out


def test_extra_recordings_lose_their_twins(traced):
    run = traced[0]
    assert len(converted(run, "extra")) == 12
    assert read_rows(run.folder / "problems.csv")["input"].tolist() == ["extra"] * 6


def test_no_species_vanishes_and_the_report_says_so(traced):
    run = traced[0]
    clips = read_rows(run.finished("pseudo_label/fold0") / CLIPS)
    assert clips[clips["fold"] != 0]["labels"].value_counts().ge(10).sum() == 6
    page = (run.folder / "report.html").read_text()
    assert "fell back to their best" in page and "The tagger was birdnb&#39;s bird/no-bird detector" in page
    assert len(birdnb.load(run.folder / "model").card.members) == 2


def test_exports_read_back(traced):
    run = traced[0]
    mixed = Scenes.load(run.finished("mix_cv/fold0"))
    assert (
        read_labels(run.folder / "exports" / "mix_cv_fold0").table["labels"].tolist()
        == mixed.labels.table["labels"].tolist()
    )
    assert len(read_catalogue(run.folder / "exports" / "mix_cv_fold0").recordings) == len(mixed.lengths)
    assert len(list((run.folder / "exports" / "noise").glob("*.wav"))) > 10


def test_cnn14_tags_when_it_has_weights(traced, tmp_path, capsys):
    run, tagger = traced[0], Cnn14Tagger()
    seconds = read_rows(run.finished("pseudo_label/fold0") / SECONDS)[:3]
    assert mine_noise._checkpoint(run, MineNoise()) is None
    assert mine_noise._checkpoint(run, MineNoise(checkpoint="cnn14.pth")).name == "cnn14.pth"
    last = [module for module in tagger.modules() if isinstance(module, torch.nn.Linear)][-1]
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setattr(mine_noise, "load_tagger", lambda path: tagger)
        for tag, bird_score in ((289, 0), (111, 1)):  # rain, then bird
            last.bias.zero_()[tag] = 9
            audio = mine_noise.read_seconds(seconds, run.store, "Tagging")
            assert mine_noise._tag_with_cnn14(run, audio, tmp_path).tolist() == [bird_score] * 3


def test_the_published_rules():
    seconds = pd.DataFrame(
        {"labels": "a", "score": [0.5, 0.49, 0.7, 0.1, 0.1], "top_score": [0.5, 0.49, 0.8, 0.39, 0.1]}
    )
    verdicts = pseudo_label.verdicts(
        seconds.assign(own_score=seconds["score"]), pd.Series(False, seconds.index), PseudoLabel(min_clips=1)
    )
    assert verdicts.tolist() == ["kept"] + ["rejected"] * 4
    seconds = seconds.assign(
        verdict=verdicts, bird_score=[0, 0, 0, 0, 1], key="", file="", start=0, end=1, fold=0, teacher_fold=0
    )
    assert mine_noise.pick_noise(seconds, MineNoise()).index.tolist() == [3]
    timid = seconds.assign(bird_score=[0.9, 0.9, 0.9, 0.38, 0.45])
    assert mine_noise.pick_noise(timid, MineNoise()).index.tolist() == [3]
    assert mine_noise.pick_noise(seconds.assign(bird_score=0.6), MineNoise()).empty


def test_stackup_needs_no_noise_and_no_extra_data(data, tmp_path):
    run = finish(start_run(tmp_path, data / "train", "train.hold_out=one", recipe="stackup"))
    assert "<code>train.stage2</code> was skipped" in (tmp_path / "report.html").read_text()
    assert read_json(run.finished("train.stage3/test_resnet_fold0_seed0") / "member.json")["started_from"].startswith(
        "train.stage1/"
    )
    assert list(read_sets(tmp_path)) == ["synthetic", "recordings"]


def test_longcrop_on_soundscapes(data, tmp_path):
    (tmp_path / "sites.csv").write_text("site,latitude,longitude\nsoundscapes,10,10\n")
    members = ["train.backbones=small,wide", "member.small.backbone=test_resnet", "member.wide.backbone=test_resnet"]
    inputs = {"recipe": "longcrop", "soundscapes": data / "soundscapes", "sites": tmp_path / "sites.csv"}
    run = finish(
        start_run(tmp_path / "run", data / "train", *members, "member.wide.frontend=a", "train.batch=2", **inputs)
    )
    model = birdnb.load(run.folder / "model")
    assert [(one.weights, one.frontend.mels, one.pooling) for one in model.card.members] == [
        ("small_all_seed0.safetensors", 64, "gem"),
        ("wide_all_seed0.safetensors", 256, "gem"),
    ]
    metrics = json.loads((run.folder / "metrics.json").read_text())
    assert [row["step"] for row in metrics["ablation"]] == ["none", "file_mean", "neighbours", "detector", "place"]
    assert metrics["bootstrap"]["nocall"] < metrics["scores"]["soundscapes"]["nocall_f1"]  # the silent file is dropped
    predicted = birdnb.load(run.folder / "model", precision="float32").predict(data / "soundscapes", format="scores")
    np.testing.assert_allclose(
        predicted.iloc[:, 3:], read_sets(run.folder)["soundscapes"].processed(model.card), atol=2e-3
    )


@pytest.mark.parametrize("layout", ["folders", "dcase"])
def test_the_detector_takes_data_of_its_own(data, tmp_path, layout):
    files = [(path, 1) for path in sorted((data / "soundscapes").glob("*.wav"))[:4]]
    files += [(path, 0) for path in sorted((data / "noise").glob("*.wav"))[:6]]
    for path, bird in files:
        folder = tmp_path / "own" / ("wav" if layout == "dcase" else "bird" if bird else "nobird")
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, folder)
    if layout == "dcase":
        lines = ["itemid,datasetid,hasbird", *(f"{path.stem},demo,{bird}" for path, bird in files)]
        (tmp_path / "own" / "metadata.csv").write_text("\n".join(lines))
    run = start_run(
        tmp_path / "run", data / "train", f"detector.data={tmp_path / 'own'}", recipe="longcrop", noise=[data / "noise"]
    )
    assert examples(finish(run, "detector"))["labels"].value_counts().to_dict() == {"": 6, "bird": 4}


def test_markup_in_names_stays_text(data, tmp_path):
    for folder, name in zip(sorted((data / "extra").iterdir()), ["<img src=x>", "$\\no$", "=1+1"], strict=False):
        shutil.copytree(folder, tmp_path / "birds" / name)
    run = finish(start_run(tmp_path / "run", tmp_path / "birds"))
    page = (run.folder / "report.html").read_text()
    assert "&lt;img src=x&gt;" in page and "<img src=x>" not in page
    assert "=1+1" in birdnb.load(run.folder / "model").card.classes


def test_one_recording_a_species_still_makes_a_model(data, tmp_path):
    for folder in sorted((data / "extra").iterdir())[:2]:
        (tmp_path / "birds" / folder.name).mkdir(parents=True)
        shutil.copy(min(folder.iterdir()), tmp_path / "birds" / folder.name)
    run = finish(start_run(tmp_path / "run", tmp_path / "birds"))
    card = birdnb.load(run.folder / "model").card
    assert (card.precision, set(card.thresholds.values())) == ("float32", {0.5})
    assert "Nothing could be held out" in (run.folder / "report.html").read_text()
