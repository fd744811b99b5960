import os
import subprocess
import sys
import zipfile

import nbformat
import pandas as pd
import papermill
import pytest
from conftest import ROOT, TINY
from nbdev.test import test_nb as run_notebook
from teachers import make_onnx_teacher

from birdnb.core.sections import NOTEBOOKS
from birdnb.tools.runner import OwnKernel

ALL = sorted(path for path in (ROOT / "nbs").rglob("*.ipynb") if ".ipynb_checkpoints" not in path.parts)


@pytest.mark.parametrize("path", ALL, ids=lambda path: path.stem)
def test_a_notebook_is_stripped_and_its_examples_hold(path, monkeypatch):
    assert not any(cell.get("outputs") for cell in nbformat.read(path, 4).cells)
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # the notebook's shell replaces it
    assert run_notebook(path, skip_flags=["notest"])[0]


@pytest.mark.parametrize("name", NOTEBOOKS.values())
def test_every_phase_takes_the_same_parameters(name):
    parameters = papermill.inspect_notebook(ROOT / "nbs" / f"{name}.ipynb")
    assert list(parameters) == ["data", "out", "recipe", "noise", "overrides", "step"]


def execute(name, folder, **parameters):
    source, target = ROOT / "nbs" / name, folder / name
    return papermill.execute_notebook(source, target, parameters, cwd=folder, kernel_manager_class=OwnKernel)


def test_a_phase_under_plain_papermill_does_the_steps_before_it(data, tmp_path):
    overrides = "; ".join([*TINY, "pseudo_label.export=yes"])
    execute("03_pseudo_label.ipynb", tmp_path, data=str(data / "train"), recipe="stackup", overrides=overrides)
    clips = tmp_path / "outputs" / "notebook" / "exports" / "calls"
    assert len(list(clips.glob("*.wav"))) == len((clips / "labels.csv").read_text().splitlines()) - 1 > 0


def test_the_teaching_notebook_shows_what_the_teacher_heard(data, tmp_path):
    teacher = make_onnx_teacher(tmp_path, pd.DataFrame({"label": ["beeper", "buzzer"]}))
    overrides = "; ".join([*TINY, f"run.teacher={teacher}"])
    assert "<audio" in nbformat.writes(
        execute("10_teach.ipynb", tmp_path, data=str(data / "train"), overrides=overrides)
    )


def test_the_tour(demo, tmp_path):
    executed = execute("index.ipynb", tmp_path, out=str(demo))
    assert "<audio" in nbformat.writes(executed)


def test_a_wheel_works_outside_the_checkout(data, tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    code = (
        "import sys; from birdnb.core.files import shipped; from birdnb.tools.cli import main;"
        "assert shipped('templates/report.html').is_file(); print(shipped('')); sys.exit(main())"
    )
    args = [sys.executable, "-c", code, "run", data / "train", "--out", "run", "--until", "convert"]
    printed = subprocess.check_output(args, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")})
    assert printed.decode().strip() == str(tmp_path / "site" / "birdnb" / "nbs")
    assert (tmp_path / "run" / "notebooks" / "01_convert.ipynb").is_file()
