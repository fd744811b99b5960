"""Execute the submission notebook offline, in an environment like Kaggle's, for each year's format.

python benchmarks/kaggle_offline.py MODEL PYTHON OUT [DATA]

PYTHON is a Python 3.12. The environment (several GB) is built in OUT, and kept. With DATA, which docs/benchmarks.md
describes, the mock competitions have real tables and real audio; without it, both are made up.
"""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import nbformat
import numpy as np
import pandas as pd
import soundfile

from birdnb.core.audio import find_audio, read_audio
from birdnb.core.card import write_card
from birdnb.core.files import remove
from birdnb.core.model import Model
from birdnb.phases.publish import publish
from birdnb.tools.demo_data import make_demo_data

PINNED = ["numpy==2.0.2", "pandas==2.2.2", "timm==1.0.26", "soxr==1.0.*", "fastcore<2"]
PINNED += ["torch==2.10.*", "torchaudio==2.10.*", "torchvision==0.25.*"]
ALSO_THERE = ["librosa", "pydantic", "matplotlib", "papermill", "ipykernel"]
YEARS, RATE, DATASET = range(2020, 2027), 32_000, "ada/birdnb-model"
MOUNTS = [("", ""), ("competitions", "datasets/ada"), ("datasets/host", "datasets/ada")]  # competition, bundle
TOLERANCE = 0.03  # bf16, and another torch's trace
PAPERMILL = """
import socket, sys, papermill, traitlets.config
notebook, inputs, isolated = sys.argv[1:]
assert not isolated or [name for _, name in socket.if_nameindex()] == ["lo"]
config = traitlets.config.Config({"KernelManager": {"transport": "ipc"}})
papermill.execute_notebook(notebook, "executed.ipynb", {"inputs": inputs}, progress_bar=False, config=config)
"""


@dataclass(frozen=True)
class Mock:
    """A mock competition, and the rows that a submission to it must have."""

    folder: Path
    classes: list[str]
    rows: pd.DataFrame  # row_id, file, end, bird; the end is 0 for a whole file
    visible: pd.DataFrame  # the sample that is there before scoring


def _real(tables: Path | None, name: str) -> pd.DataFrame | None:
    return pd.read_csv(tables / name, dtype=str) if tables and (tables / name).is_file() else None


def _classes(year: int, tables: Path | None) -> list[str]:
    if year >= 2023 and (sample := _real(tables, f"{year}/sample_submission.csv")) is not None:
        return list(sample.columns[1:])
    sources = {2020: "example_test_audio_summary.csv", 2021: "train_soundscape_labels.csv"}
    if (table := _real(tables, f"{year}/{sources.get(year, 'train_metadata.csv')}")) is None:
        return ["1139490", "NA", "akiapo", *(f"bird{number}" for number in range(21))]
    names = sorted(
        {name for cell in table["birds" if year < 2022 else "primary_label"].dropna() for name in cell.split()}
    )
    return list(dict.fromkeys(["akiapo", *names]))[:21] if year == 2022 else [one for one in names if one != "nocall"]


def _recordings(year: int, sample: pd.DataFrame | None) -> dict[str, str]:
    """Return three files, each with the start of its row ids. The first is the real sample's; the last is broken."""
    first = sample["row_id"][0].rsplit("_", 2 if year == 2022 else 1)[0] if sample is not None else ""
    if year == 2020:
        return {f"{name[7:]}.mp3": name for name in (first or "site_1_0a99", "site_3_9cc5", "site_2_41e6")}
    if year == 2021:
        return {f"{name}_20190904.ogg": name for name in ("7019_COR", "2782_SSW", "57610_COR")}
    return {f"{name}.ogg": name for name in (first or "soundscape_29201", "soundscape_31", "soundscape_7")}


