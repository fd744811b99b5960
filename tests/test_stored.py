"""Model cards and settings as each release wrote them."""

import json
import shutil
from dataclasses import asdict

import pytest
from conftest import ROOT

import birdnb
from birdnb.core.recipes import load_settings, read_ini
from birdnb.core.settings import Ensemble

STORED = ROOT / "tests" / "stored"


def only_stored(value, stored):
    """Return `value` without the fields that a later release added."""
    if isinstance(stored, dict):
        return {key: only_stored(value[key], one) for key, one in stored.items()}
    if isinstance(stored, list):
        return [only_stored(*pair) for pair in zip(value, stored, strict=True)]
    return value


@pytest.mark.parametrize("path", sorted(STORED.glob("model_*.json")), ids=lambda path: path.stem)
def test_a_card_opens_whole(tmp_path, path):
    stored = json.loads(shutil.copyfile(path, tmp_path / "model.json").read_text())
    files = [network["weights"] for network in stored["members"] + stored["detectors"]]
    if teacher := stored.get("teacher"):
        files += [*teacher["files"], teacher["head"]]
    for name in files:
        (tmp_path / name).touch()
    del stored["format_version"]
    card = birdnb.load(tmp_path).card
    assert only_stored(asdict(card), stored) == stored and card.files == files


def test_the_settings_that_the_second_release_saved_open_whole():
    saved = read_ini(STORED / "repeat_v2.ini")
    loaded = load_settings(saved)
    assert only_stored(loaded.values, saved) == saved
    assert loaded.stages == ["train", "train.adapt", "train.final"] and loaded.get(Ensemble).with_teacher
    assert loaded.stage("train.adapt").source == "unlabelled" and loaded.frontend("").whiten
