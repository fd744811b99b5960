import json
import os
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path

import nbformat
import pytest
from conftest import ROOT

from birdnb.core import wheels
from birdnb.core.card import Blueprint, Card, write_card
from birdnb.core.errors import BirdnbError, DataError, SettingError
from birdnb.core.model import Model
from birdnb.core.settings import FrontEnd
from birdnb.core.submission import submit
from birdnb.phases import publish as phase
from birdnb.phases.publish import publish

ID = "ada/birdnb-model"
KEY = "a-secret-of-ada"
CLIENT = """#!{python}
import json, os, sys
with open({log!r}, "a") as log:
    print(json.dumps(sys.argv[1:]), file=log)
if sys.argv[2] == "status":
    sys.exit(not os.environ.get("FAKE_EXISTS"))
print(os.environ.get("FAKE_SAYS", "Your private Dataset is being created."))
"""


@pytest.fixture(autouse=True)
def no_downloads(monkeypatch):
    monkeypatch.setattr(phase, "lacking_wheels", lambda python, teacher: [])


@pytest.fixture
def model(tmp_path):
    member = Blueprint("one.safetensors", "test_resnet", "gem", 1, 16_000, FrontEnd())
    write_card(folder := tmp_path / "model", Card(["owl"], 5, [member], {"owl": 0.5}))
    for name in ("one.safetensors", "credits.csv", "private-notes.txt"):
        (folder / name).write_text(name)
    return folder


