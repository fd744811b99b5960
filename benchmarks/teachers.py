"""What a teacher and unlabelled audio add: the default and best recipes, with BirdNET.

python benchmarks/teachers.py DATA BIRDNET.tflite OUT [MINUTES [PART ...]]

The parts are puerto-rico, nips4b and france, and two on france with no teacher: self-taught, and untaught, which has no
unlabelled audio either. By default, all of them. On france, every other field clip is unlabelled audio, and the rest
are scored. `default` goes on in the folder of `best`, and so takes the network that `best` trained within its limit.
"""

import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from common import SCORED, aligned, show, show_cmap, train
from headline import quiet

import birdnb
from birdnb.core.audio import find_audio
from birdnb.core.files import atomic
from birdnb.core.metrics import average_precisions

NO_TEACHER = ("self-taught", "untaught")
TARGETS = {
    "best": {"puerto-rico/test": 0.87, "test-far": 0.81, "nips4b/test": 0.77, "france": 0.56},
    "default": {"puerto-rico/test": 0.83, "test-far": 0.76, "nips4b/test": 0.72, "france": 0.45},
}


def halves(data: Path, out: Path) -> tuple[Path, Path]:
    """Return folders of the unlabelled and the scored field clips."""
    if not (out / "halves").exists():
        with atomic(out / "halves") as draft:
            for number, path in enumerate(find_audio([data / "nips4b" / "train" / "audio"])):
                (folder := draft / ("unlabelled", "scored")[number % 2]).mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, folder / path.name)
    return out / "halves" / "unlabelled", out / "halves" / "scored"


def score(name: str, run: Path, data: Path, place: str, out: Path) -> None:
    """Print a model's cmAP, and its average precision on each species that its teacher lacks."""
    model = birdnb.load(run / "model")
    for audio, truth in SCORED[place]:
        scores = model.predict(halves(data, out)[1] if place == "france" else data / audio, format="scores")
        show_cmap(f"{name}, {truth}", found := aligned(scores, data / truth))
        if lacking := model.card.about.get("teacher", {}).get("unknown_species"):
            precisions = pd.Series(average_precisions(found.truth, found.scores, found.known), found.classes)
            show(f"{name}, {truth}, unknown to the teacher", precisions[lacking].astype(np.float64).to_dict())


def main(data: Path, teacher: Path, out: Path, minutes: str = "30", *parts: str) -> None:
    """Train and score each part."""
    for part in parts or [*SCORED, *NO_TEACHER]:
        place, adapts = "france" if part in NO_TEACHER else part, part in ("france", "self-taught")
        options = ["--minutes", minutes, *(["--unlabelled", halves(data, out)[0]] if adapts else [])]
        if part in NO_TEACHER:
            train(data, place, out / part, *options)
            score(part, out / part, data, place, out)
            continue
        for recipe in TARGETS:
            train(data, place, out / part, *options, "--teacher", teacher, "--recipe", recipe)
            score(recipe, out / part, data, place, out)
            if part == "puerto-rico":
                quiet(data, out / part)
            shutil.copytree(out / part / "model", out / f"{part}-{recipe}", dirs_exist_ok=True)
    for recipe, targets in TARGETS.items():
        show(f"Targets for {recipe}", targets)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), Path(sys.argv[3]), *sys.argv[4:])