def make_mock(year: int, folder: Path, audio: np.ndarray | None, tables: Path | None = None) -> Mock:
    """Write a competition: as it is scored, with 20 s recordings cut from `audio`, or with None as it is seen."""
    classes, sample = _classes(year, tables), _real(tables, f"{year}/sample_submission.csv")
    recordings, listed = _recordings(year, sample), []
    for file, name in recordings.items():
        for bird in classes if year == 2022 else [""]:
            for end in [0] if name.startswith("site_3") else range(5, 25, 5):
                listed.append(("_".join(str(part) for part in (name, bird, end) if part), file, end, bird))
    rows = pd.DataFrame(listed, columns=["row_id", "file", "end", "bird"])
    blank = (
        {"birds": "nocall"} if year < 2022 else {"target": "False"} if year == 2022 else dict.fromkeys(classes, "0.1")
    )
    full = pd.DataFrame({"row_id": rows["row_id"], **blank})
    visible = full[:3] if sample is None else sample
    folder.mkdir(parents=True)
    (full if audio is not None and year <= 2022 else visible).to_csv(folder / "sample_submission.csv", index=False)
    if year <= 2022:
        test = _real(tables, f"{year}/test.csv") if audio is None else None
        (rows[: 3 if audio is None else None] if test is None else test).to_csv(folder / "test.csv", index=False)
    if audio is None and year == 2020:  # that year, the folder itself was missing
        return Mock(folder, classes, rows[:3], visible)
    (sounds := folder / ("test_audio" if year == 2020 else "test_soundscapes")).mkdir()
    for site, (north, east) in {"COR": (10.12, -84.51), "SSW": (42.47, -76.45)}.items() if year == 2021 else []:
        (sounds / f"{site}_recording_location.txt").write_text(f"{site}\nLatitude: {north}\nLongitude: {east}\n")
    if audio is None:
        return Mock(folder, classes, rows[:3], visible)
    *whole, broken = recordings
    for file, samples in zip(whole, np.resize(audio, (2, 20 * RATE)), strict=True):
        soundfile.write(sounds / file, samples, RATE)
    (sounds / broken).write_bytes(b"not sound" * 100)
    return Mock(folder, classes, rows, visible)


def relabelled(model: Path, classes: list[str], folder: Path) -> Path:
    """Copy a model, giving its outputs the names of some of a competition's classes, in another order."""
    card = Model(model).card
    names = classes[:-1][: len(card.classes)][::-1]
    names += [f"other{number}" for number in range(len(card.classes) - len(names))]
    thresholds = {new: card.thresholds[old] for new, old in zip(names, card.classes, strict=True)}
    write_card(shutil.copytree(model, folder), replace(card, classes=names, thresholds=thresholds, names={}))
    return folder