@pytest.fixture
def client(tmp_path, monkeypatch):
    """Put a fake `kaggle` first on the path. Return a function that lists its calls."""
    (fake := tmp_path / "bin" / "kaggle").parent.mkdir()
    fake.write_text(CLIENT.format(python=sys.executable, log=str(tmp_path / "calls")))
    fake.chmod(0o755)
    monkeypatch.setenv("PATH", f"{fake.parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("KAGGLE_KEY", KEY)
    return lambda: [json.loads(line) for line in (tmp_path / "calls").read_text().splitlines()]


def names(folder):
    return sorted(path.name for path in folder.iterdir() if path.suffix != ".whl")


def test_a_bundle_is_flat_private_and_offline(model, tmp_path):
    out = publish(model, id=ID, out=tmp_path / "out", competition="birdclef-2021", minutes=120, threshold="0.4")
    about = ["birdnb-bundle.json", "credits.csv", "dataset-metadata.json", "kernel-metadata.json"]
    assert names(out) == [*about, "model.json", "one.safetensors", "submission.ipynb"]
    assert Model(out).card == Model(model).card
    dataset, kernel = (json.loads((out / f"{name}-metadata.json").read_text()) for name in ("dataset", "kernel"))
    assert (dataset["id"], dataset["title"], len(dataset["licenses"])) == (ID, "birdnb-model", 1)
    assert (kernel["is_private"], kernel["enable_internet"], kernel["enable_gpu"]) == (True, False, False)
    assert (kernel["dataset_sources"], kernel["competition_sources"]) == ([ID], ["birdclef-2021"])
    cells = nbformat.read(out / kernel["code_file"], 4).cells
    exec(cells[1].source, {}, parameters := {})
    assert list(parameters.values()) == [ID, "birdclef-2021", 120, "0.4", "/kaggle/input"]
    assert not any("notest" in cell.source for cell in cells)


def test_only_an_earlier_bundle_is_replaced(model, tmp_path):
    out = publish(model, id=ID, out=tmp_path / "out")
    assert names(publish(None, id=ID, out=out)) == ["birdnb-bundle.json", "dataset-metadata.json"]
    (out / "mine.txt").write_text("mine")
    for folder in (out, model, tmp_path, out / "mine.txt"):
        with pytest.raises(SettingError, match="bundle"):
            publish(model, id=ID, out=folder)
    assert (out / "mine.txt").read_text() == "mine" and len(names(model)) == 4


@pytest.mark.parametrize(
    "options",
    [
        *(
            {"id": id}
            for id in ("birdnb-model", "ada/short", f"ada/{51 * 'a'}", "ada/My_Model", "-a/birdnb", "a/b/birdnb")
        ),
        *(
            {"competition": "https://kaggle.com/c"},
            {"minutes": -1},
            {"threshold": "2"},
            {"python": "3"},
            {"public": True},
        ),
    ],
)
def test_bad_options_write_nothing(tmp_path, options):
    with pytest.raises(SettingError):
        publish(None, **{"id": ID, "out": tmp_path / "out"} | options)
    assert not names(tmp_path)


def test_a_folder_that_is_no_model_writes_nothing(tmp_path):
    with pytest.raises(DataError, match="not a birdnb model"):
        publish(tmp_path, id=ID, out=tmp_path / "out")
    assert not names(tmp_path)


def test_an_installed_wheel_packs_itself_again(tmp_path):
    first, site = wheels.pack_birdnb(tmp_path), tmp_path / "site"
    with zipfile.ZipFile(first) as wheel:
        wheel.extractall(site)
        listed = sorted(wheel.namelist())
    assert "birdnb/nbs/templates/submission.ipynb" in listed and not any("nbs/core" in name for name in listed)
    (site / "birdnb" / "marker.py").touch()
    code = "import pathlib, birdnb.core.wheels as wheels; wheels.pack_birdnb(pathlib.Path())"
    subprocess.run([sys.executable, "-c", code], cwd=site, check=True)
    with zipfile.ZipFile(site / first.name) as wheel:
        assert sorted(wheel.namelist()) == sorted([*listed, "birdnb/marker.py"])


def test_lacking_wheels_are_for_kaggle_come_alone_and_are_cached(tmp_path, monkeypatch):
    for name, value in {"PIP_NO_INDEX": 1, "PIP_FIND_LINKS": tmp_path, "BIRDNB_CACHE": tmp_path / "cache"}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(wheels, "LACKING", ["openvino"])
    version = metadata.version("openvino")
    path = tmp_path / f"openvino-{version}-cp312-cp312-manylinux_2_28_x86_64.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        about = f"Metadata-Version: 2.1\nName: openvino\nVersion: {version}\nRequires-Dist: numpy\n"
        wheel.writestr(f"openvino-{version}.dist-info/METADATA", about)
        wheel.writestr(f"openvino-{version}.dist-info/WHEEL", "Wheel-Version: 1.0\n")
    found = wheels.lacking_wheels("3.12")
    path.unlink()
    assert [one.name for one in found] == [path.name] and wheels.lacking_wheels("3.12") == found
    with pytest.raises(BirdnbError, match="Could not download openvino"):
        wheels.lacking_wheels("3.99")


def test_a_teachers_runtime_that_is_not_installed_is_named(monkeypatch):
    monkeypatch.setitem(wheels.FOR_TEACHERS, ".onnx", ["no-such-runtime"])
    with pytest.raises(BirdnbError, match=r"needs no-such-runtime: pip install 'birdnb\[teacher\]'"):
        wheels.lacking_wheels("3.12", "teacher.onnx")


@pytest.mark.parametrize(
    ("exists", "public", "action"),
    [
        ("", False, ["create"]),
        ("", True, ["create", "--public"]),
        ("1", False, ["version", "--message", "Updated by birdnb"]),
    ],
)
def test_push_creates_privately_or_versions(client, tmp_path, monkeypatch, exists, public, action):
    monkeypatch.setenv("FAKE_EXISTS", exists)
    out = publish(None, id=ID, out=tmp_path / "out", push=True, public=public)
    assert client() == [
        ["datasets", "status", ID],
        ["datasets", *action, "--path", str(out), "--keep-tabular", "--quiet"],
    ]


def test_a_refusal_that_exits_with_0_is_an_error_and_shows_no_key(client, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("FAKE_SAYS", f"Dataset creation error: {KEY} {32 * 'f'} KGAT_token /upload?signature=x")
    with pytest.raises(BirdnbError) as error:
        publish(None, id=ID, out=tmp_path / "out", push=True)
    assert str(error.value).endswith("Dataset creation error: *** *** *** /upload?***")
    assert KEY not in "".join(capsys.readouterr()) and names(tmp_path / "out")


def test_push_without_the_client_is_refused_first(tmp_path, monkeypatch):
    monkeypatch.setattr(phase.shutil, "which", lambda *args, **options: None)
    with pytest.raises(SettingError, match="pip install kaggle"):
        publish(None, id=ID, out=tmp_path / "out", push=True)
    assert not names(tmp_path)


@pytest.fixture
def offline(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return __import__("kaggle_offline")


@pytest.mark.parametrize("year", range(2020, 2027))
def test_each_year_agrees_with_plain_prediction(demo, offline, tmp_path, year):
    mock = offline.make_mock(year, tmp_path / "competition", offline.sound_of(demo / "synthetic" / "soundscapes"))
    model = offline.relabelled(demo / "model", mock.classes, tmp_path / "model")
    submit(Model(model), mock.folder, tmp_path / "submission.csv", minutes=90)
    assert ", 0 rows with a call" not in offline.check(mock, model, tmp_path / "submission.csv")


@pytest.mark.parametrize(("year", "scored"), [(2022, False), (2026, True)])
def test_the_notebook_submits_from_a_bundle(demo, offline, tmp_path, year, scored):
    audio = offline.sound_of(demo / "synthetic" / "soundscapes") if scored else None
    python, isolate = Path(sys.executable), offline.can_isolate()
    summary = offline.prove(year, demo / "model", python, tmp_path / "case", audio, None, isolate=isolate)
    assert summary.startswith("12 rows" if scored else "3 rows")
