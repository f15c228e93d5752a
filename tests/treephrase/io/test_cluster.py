"""Experiments on a Dask cluster: a real scheduler and two worker processes on loopback."""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from threading import Timer

import pytest
from distributed import Client

import treephrase
from moses_integration.runtime.io import read_lines
from tests.helpers import PHRASE_TABLE, read_results


@pytest.fixture
def cluster(tmp_path):
    """The scheduler's address, a client, and [scheduler, *workers] processes with their own working directory."""
    directory = tmp_path / "cluster"
    directory.mkdir()
    common_options = "--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"
    common_options += "--scheduler-file", directory / "scheduler.json"
    with ExitStack() as stack:

        def start_process(program, *options):
            command = [sys.executable, "-m", f"distributed.cli.dask_{program}", *common_options, *options]
            process = stack.enter_context(subprocess.Popen(command, cwd=directory))
            stack.callback(process.kill)
            return process

        scheduler = start_process("scheduler", "--port", "0")
        workers = [
            start_process("worker", "--no-nanny", "--nthreads", "1", "--local-directory", directory) for _ in range(2)
        ]
        with Client(scheduler_file=directory / "scheduler.json", set_as_default=False) as client:
            client.wait_for_workers(2, timeout=60)
            yield json.loads((directory / "scheduler.json").read_text())["address"], client, [scheduler, *workers]


def test_cluster_matches_local_results_when_worker_is_killed(cluster, demo, sample, tmp_path, monkeypatch):
    address, client, (_, *workers) = cluster
    pids = client.run(os.getpid)
    killed_workers = []

    class KillingProgress(treephrase.Progress):
        @contextmanager
        def task(self, name, total=None):
            if name == "tree run-1: tune":
                while not (busy_workers := [worker for worker, jobs in client.processing().items() if jobs]):
                    time.sleep(0.01)
                killed_workers.extend(worker for worker in workers if worker.pid == pids[busy_workers[0]])
                killed_workers[0].kill()
            yield lambda units: None

    monkeypatch.setattr("treephrase.treebank.align._PAIRS_PER_SHARD", 100)
    monkeypatch.setattr("moses_integration.runtime.executor._MAX_PARTITION_SIZE", 10_000)
    monkeypatch.setattr("treephrase.experiment.stages.decoding._SENTENCES_PER_JOB", 25)
    monkeypatch.chdir(tmp_path)
    experiment = treephrase.Experiment(*sample, "en", "es", systems=["tree", "strict", "rewrite"])
    results = treephrase.run(experiment, "out", scheduler=address, progress=KillingProgress())
    assert killed_workers[0].wait() < 0
    assert results["systems"] == read_results(demo)["systems"]
    for name in ("treebank/train.jsonl", f"model/{PHRASE_TABLE}", "systems/strict/run-3/test.trace"):
        assert read_lines(tmp_path / "out" / name) == read_lines(demo / name)


def test_run_raises_connection_error_when_scheduler_is_lost(cluster, prepared, tmp_path):
    address, client, (scheduler, *_) = cluster
    client.close()

    class KillingProgress(treephrase.Progress):
        @contextmanager
        def task(self, name, total=None):
            if name == "source: parse":
                Timer(0.3, scheduler.kill).start()
            yield lambda units: None

    with pytest.raises(ConnectionError, match="scheduler was lost"):
        treephrase.run(prepared, tmp_path / "out", scheduler=address, progress=KillingProgress())


def test_local_run_opens_no_socket(prepared, tmp_path, monkeypatch):
    monkeypatch.setattr("socket.socket", None)
    assert treephrase.run(replace(prepared, iterations=0), tmp_path)["systems"][0]["bleu"] > 30
