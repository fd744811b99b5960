"""A BirdCLEF test set through the submission notebook, with five members, beside BirdNET on the same files.

python benchmarks/kaggle_speed.py DATA PEERS_PYTHON MODEL OUT [FILES]

docs/benchmarks.md describes DATA and the peers' environment. MODEL's members are repeated to make five. The time is
the whole process from a cold start: the kernel, the offline install, converting each member, scoring and writing.
"""

import os
import shutil
import sys
import time
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import pandas as pd
import soundfile
from common import show, timed
from kaggle_offline import DATASET, RATE, execute
from safetensors.numpy import load_file, save_file

from birdnb.core.audio import find_audio, read_audio
from birdnb.core.card import write_card
from birdnb.core.files import atomic, remove
from birdnb.core.model import Model
from birdnb.phases.publish import publish

MEMBERS, FILE_S, DISTINCT, TARGET_S = 5, 60, 20, 300


def soundscapes(source: Path, folder: Path, count: int) -> Path:
    """Cut one-minute Ogg files from a folder's recordings, and copy them until there are `count`."""
    if len(list(folder.glob("*.ogg"))) != count:
        audio = np.concatenate([read_audio(path, RATE) for path in find_audio([source])])
        minutes = np.resize(audio, (DISTINCT, FILE_S * RATE))
        with atomic(folder) as draft:
            draft.mkdir()
            for number in range(count):
                path = draft / f"soundscape_{number}.ogg"
                if number < DISTINCT:
                    soundfile.write(path, minutes[number], RATE)
                else:
                    shutil.copyfile(draft / f"soundscape_{number % DISTINCT}.ogg", path)
    return folder


def five_members(source: Path, folder: Path) -> Model:
    """Copy a model with its members repeated. Each copy's file differs, so that each is converted, as real ones are."""
    card, members = Model(source).card, []
    remove(folder)
    shutil.copytree(source, folder)
    for number, member in enumerate(islice(cycle(card.members), MEMBERS)):
        members.append(replace(member, weights=f"copy{number}.safetensors"))
        save_file(load_file(source / member.weights), folder / members[-1].weights, metadata={"copy": str(number)})
    write_card(folder, replace(card, members=members))
    return Model(folder)


def main(data: Path, python: Path, source: Path, out: Path, count: int) -> None:
    """Time both programs, and print the seconds beside the target."""
    inputs, model = out / "input", five_members(source, out / "model")
    audio = soundscapes(data / "puerto-rico" / "test", inputs / "birdclef" / "test_soundscapes", count)
    sample = pd.DataFrame({"row_id": ["soundscape_0_5"], **dict.fromkeys(model.card.classes, 0)})
    sample.to_csv(audio.parent / "sample_submission.csv", index=False)
    os.environ["BIRDNB_CACHE"] = str(out / "cache")
    version = f"{sys.version_info.major}.{sys.version_info.minor}"
    bundle = publish(model.folder, id=DATASET, out=inputs / "birdnb-model", python=version)
    for stale in (out / "cache" / "openvino", out / "working"):
        remove(stale)
    began = time.perf_counter()
    printed = execute(Path(sys.executable), inputs, bundle, out / "working", isolate=False)
    seconds = {"birdnb": time.perf_counter() - began}
    assert "members" not in printed and "Skipped" not in printed, printed
    assert len(pd.read_csv(out / "working" / "submission.csv")) == count * FILE_S // 5
    species = data / "puerto-rico" / "train" / "train_metadata.csv"
    seconds["BirdNET"] = timed(
        python, Path(__file__).parent / "peers" / "birdnet.py", audio, species, out / "birdnet.csv"
    )
    backbones = ", ".join(sorted({member.backbone for member in model.card.members}))
    print(f"{MEMBERS} members of {backbones} and {len(model.card.detectors)} detectors; {model.precision} is allowed.")
    show(f"Seconds for {count} one-minute soundscapes", seconds | {"target for 700": TARGET_S})


if __name__ == "__main__":
    data, python, source, out = (Path(argument).absolute() for argument in sys.argv[1:5])
    main(data, python, source, out, int(sys.argv[5]) if sys.argv[5:] else 700)
