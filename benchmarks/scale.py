"""The stack-up method's tables at their published size, or a multiple of it: python benchmarks/scale.py [TIMES]

Targets at the published size: seconds for each job, and under 2 GiB. The rows are synthetic, and share one sound.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from common import timing

from birdnb.core.audio import write_wav
from birdnb.core.batches import Batches, Material
from birdnb.core.clips import outside_fold, read_rows
from birdnb.core.recipes import load_settings, read_overrides
from birdnb.core.settings import PseudoLabel
from birdnb.core.store import Store
from birdnb.core.tables import write_csv
from birdnb.phases.mix_cv import mix_stacks
from birdnb.phases.pseudo_label import verdicts

CLASSES = [f"species{number}" for number in range(264)]


def rows(count: int, key: str, rng: np.random.Generator) -> pd.DataFrame:
    """Return one-second clips, thirty to a recording."""
    recording, start = np.divmod(np.arange(count), 30)
    files = np.array([f"XC{number}.mp3" for number in range(recording[-1] + 1)], object)
    table = pd.DataFrame(
        {"key": key, "file": files[recording], "start": start, "end": start + 1, "fold": recording % 5}
    )
    score = rng.random(count).round(5)
    return table.assign(
        labels=np.array(CLASSES, object)[recording % len(CLASSES)], score=score, own_score=score, top_score=score
    )


def main(folder: Path, times: float) -> None:
    """Time each job that touches every row."""
    rng, store = np.random.default_rng(0), Store(folder / "store", 16_000)
    write_wav(folder / "sound.wav", rng.normal(size=30 * 16_000) / 9, 16_000)
    key = store.add(folder / "sound.wav").key
    calls, noise = (
        rows(int(612_000 * times), key, rng),
        rows(int(103_000 * times), key, rng).assign(labels="", pool="mined"),
    )
    with timing("Apply the pseudo-label rule"):
        verdicts(calls, calls["fold"] == 0, PseudoLabel())
    with timing("Write the tables"):
        write_csv(calls, folder / "calls.csv")
        write_csv(noise, folder / "noise.csv")
    with timing("Read the tables"):
        calls, noise = read_rows(folder / "calls.csv"), read_rows(folder / "noise.csv")
    settings = load_settings(read_overrides(["run.recipe=stackup"])).stage("train.stage3")
    with timing("Build the sampler"):
        batches = Batches(Material(CLASSES, outside_fold(calls, 0), outside_fold(noise, 0)), store, settings, seed=[0])
    with timing("Draw 100 batches"):
        for step in range(100):
            batches[step]
    with timing(f"Mix {32_000 * times:,.0f} CV items"):
        mix_stacks(calls, noise, [f"{number}.wav" for number in range(int(32_000 * times))], rng).save(folder / "cv")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), float(sys.argv[1]) if sys.argv[1:] else 1)
