"""Batches, several processes in one training, and a real Dask cluster on loopback."""

import json
import os
import subprocess
import sys
import threading
import time
from functools import partial

import pandas as pd
import pytest
import torch
from conftest import TINY, finish, start_run
from distributed import Client

import birdnb
from birdnb.core import stage
from birdnb.core.clips import converted
from birdnb.core.errors import BirdnbError, SettingError
from birdnb.core.jobs import SUMMARY, list_jobs, trained
from birdnb.core.learner import Learner
from birdnb.core.parallel import cores
from birdnb.core.ranks import on_each_rank
from birdnb.phases.train import lesson
from birdnb.tools.batch import cells
from birdnb.tools.cli import main

SHORT = ["train.window_s=1", "train.parts=1"]


def test_a_batch_shares_its_work_and_outlives_a_failure(data, tmp_path):
    grid = ["--grid", "train.final.learning_rate=0.001,oops,0.002"]
    recipe = tmp_path / "short.ini"
    recipe.write_text("[run]\nsteps = convert, train, train.final\n[train.final]\nstart_from = train\n")
    args = [
        "batch",
        str(data / "train"),
        "--out",
        str(tmp_path / "b"),
        "--recipe",
        str(recipe),
        *grid,
        "--set",
        *TINY,
        *SHORT,
    ]
    assert main([*args, "--jobs", "2"]) == 1
    table = pd.read_csv(tmp_path / "b" / "batch.csv")
    assert table["status"].tolist() == ["done", "failed", "done"] and "cannot be 'oops'" in table["error"][1]
    shared = tmp_path / "b" / "shared"
    assert [len(list(shared.glob(f"{step}/*/*/{SUMMARY}"))) for step in ("train", "train.final")] == [1, 2]
    first, second = (
        next((tmp_path / "b" / name / "work" / "train").glob(f"*/{SUMMARY}")) for name in table["run"][::2]
    )
    assert first.stat().st_mtime_ns == second.stat().st_mtime_ns  # one is a copy of the other
    before = {path: path.stat().st_mtime_ns for path in (tmp_path / "b").rglob("*.safetensors")}
    args[args.index(grid[1])] = "train.final.learning_rate=0.002"
    assert main(args) == 0
    assert {path: path.stat().st_mtime_ns for path in (tmp_path / "b").rglob("*.safetensors")} == before


def test_grid_cells_have_safe_and_distinct_names():
    names = list(cells(['train.backbones=A/b,a_b,"x, y"']))
    assert len({name.lower() for name in names}) == 3 and not any("/" in name for name in names)
    with pytest.raises(SettingError, match="The limit is"):
        cells([f"{key}={','.join(map(str, range(101)))}" for key in ("train.seed", "convert.seed")])


def watched_training(run, job, draft, notes):
    """Train as usual, noting what this rank drew, wrote and ended with."""
    learn, save, seen = Learner.learn, Learner.save_weights, {"audio": [], "writes": 0}

    def spy(learner, batch, rate):
        loss = learn(learner, batch, rate)
        seen["audio"].append(batch[0])
        seen["weights"] = [parameter.detach().clone() for parameter in learner.network.parameters()]
        return loss

    Learner.learn = spy
    Learner.save_weights = lambda *args: seen.update(writes=seen["writes"] + 1) or save(*args)
    stage._train(run, job, lesson(run, job), draft, (1, 1))
    torch.save(seen, notes / f"{os.environ['RANK']}.pt")


def test_two_ranks_draw_apart_end_alike_and_write_once(data, tmp_path):
    run = finish(start_run(tmp_path / "run", data / "train", *SHORT, "run.processes=2", "run.minutes=9"), "train")
    (job,) = list_jobs(run, "train")
    on_each_rank(partial(watched_training, run, job, tmp_path / "draft", tmp_path), 2, "cpu")
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    assert first["audio"][0].shape[0] == 2  # half of the batch
    assert not any(map(torch.equal, first["audio"], second["audio"]))
    assert all(map(torch.equal, first["weights"], second["weights"]))
    assert (first["writes"], second["writes"]) == (1, 0)
    assert (tmp_path / "draft" / "weights.safetensors").read_bytes() == trained(run, job).path.read_bytes()


@pytest.fixture
def cluster(tmp_path):
    def dask(*args):
        options = ["--scheduler-file", tmp_path / "scheduler.json", "--host", "127.0.0.1", "--no-dashboard"]
        args = [sys.executable, "-m", "dask", *args, *options, "--dashboard-address", "127.0.0.1:0"]
        return subprocess.Popen(args, stderr=subprocess.DEVNULL, env=os.environ | {"OMP_WAIT_POLICY": "passive"})

    processes = [dask("scheduler", "--port", "0"), *(dask("worker", "--nthreads", "1", "--no-nanny") for _ in range(2))]
    try:
        with Client(scheduler_file=str(tmp_path / "scheduler.json"), set_as_default=False) as client:
            client.wait_for_workers(2, timeout=120)
            address = client.scheduler.address
        yield address, processes[1:]
    finally:
        for process in processes:
            process.kill()
            process.wait()


def test_a_cluster_gives_the_local_results_though_a_worker_is_killed(data, demo, cluster, tmp_path):
    address, workers = cluster
    expected = birdnb.load(demo / "model").predict(data / "soundscapes", format="scores")
    remote = birdnb.load(demo / "model", scheduler=address).predict(data / "soundscapes", format="scores")
    pd.testing.assert_frame_equal(remote, expected, check_exact=True)

    options = [*SHORT, "train.seeds=2", "train.steps=40", "run.checkpoint_s=0"]
    threads = torch.get_num_threads()
    torch.set_num_threads(cores())  # as a worker has, for the same rounding
    local = finish(start_run(tmp_path / "local", data / "train", *options), "train")
    torch.set_num_threads(threads)
    run = start_run(tmp_path / "remote", data / "train", *options, scheduler=address)
    under_way = []

    def kill_a_worker():
        for _ in range(2400):
            under_way[:] = list(run.folder.glob("work/train/*.draft-*/checkpoint.pt"))
            if under_way:
                return workers[0].kill()
            time.sleep(0.05)
        return None

    (killer := threading.Thread(target=kill_a_worker, daemon=True)).start()
    finish(run, "train")
    killer.join()
    assert under_way and workers[0].poll() is not None
    pd.testing.assert_frame_equal(converted(run, "recordings"), converted(local, "recordings"))
    for job in list_jobs(run, "train"):
        assert json.loads((run.finished(job.name) / SUMMARY).read_text())["steps"] == 40
        assert trained(run, job).path.read_bytes() == trained(local, job).path.read_bytes()


def test_a_scheduler_that_is_not_there_is_named(demo, data, monkeypatch):
    monkeypatch.setattr("birdnb.core.cluster.CONNECT_S", 0.5)
    with pytest.raises(BirdnbError, match=r"Cannot reach a Dask scheduler at tcp://127\.0\.0\.1:1"):
        birdnb.load(demo / "model", scheduler="tcp://127.0.0.1:1").predict(data / "soundscapes")