def check(mock: Mock, model: Path, submission: Path) -> str:
    """Compare a submission, cell by cell, with what plain prediction gives. Return a summary."""
    found, own = pd.read_csv(submission, dtype=str, keep_default_na=False), Model(model)
    assert list(found.columns) == list(mock.visible.columns), "the header differs from the sample's"
    assert len(found) == found["row_id"].nunique() and set(found["row_id"]) == set(mock.rows["row_id"]), "wrong rows"
    assert list(found["row_id"][:3]) == list(mock.visible["row_id"]), "the sample's rows do not come first"
    paths = [path for file in mock.rows["file"].unique() for path in mock.folder.glob(f"test_*/{file}")]
    scans = {Path(one.file).name: one.scores for one in own.scan(paths) if len(one.starts)}
    found, limits, calls = found.set_index("row_id"), pd.Series(own.card.thresholds), 0
    for row in mock.rows.itertuples():
        windows = scans.get(row.file, np.zeros((4, len(limits))))
        scores = pd.Series(windows[row.end // 5 - 1] if row.end else windows.max(axis=0), index=own.card.classes)
        said, surely = found.loc[row.row_id], set(scores.index[scores > limits + TOLERANCE])
        perhaps = set(scores.index[(scores > limits - TOLERANCE) & (scores > 0)])
        if "birds" in found:
            assert said["birds"] and surely <= set(said["birds"].split()) - {"nocall"} <= perhaps, row.row_id
            calls += said["birds"] != "nocall"
        elif "target" in found:
            allowed = {str(row.bird in surely), str(row.bird in perhaps)}
            assert said["target"] in allowed, row.row_id
            calls += said["target"] == "True"
        else:
            expected = scores.reindex(mock.classes, fill_value=0)
            assert np.allclose(said.astype(float), expected, rtol=0, atol=TOLERANCE), row.row_id
            calls += bool(surely)
    return f"{len(found)} rows, {len(found.columns) + 1} columns, {calls} rows with a call"


def can_isolate() -> bool:
    """Tell whether this user may make a network namespace."""
    return (
        bool(shutil.which("unshare")) and not subprocess.run(["unshare", "-n", "true"], capture_output=True).returncode
    )


def execute(python: Path, inputs: Path, bundle: Path, working: Path, *, isolate: bool) -> str:
    """Execute a bundle's notebook in the folder `working`, and return what it printed."""
    working.mkdir(parents=True)
    command = [str(python), "-I", "-c", PAPERMILL, str(bundle / "submission.ipynb"), str(inputs), "1" * isolate]
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {"TMPDIR": str(working)}
    subprocess.run(["unshare", "-n"] * isolate + command, cwd=working, env=variables, check=True)
    cells = nbformat.read(working / "executed.ipynb", 4).cells
    return "".join(output.get("text", "") for cell in cells for output in cell.get("outputs", []))


def prove(
    year: int, model: Path, python: Path, out: Path, audio: np.ndarray | None, tables: Path | None, *, isolate: bool
) -> str:
    """Bundle a model, mount it beside a mock competition, execute its notebook and check the result."""
    remove(out)
    inputs, (their_mount, our_mount) = out / "input", MOUNTS[year % len(MOUNTS)]
    mock = make_mock(year, inputs / their_mount / f"birdclef-{year}", audio, tables)
    model = relabelled(model, mock.classes, out / "model")
    slug = mock.folder.name if year % 2 else ""
    bundle = publish(model, id=DATASET, out=inputs / our_mount / "birdnb-model", competition=slug)
    assert all(path.is_file() and path.suffix != ".zip" for path in bundle.iterdir()), "Kaggle would change the layout"
    printed = execute(python, inputs, bundle, out / "working", isolate=isolate)
    assert ("Skipped" in printed) == (audio is not None), printed
    return check(mock, model, out / "working" / "submission.csv")


def environment(python: Path, folder: Path) -> Path:
    """Build, or bring up to date, an environment with Kaggle's versions. Return its Python."""
    own = folder / "bin" / "python"
    if not own.exists():
        subprocess.run([python, "-m", "venv", folder], check=True)
    subprocess.run([own, "-m", "pip", "install", "--quiet", "--no-compile", *PINNED, *ALSO_THERE], check=True)
    listed = subprocess.check_output([own, "-m", "pip", "list", "--format=freeze"], text=True).lower().split()
    assert not [line for line in listed if line.startswith(("openvino", "birdnb", "onnx", "av="))], "it is not clean"
    kept = {pin.split("=")[0] for pin in PINNED}
    version = subprocess.check_output([own, "--version"], text=True).strip()
    print(version, *(line for line in listed if line.split("=")[0] in kept))
    return own


def starter_would_install(python: Path, out: Path) -> dict[str, str]:
    """Run the starter notebook's install as a dry run, and return the versions that it would install."""
    bundle, report = publish(None, id="ada/birdnb-package", out=out / "package"), out / "starter.json"
    cells = nbformat.read(Path(__file__).parent.parent / "nbs" / "starter.ipynb", 4).cells
    code = [cell.source for cell in cells if cell.cell_type == "code" and "notest" not in cell.source]
    code.append(f"install({str(bundle)!r}, '--quiet', '--dry-run', '--report', {str(report)!r})")
    subprocess.run([python, "-I", "-c", "\n".join(code)], check=True)
    return {one["metadata"]["name"]: one["metadata"]["version"] for one in json.loads(report.read_bytes())["install"]}


def sound_of(folder: Path) -> np.ndarray:
    """Lay the first ten seconds of some of a folder's recordings end to end."""
    return np.concatenate([read_audio(path, RATE)[: 10 * RATE] for path in find_audio([folder])[::2][:8]])


def main(model: Path, python: Path, out: Path, data: Path | None = None) -> None:
    """Prove each year, as it is scored and as it is seen, and then the starter's install."""
    python, isolate = environment(python, out / "env"), can_isolate()
    print("The notebook runs", "in an empty network namespace." if isolate else "WITH the network: unshare -n failed.")
    if data is None:
        make_demo_data(out / "synthetic")
    audio = sound_of(data / "puerto-rico" / "test" if data else out / "synthetic" / "soundscapes")
    os.environ["BIRDNB_CACHE"] = str(out / "cache")
    remove(out / "cache" / "openvino")  # the first notebook must convert the networks with its own torch
    for year in YEARS:
        for case, sound in {"scored": audio, "empty": None}.items():
            summary = prove(
                year, model, python, out / "case", sound, data / "tables" if data else None, isolate=isolate
            )
            print(f"RESULT {year} {case}: passed, {summary}", flush=True)
    added = starter_would_install(python, out)
    assert "birdnb" in added and not [name for name in added if name.startswith(("torch", "nvidia")) or name == "numpy"]
    print("RESULT starter: passed, would install", ", ".join(f"{name} {version}" for name, version in added.items()))


if __name__ == "__main__":
    main(*(Path(argument).absolute() for argument in sys.argv[1:5]))
