import re
from dataclasses import fields

import pytest
from conftest import ROOT
from hypothesis import given, settings
from hypothesis import strategies as st

from birdnb.core.errors import SettingError
from birdnb.core.recipes import Settings, join_list, load_settings, read_ini, read_overrides, recipe_names
from birdnb.core.sections import SECTIONS
from birdnb.core.settings import FrontEnd, Member, RunSettings


def load(*overrides):
    return load_settings(read_overrides(overrides))


@pytest.mark.parametrize("name", recipe_names())
def test_a_recipe_survives_being_saved(name, tmp_path):
    loaded = load(f"run.recipe={name}")
    (tmp_path / "saved.ini").write_text(loaded.as_ini())
    assert Settings(read_ini(tmp_path / "saved.ini")) == loaded


def test_the_users_file_changes_nothing_until_it_is_edited(tmp_path):
    assert not any(read_ini(ROOT / "settings.ini").values())
    (tmp_path / "all.ini").write_text(re.sub(r"(?m)^# (\w+ =)", r"\1", (ROOT / "settings.ini").read_text()))
    assert load_settings(read_ini(tmp_path / "all.ini")).stage("train").seeds == 1


def test_the_settings_that_the_first_release_saved_still_open():
    loaded = load_settings(read_ini(ROOT / "tests" / "stored" / "repeat_v1.ini"))
    assert loaded.stages == ["train", "train.final"] and loaded.stage("train").parts == 2
    assert not loaded.stage("train").layered and loaded.frontend("") == FrontEnd()
    assert loaded.stage("train.final").start_from == "train" and len(loaded.values["steps"]) == 2


def repeated(loaded):
    return loaded.overlaid({"steps": {"train/net_fold0_seed0": "100"}}).values


@pytest.mark.parametrize(("own", "other"), [("default", "stackup"), ("stackup", "default")])
def test_a_repeated_run_takes_no_other_recipe(own, other):
    saved = repeated(load() if own == "default" else load(f"run.recipe={own}"))
    assert load_settings(saved, read_overrides([f"run.recipe={own}"])).stages == Settings(saved).stages
    with pytest.raises(SettingError, match=f"a run of the {own} recipe, so {other} cannot apply"):
        load_settings(saved, read_overrides([f"run.recipe={other}"]))


def test_a_run_that_left_out_a_stage_can_be_repeated():
    saved = repeated(load("run.steps=convert, train, ensemble, validate", "ensemble.members=train"))
    assert load_settings(saved).stages == ["train"]


def test_step_counts_alone_do_not_stand_in_for_the_recipe():
    assert load("run.device=cpu", "steps.train/net_fold0_seed0=100").stages == load().stages


def test_a_recipe_can_be_based_on_another(tmp_path):
    (tmp_path / "mine.ini").write_text("[run]\nbased_on = best\n[train]\nseeds = 3\n")
    assert load(f"run.recipe={tmp_path / 'mine.ini'}").stage("train.final").seeds == 3
    (tmp_path / "mine.ini").write_text(f"[run]\nbased_on = {tmp_path / 'mine.ini'}\n")
    with pytest.raises(SettingError, match="in a circle"):
        load(f"run.recipe={tmp_path / 'mine.ini'}")
    best = load("run.recipe=best")
    assert best.stage("train") == load().stage("train") and best.values["ensemble"]["with_teacher"] == "yes"


def test_every_setting_is_documented():
    manual = (ROOT / "docs" / "settings.md").read_text()
    assert [field.name for kind in SECTIONS.values() for field in fields(kind) if f"`{field.name}`" not in manual] == []


def test_later_layers_win_over_stages_and_members():
    user = read_overrides(["run.recipe=longcrop", "train.epochs=3", "train.batch=5"])
    member = load_settings(user, read_overrides(["train.epochs=2"])).get(Member, "train", "member.resnet34_a")
    assert (member.epochs, member.batch, member.learning_rate) == (2, 5, 1e-4)
    staged = load("run.recipe=stackup", "train.stage3.batch=7", "train.batch=5")
    assert (staged.stage("train.stage1").batch, staged.stage("train.stage3").batch) == (5, 7)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.epoch=3", "Did you mean epochs"),
        ("trian.epochs=3", "Did you mean train"),
        ("train.stage9.epochs=3", "not a step"),
        ("train.seeds=two", "train.seeds cannot be 'two'"),
        ("train.learning_rate=nan", "learning_rate cannot be"),
        ("train.epochs=1,5", "epochs cannot be"),
        ("convert.folds=1", "convert.folds cannot be"),
        ("train.backbones=", "backbones cannot be"),
        ("seeds=2", "section.key=value"),
        ("run.recipe=stakup", "Did you mean stackup"),
        ("convert.sample_rate=16000", "half of convert.sample_rate"),
        ("train.frontend=c", r"no section \[frontend.c\]"),
        ("train.bounding_box=1,2", "four numbers"),
        ("ensemble.members=train.other", "not an earlier training step"),
        ("train.source=clips", "needs pseudo_label before it"),
        ("member.resnet.batch=2", "not among train.backbones"),
        ("ensemble.thresholds=quantile", "thresholds cannot be"),
    ],
)
def test_a_bad_setting_is_named(override, message):
    with pytest.raises(SettingError, match=message):
        load(override)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff[train]\r\nseeds = 2\r\nhold_out = one\r\n",
        "[Train]\n  Seeds: 2   # two\n\n    Hold-Out = 'One'\n",
        "; mine\n[ train ]\nseeds=2 ; two\n",
    ],
)
def test_a_file_reads_the_same_however_it_is_typed(text, tmp_path):
    (tmp_path / "settings.ini").write_bytes(text.encode())
    assert load_settings(read_ini(tmp_path / "settings.ini")).stage("train") == load("train.seeds=2").stage("train")


@settings(derandomize=True, deadline=None)
@given(st.lists(st.text("ab ,\"'#;%=\\é", min_size=1).map(lambda name: f"/{name}x"), min_size=1, max_size=3))
def test_any_path_survives_being_saved(tmp_path_factory, paths):
    path = tmp_path_factory.getbasetemp() / "paths.ini"
    path.write_text(Settings({"run": {"data": paths[0], "noise": join_list(paths)}}).as_ini(), encoding="utf-8")
    options = Settings(read_ini(path)).get(RunSettings)
    assert (options.data, options.noise) == (paths[0], tuple(paths))
