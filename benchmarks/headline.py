"""The default recipe beside its peers: accuracy against OpenSoundscape, and prediction speed against BirdNET.

python benchmarks/headline.py DATA PEERS_PYTHON OUT [accuracy] [speed]

docs/benchmarks.md describes DATA and the peers' environment. Training that is already finished in OUT is not done
again; prediction is always timed afresh.
"""

import statistics
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from common import BIRDNB, TEST_SETS, cmap, show, test_scores, timed
from scipy.special import expit

from birdnb.core.audio import find_audio, read_audio, write_wav
from birdnb.core.files import atomic

PEERS = Path(__file__).parent / "peers"
TARGETS = {"test": 0.65, "test-far": 0.50, "times as fast as BirdNET": 3.5}
FILES, FILE_S, RATE = 24, 600, 48_000


def four_hours(source: Path, folder: Path) -> Path:
    """Lay a folder's recordings end to end, again and again, as ten-minute WAV files."""
    if not folder.exists():
        audio = np.concatenate([read_audio(path, RATE) for path in find_audio([source])])
        with atomic(folder) as draft:
            for number in range(FILES):
                write_wav(
                    draft / f"{number:02}.wav", np.resize(np.roll(audio, -number * FILE_S * RATE), FILE_S * RATE), RATE
                )
    return folder


def opensoundscape(data: Path, python: Path, out: Path) -> dict[str, float]:
    """Train OpenSoundscape for 400 steps, and return its cmAP on both test sets."""
    place = data / "puerto-rico"
    if not all((out / f"{name}.csv").exists() for name in TEST_SETS):
        inputs = [place / "train" / "train_metadata.csv", data / "noise" / "train"]
        timed(python, PEERS / "opensoundscape_cnn.py", *inputs, 400, out, *(place / name for name in TEST_SETS))
    for name in TEST_SETS:
        logits = pd.read_csv(out / f"{name}.csv", index_col=["file", "start", "end"])
        expit(logits).to_csv(out / f"{name}.scores.csv")
    return {name: cmap(out / f"{name}.scores.csv", place / f"{name}.csv") for name in TEST_SETS}


def accuracy(data: Path, python: Path, out: Path) -> None:
    """Train both, and score them."""
    inputs = [data / "puerto-rico" / "train", "--noise", data / "noise" / "train"]
    timed(BIRDNB, "run", *inputs, "--minutes", 12, "--out", out / "default")
    show("cmAP of birdnb", test_scores(out / "default", data))
    show("cmAP of OpenSoundscape", opensoundscape(data, python, out / "opensoundscape"))


def speed(data: Path, python: Path, out: Path) -> None:
    """Time BirdNET once, and the model that `accuracy` trained three times in each precision."""
    audio = four_hours(data / "puerto-rico" / "test", out / "four-hours")
    species = data / "puerto-rico" / "train" / "train_metadata.csv"
    seconds = {"BirdNET": timed(python, PEERS / "birdnet.py", audio, species, out / "birdnet.csv")}
    for precision in ("auto", "float32"):
        predict = [BIRDNB, "predict", out / "default" / "model", audio, "--out", out / "detections.csv"]
        seconds[f"birdnb {precision}"] = statistics.median(timed(*predict, "--precision", precision) for _ in range(3))
    show("Seconds for 4 hours", seconds)
    show("Times as fast as BirdNET", {name: seconds["BirdNET"] / own for name, own in seconds.items()})


if __name__ == "__main__":
    parts = {"accuracy": accuracy, "speed": speed}
    for part in sys.argv[4:] or parts:
        parts[part](*map(Path, sys.argv[1:4]))
    show("Targets", TARGETS)
