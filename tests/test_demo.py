import json
import re
import shutil

import nbformat
import pytest
from conftest import TINY, command, finish, start_run
from filelock import FileLock

from birdnb.core.sections import NOTEBOOKS
from birdnb.tools.cli import main
from birdnb.tools.compare import compare


def test_the_demo_learns(demo):
    scores = json.loads((demo / "metrics.json").read_text())["scores"]["soundscapes"]
    assert scores["cmap"] > 0.65
    assert scores["row_f1"] > scores["nocall_f1"] + 0.1


def test_the_demo_executes_every_phase(demo):
    notebooks = list((demo / "notebooks").iterdir())
    assert {path.name.split(".")[0] for path in notebooks} == set(NOTEBOOKS.values()) - {"10_teach"}
    for path in notebooks:
        kinds = {output.output_type for cell in nbformat.read(path, 4).cells for output in cell.get("outputs", [])}
        assert "execute_result" in kinds and "error" not in kinds


def test_the_report_is_one_file_and_says_that_it_is_synthetic(demo):
    page = (demo / "report.html").read_text()
    assert "The data is synthetic" in page and "<audio" in page
    assert set(re.findall(r'(?:src|href)="(\w+)', page)) == {"data"}


def test_evaluate_agrees_with_the_run(demo, tmp_path, capsys):
    soundscapes, out = demo / "synthetic" / "soundscapes", str(tmp_path / "scores.csv")
    assert (
        main(["predict", str(demo / "model"), str(soundscapes), "--format=scores", "--precision=float32", "--out", out])
        == 0
    )
    assert main(["evaluate", out, str(soundscapes / "labels.csv")]) == 0
    printed = float(re.search(r"^cmAP\s+(\S+)", capsys.readouterr().out, flags=re.M)[1])
    assert printed == pytest.approx(
        json.loads((demo / "metrics.json").read_text())["scores"]["soundscapes"]["cmap"], abs=0.01
    )


def test_compare_tells_a_real_difference_from_none(demo, tmp_path, capsys):
    data = demo / "synthetic"
    weak = finish(
        start_run(
            tmp_path / "weak",
            data / "train",
            soundscapes=data / "soundscapes",
        ),
        "ensemble",
    )
    assert compare([demo, weak.folder, demo]).table["verdict"].tolist()[1:] == ["worse", "within noise"]
    assert main(["compare", str(demo), str(weak.folder), "--out", str(tmp_path / "plot.png")]) == 0
    assert "run.recipe" in capsys.readouterr().out and (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_an_error_in_a_notebook_is_one_plain_message(tmp_path):
    for species in ("wren", "owl"):
        (tmp_path / "birds" / species).mkdir(parents=True)
        (tmp_path / "birds" / species / "a.wav").write_text("not audio")
    result = command("run", "birds", "--out", "run", "--set", *TINY, cwd=tmp_path)
    assert result.returncode == 2 and "Traceback" not in result.stderr
    assert "No file of the training set can be read. owl/a.wav" in result.stderr


def test_a_run_keeps_out_of_folders_that_are_not_its_own(data, tmp_path, capsys):
    def refusal(out):
        assert main(["run", str(tmp_path / "birds"), "--out", str(out)]) == 2
        return capsys.readouterr().err

    shutil.copytree(data / "extra", tmp_path / "birds")
    assert "inside the input" in refusal(tmp_path / "birds" / "run")
    assert not (tmp_path / "birds" / "run").exists()
    (tmp_path / "mine" / "model").mkdir(parents=True)
    assert "that birdnb did not write" in refusal(tmp_path / "mine")
    with FileLock(tmp_path / "busy" / ".lock"):
        assert "Another run is using" in refusal(tmp_path / "busy")
