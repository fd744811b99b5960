"""Read, check and split a catalogue of 100,000 rows, or a multiple of it: python benchmarks/catalogue.py [TIMES]

The target is under a minute. The audio files are empty stand-ins, since nothing is decoded here.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from common import timing

from birdnb.core.catalogue import read_catalogue
from birdnb.core.folds import assign_folds


def main(folder: Path, rows: int) -> None:
    """Lay out a training set as BirdCLEF does, with 400 species and 5,000 recordists, and time its reading."""
    rng = np.random.default_rng(0)
    labels = [f"species{number}" for number in rng.zipf(1.2, rows) % 400]
    table = pd.DataFrame({"primary_label": labels, "filename": [f"{one}/XC{n}.ogg" for n, one in enumerate(labels)]})
    table = table.assign(author=rng.integers(5000, size=rows), rating=4.5, latitude=rng.uniform(-60, 60, rows).round(4))
    table.assign(longitude=10.5, secondary_labels="['species1']").to_csv(folder / "train.csv", index=False)
    for name in table["filename"]:
        (path := folder / "train_audio" / name).parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    with timing(f"Read and check {rows:,} rows"):
        recordings = read_catalogue(folder).recordings
    with timing("Assign folds"):
        assign_folds(recordings, 5)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), int(100_000 * (float(sys.argv[1]) if sys.argv[1:] else 1)))
