"""Time the nested bootstrap. Given a data folder, also print the known answers on the 2021 soundscape labels.

python benchmarks/bootstrap.py [DATA]
"""

import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd

from birdnb.core.align import KEYS, Aligned, align
from birdnb.core.annotations import read_labels
from birdnb.core.bootstrap import drop_silent_files, nested_bootstrap
from birdnb.core.metrics import nocall_f1
from birdnb.core.thresholds import KINDS
from birdnb.core.tuning import Candidates

CLASSES, WINDOWS_A_FILE = 397, 120


def synthetic(rows: int) -> Aligned:
    """Make soundscapes of ten minutes, where 48 of the species give half a call a row."""
    rng = np.random.default_rng(0)
    truth = (rng.random((rows, CLASSES)) < 0.01) & (np.arange(CLASSES) < 48)
    scores = 1 / (1 + np.exp(5 - 4 * truth - rng.normal(size=truth.shape)))
    files, windows = np.divmod(np.arange(rows), WINDOWS_A_FILE)
    table = pd.DataFrame({"file": files.astype(str), "start": 5 * windows, "end": 5 * windows + 5})
    return Aligned([str(n) for n in range(CLASSES)], table, truth, np.ones_like(truth), scores.astype(np.float32))


def time_bootstrap(rows: int) -> None:
    """Print the CPU time for each kind of threshold, alone and with all 27 settings of post-processing."""
    aligned = synthetic(rows)
    grid = Candidates(aligned.scores, aligned.rows["file"].to_numpy(), 5, bird=aligned.scores.max(axis=1))
    for kind, value in zip(KINDS, (None, None, 0.9987, 0.52), strict=True):
        seconds = []
        for candidates in (None, grid):
            start = time.process_time()
            nested_bootstrap(aligned, candidates=candidates, kind=kind, value=value)
            seconds.append(time.process_time() - start)
        print(f"{rows:>6,} rows  {kind:<13}  {seconds[0]:.2f} s, with post-processing {seconds[1]:.2f} s")


def known_answers(data: Path) -> None:
    """Print what always answering nocall scores on the 2021 labels."""
    labels = read_labels(data / "tables" / "2021" / "train_soundscape_labels.csv")
    aligned = align(labels.table[KEYS], labels)
    print(f"{len(aligned.rows):,} rows, {np.sum(~aligned.truth.any(axis=1)):,} nocall")
    print(f"Always nocall {nocall_f1(aligned.truth):.4f}, CV-3 {nocall_f1(drop_silent_files(aligned).truth):.4f}")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        known_answers(Path(sys.argv[1]))
    for size in (2_400, 24_000):
        time_bootstrap(size)
