"""What the benchmarks share: running birdnb as a user would, and scoring it."""

import resource
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from birdnb.tools.evaluate import evaluate

BIRDNB = Path(sys.executable).with_name("birdnb")
TEST_SETS = ("test", "test-far")


def timed(*command: object) -> float:
    """Run a command, and return the seconds that its whole process took."""
    began = time.perf_counter()
    subprocess.run(list(map(str, command)), check=True)
    return time.perf_counter() - began


@contextmanager
def timing(job: str) -> Iterator[None]:
    """Print a block's time, and the most memory that the process has used so far."""
    began = time.perf_counter()
    yield
    peak_gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"{job:<28}{time.perf_counter() - began:6.1f} s{peak_gib:6.2f} GiB")


def cmap(scores: Path, truth: Path) -> float:
    """Return the cmAP of a score table against labels for whole files."""
    return evaluate(scores, truth)["cmap"]


def test_scores(run: Path, data: Path) -> dict[str, float]:
    """Return the cmAP of a run's model on both Puerto Rican test sets."""
    results = {}
    for name in TEST_SETS:
        scores = run / f"{name}.csv"
        timed(BIRDNB, "predict", run / "model", data / "puerto-rico" / name, "--format", "scores", "--out", scores)
        results[name] = cmap(scores, data / "puerto-rico" / f"{name}.csv")
    return results


def show(name: str, figures: dict[str, float]) -> None:
    """Print one line of results."""
    print(f"RESULT {name}: " + ", ".join(f"{key} {value:.3f}" for key, value in figures.items()), flush=True)
