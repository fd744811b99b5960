"""The two published methods on real recordings.

python benchmarks/methods.py DATA OUT [stackup] [longcrop] [clips] [france]

docs/benchmarks.md describes DATA. With no names, all four run, which takes about an hour on 2 cores.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from common import BIRDNB, show, show_test_scores, timed

from birdnb.core.annotations import read_labels
from birdnb.core.clips import CLIPS, SECONDS, species_table
from birdnb.core.engines import open_engine
from birdnb.core.files import read_json
from birdnb.core.jobs import chain_rows, list_jobs, trained
from birdnb.core.metrics import macro_auc
from birdnb.core.recipes import Settings, read_ini
from birdnb.core.scanner import Scanner
from birdnb.core.workspace import Run
from birdnb.tools.session import RUN_FILE

TARGET = 0.60  # cmAP on puerto-rico/test, for each method
RESNET = "train.backbones=resnet18.a1_in1k"


def train(data: Path, place: str, out: Path, recipe: str, minutes: float, *more: object) -> Run:
    """Run a recipe with ResNet-18 on one of the training sets."""
    inputs = [data / place / "train", "--noise", data / "noise" / "train"]
    timed(BIRDNB, "run", *inputs, "--recipe", recipe, "--minutes", minutes, "--out", out, "--set", RESNET, *more)
    return Run(out, Settings(read_ini(out / RUN_FILE)))


def held_out(run: Run) -> dict[str, float]:
    """Return the cmAP and row F1 of each of a run's own validation sets."""
    scores = read_json(run.folder / "metrics.json")["scores"]
    return {f"{name} {key}": own[key] for name, own in scores.items() for key in ("cmap", "row_f1", "nocall_f1")}


def detector_auc(run: Run, data: Path) -> dict[str, float]:
    """Return the ROC-AUC of a run's detector on the nips4b test clips, a clip with any labelled bird being positive."""
    truth = read_labels(data / "nips4b" / "test.csv").table
    engine = open_engine(
        [trained(run, job) for job in list_jobs(run, "detector")], window_s=5, device="cpu", precision="float32"
    )
    works = Scanner(engine, rate=run.store.rate, window_s=5, members=1).works(
        [data / "nips4b" / "test" / name for name in truth["file"]]
    )
    scores = np.array([[np.concatenate(work.parts)[:, 0].max()] for work in works])
    return {"ROC-AUC": macro_auc(truth[["labels"]].to_numpy() != "", scores)}


def stackup(data: Path, out: Path) -> None:
    """Score stage 3, then stage 1 of the same run."""
    for stage in ("stage3", "stage1"):
        run = train(data, "puerto-rico", out, "stackup", 20, "convert.folds=2", f"ensemble.members=train.{stage}")
        show_test_scores(f"stackup {stage}", out, data)
        show(f"stackup {stage}", held_out(run))


def longcrop(data: Path, out: Path) -> None:
    """Score the recipe, and its detector on birds of another continent."""
    run = train(data, "puerto-rico", out, "longcrop", 20, "train.seeds=2")
    show_test_scores("longcrop", out, data)
    show("longcrop", held_out(run))
    show("Detector from puerto-rico", detector_auc(run, data))


def clips(data: Path, out: Path) -> None:
    """Check pseudo-labels and mined noise against the calls that people marked."""
    run = train(
        data,
        "nips4b",
        out,
        "stackup",
        0,
        "train.hold_out=one",
        "train.steps=750",
        "detector.steps=250",
        "--until",
        "mine_noise",
    )
    events = read_labels(data / "nips4b" / "events.csv").table
    calls = {
        name: own[own["labels"].isin([*species_table(run)["label"], "Unknown"])] for name, own in events.groupby("file")
    }

    def with_truth(rows: pd.DataFrame) -> pd.DataFrame:
        rows = rows[[Path(file).name in calls for file in rows["file"]]]
        spans = ((calls[Path(row.file).name], row.start, row.end) for row in rows.itertuples())
        return rows.assign(
            heard=[set(own["labels"][(own["start"] < end) & (own["end"] > start)]) for own, start, end in spans]
        )

    def precision(rows: pd.DataFrame) -> float:
        return float(np.mean([label in heard for label, heard in zip(rows["labels"], rows["heard"], strict=True)]))

    seconds, noise = (
        with_truth(chain_rows(run, "pseudo_label", SECONDS)),
        with_truth(chain_rows(run, "mine_noise", CLIPS)),
    )
    for name, rows in [*seconds.groupby("verdict"), ("at random", seconds)]:
        show(f"Seconds {name}", {"count": len(rows), "precision": precision(rows)})
    for name, rows in (("mined", noise), ("at random", seconds.drop_duplicates("second"))):
        show(f"Noise {name}", {"count": len(rows), "precision": (rows["heard"].map(len) == 0).mean()})
    show("Detector from nips4b", detector_auc(run, data))


def france(data: Path, out: Path) -> None:
    """Train on focal recordings, and validate on field clips."""
    field = ["--soundscapes", data / "nips4b" / "train" / "audio", "--soundscape-labels", data / "france" / "field.csv"]
    run = train(data, "france", out, "longcrop", 0, "train.seeds=1", "train.steps=240", "detector.steps=40", *field)
    show("france", held_out(run))
    show("france bootstrap", read_json(out / "metrics.json")["bootstrap"])


if __name__ == "__main__":
    parts = {part.__name__: part for part in (stackup, longcrop, clips, france)}
    for part in sys.argv[3:] or parts:
        parts[part](Path(sys.argv[1]), Path(sys.argv[2]) / part)
    show("Target", {"test": TARGET})
