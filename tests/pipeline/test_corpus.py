"""Batches: directory names, skipping, failed inputs, interruption, and Dask clusters."""

import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import factories

import mien
from mien.core.settings import Settings
from mien.demo.scripts import ScriptedEvent, render_script
from mien.media.writing import write_video
from mien.pipeline.batch import run_batch
from mien.pipeline.directories import assign_directories

CLIP_COUNT = 8
TIMEOUT_SECONDS = 120
COLLIDING_PATH_PATTERN = r"([ab]/){0,3}(v|V|a_v|v_mp4|corpus\.tsv|\.\.)\.(mp4|avi)"


@pytest.fixture(scope="module")
def clip_directory(build_shared_directory, puppet):
    def write_clips(directory):
        script = [ScriptedEvent("nod", 0.6, 1.2, degrees=10, cycles=2)]
        write_video(directory / "0.mp4", render_script(puppet, script, np.arange(45) / 20), 20)
        for index in range(1, CLIP_COUNT):
            shutil.copy(directory / "0.mp4", directory / f"{index}.mp4")

    return build_shared_directory("batch_clips", write_clips)


@pytest.fixture(scope="module")
def serial_run(clip_directory, tmp_path_factory):
    """The output directory of an uninterrupted run with one worker, and its contents."""
    directory = tmp_path_factory.mktemp("serial") / "out"
    corpus = mien.analyze_all(clip_directory, directory, jobs=1)
    assert [outcome.summary.faces[0].counts["nod"] for outcome in corpus.outcomes] == [
        1
    ] * CLIP_COUNT
    assert corpus.table.status.tolist() == ["done", *["duplicate"] * (CLIP_COUNT - 1)]
    return directory, factories.read_directory(directory)


@pytest.fixture
def output_directory(serial_run):
    """The serial run's path, emptied. Results contain links, so equal contents need equal paths."""
    shutil.rmtree(serial_run[0], ignore_errors=True)
    return serial_run[0]


@pytest.fixture
def expected_contents(serial_run):
    return serial_run[1]


def read_labels(directory):
    return pd.read_csv(directory / "events.tsv", sep="\t").trial_type.tolist()


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_equal_stems_get_distinct_directories_within_and_across_runs(tmp_path):
    nod_path = factories.write_openface(tmp_path / "a/v.csv")
    shake_path = factories.write_openface(tmp_path / "b/V.csv", "shake")
    mien.analyze_all([nod_path, shake_path], tmp_path / "batch", jobs=1)
    assert read_labels(tmp_path / "batch/a_v") == ["nod"]
    assert read_labels(tmp_path / "batch/b_V") == ["shake"]
    (outcome,) = mien.analyze_all(nod_path, tmp_path / "batch").outcomes
    assert (outcome.directory, outcome.skipped) == (tmp_path / "batch/a_v", True)
    for source in (nod_path, shake_path, nod_path):
        corpus = mien.analyze_all(source, tmp_path / "separate")
    assert read_labels(tmp_path / "separate/v") == ["nod"]
    assert read_labels(tmp_path / "separate/b_V") == ["shake"]
    assert corpus.table["folder"].tolist() == ["v", "b_V"]


@given(st.sets(st.from_regex(COLLIDING_PATH_PATTERN, fullmatch=True), max_size=10))
def test_assigned_directories_are_unique(tmp_path_factory, names):
    root = tmp_path_factory.getbasetemp() / "nonexistent"
    directories = assign_directories([root / name for name in sorted(names)], root / "out").values()
    directory_names = {directory.name.lower() for directory in directories}
    assert len(directory_names - {"corpus.tsv", ".", ".."}) == len(names)
    assert all(directory.parent == root / "out" for directory in directories)


def test_rerun_skips_only_up_to_date_results(tmp_path):
    source = factories.write_openface(tmp_path / "study/in/v.csv")
    output_directory = tmp_path / "study/out"

    def is_skipped(**options):
        return mien.analyze_all(source, output_directory, **options).outcomes[0].skipped

    skip_flags = [is_skipped(min_score=score) for score in (None, None, 0.4, 0.4, None)]
    assert skip_flags == [False, True, False, True, False]

    factories.write_openface(source, "shake")
    with pytest.warns(mien.MienWarning, match="new recording"):
        assert not is_skipped()
    assert read_labels(output_directory / "v") == ["shake"]

    shutil.rmtree(output_directory / "v_earlier")
    (output_directory / "v/report.html").unlink()
    skip_flags = [is_skipped(exports=exports) for exports in ((), "textgrid", "textgrid")]
    assert skip_flags == [False, False, True]

    events_path = output_directory / "v/events.tsv"
    events_path.write_text(events_path.read_text().replace("shake", "tilt"))
    assert is_skipped()
    corpus = mien.analyze_all(source, output_directory, min_score=0.4)
    assert not corpus.error_messages and not corpus.outcomes[0].skipped

    source = source.parent.rename(tmp_path / "moved") / source.name
    table = mien.analyze_all(source, output_directory).table
    assert table[["folder", "tilt_count"]].values.tolist() == [["v", 1]]


def test_invalid_inputs_are_reported_without_aborting_the_batch(tmp_path, run_cli):
    name = "=<script>'\"%d кивок"
    factories.write_openface(tmp_path / f"deep/er/{name}.csv")
    (tmp_path / "bad.mp4").write_text("not a video")
    (tmp_path / "participants.csv").write_text("id,age\n1,30\n")
    for _ in range(2):  # the second run must not treat the first run's outputs as inputs
        process = run_cli("analyze", ".", "*.mov", "-o", "out", cwd=tmp_path)
        assert process.returncode == 1
        failed_names = [line.split(":")[1] for line in process.stderr.splitlines()]
        assert failed_names == [" *.mov", " bad.mp4"]
        table = pd.read_csv(tmp_path / "out/corpus.tsv", sep="\t", keep_default_na=False)
        rows = table[["folder", "status"]].values.tolist()
        assert rows == [["n/a", "failed"], [f"'{name}", "done"]]
    assert read_labels(tmp_path / "out" / name) == ["nod"]
    corpus = mien.analyze_all(tmp_path / "**/*%d*.csv", tmp_path / "out")
    assert corpus.table.status.tolist() == ["failed", "done"]


def test_analyze_command_imports_no_slow_libraries(clip_directory, tmp_path, run_cli):
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    process = run_cli("analyze", clip_directory / "0.mp4", "-o", tmp_path, env=environment)
    module_names = {line.split("|")[-1].strip() for line in process.stderr.splitlines()}
    assert "mien.visualization.report" in module_names
    assert not module_names & {"pandas", "scipy", "matplotlib", "xlsxwriter"}


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
def test_resumed_batch_equals_uninterrupted_batch(
    clip_directory, output_directory, expected_contents, signal_number
):
    command = [sys.executable, "-m", "mien", "analyze", clip_directory, "-o", output_directory]
    command += ["--jobs", "2"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(signal_number)
        _, stderr = process.communicate()  # returns once the workers have also exited
    assert b"Traceback" not in stderr
    assert process.returncode and not (output_directory / "corpus.tsv").exists()
    (output_directory / "7/.mien-draft-left").mkdir(parents=True, exist_ok=True)
    assert subprocess.run(command, capture_output=True).returncode == 0
    assert factories.read_directory(output_directory) == expected_contents


def test_interrupted_commit_is_not_treated_as_finished(tmp_path, monkeypatch):
    source, original_replace = factories.write_openface(tmp_path / "v.csv"), Path.replace
    mien.analyze_all(source, tmp_path / "out")
    original_contents = factories.read_directory(tmp_path / "out")

    def replace_and_interrupt(path, target):
        original_replace(path, target)
        if path.name == "events.tsv":
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", replace_and_interrupt)
        mien.analyze_all(source, tmp_path / "out", min_score=1)
    mien.analyze_all(source, tmp_path / "out")
    assert factories.read_directory(tmp_path / "out") == original_contents


def test_killed_worker_fails_only_its_job(clip_directory, output_directory):
    existing_children, killed_workers = set(multiprocessing.active_children()), []

    def kill_first_worker(completed, total):
        if not killed_workers:
            worker = (set(multiprocessing.active_children()) - existing_children).pop()
            killed_workers.append(worker)
            os.kill(worker.pid, signal.SIGKILL)

    corpus = run_batch(
        [clip_directory], output_directory, Settings(), worker_count=2, progress=kill_first_worker
    )
    assert len(corpus.failures) == 1 and "died" in corpus.failures[0].error
    assert corpus.table.status.isin(["done", "duplicate"]).sum() == CLIP_COUNT - 1


@pytest.fixture
def cluster():
    """A local Dask scheduler with no workers."""
    from distributed import LocalCluster

    with LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0") as cluster:
        yield cluster


@pytest.fixture
def start_workers(cluster, tmp_path):
    command = [sys.executable, "-m", "distributed.cli.dask_worker", cluster.scheduler_address]
    command += ["--host", "127.0.0.1", "--no-nanny", "--no-dashboard"]
    command += ["--local-directory", tmp_path]

    def start_processes(worker_count, thread_count=1):
        workers, worker_command = [], [*command, f"--nthreads={thread_count}"]
        for _ in range(worker_count):
            worker = subprocess.Popen(worker_command, stderr=subprocess.DEVNULL)
            workers.append(stack.enter_context(worker))
            stack.callback(worker.kill)
        wait_until(lambda: len(cluster.scheduler.workers) == worker_count)
        return workers

    with ExitStack() as stack:
        yield start_processes


def test_cluster_reassigns_the_jobs_of_a_killed_worker(
    clip_directory, output_directory, expected_contents, cluster, start_workers
):
    workers, outcomes = start_workers(2), []

    def kill_first_worker(outcome):
        outcomes.append(outcome)
        workers[0].kill()

    options = {"scheduler": cluster.scheduler_address, "on_outcome": kill_first_worker}
    corpus = run_batch([clip_directory], output_directory, Settings(), **options)
    assert not corpus.error_messages and len(outcomes) == CLIP_COUNT
    assert factories.read_directory(output_directory) == expected_contents


@pytest.mark.parametrize("executor", ["local", "cluster"])
def test_recording_in_several_parts_is_joined(executor, puppet, tmp_path, request):
    sources = [tmp_path / "long.mp4", factories.write_openface(tmp_path / "short.csv")]
    # With a key frame every 250 frames, this has two parts.
    write_video(sources[0], ((index / 15, puppet.portrait) for index in range(420)), 15, fast=True)
    options = {"jobs": 2}
    if executor == "cluster":
        request.getfixturevalue("start_workers")(1, thread_count=2)
        options = {"scheduler": request.getfixturevalue("cluster").scheduler_address}
    corpus = mien.analyze_all(sources, tmp_path / "out", **options)
    assert corpus.table.status.tolist() == ["done", "done"]
    assert mien.load(tmp_path / "out/long").tracks.stretch.tolist() == [0] * 420
    assert not [*tmp_path.glob("out/.mien-parts-*")]


def test_crash_on_a_cluster_fails_only_its_job(tmp_path, cluster, start_workers):
    class CrashingDetector(mien.Detector):
        kinds = ("crash",)

        def find(self, stretch):
            if stretch.pose[:, 1].any():
                os._exit(1)
            return []

    start_workers(1, thread_count=2)
    for name, event_type in zip("abcd", ("shake", "nod", "nod", "nod"), strict=True):
        factories.write_openface(tmp_path / f"in/{name}.csv", event_type)
    options = {"scheduler": cluster.scheduler_address, "detectors": [CrashingDetector()]}
    corpus = mien.analyze_all(tmp_path / "in", tmp_path / "out", **options)
    assert corpus.table.status.tolist() == ["failed", "done", "duplicate", "duplicate"]
    assert "died" in corpus.error_messages[0]


def test_scheduler_without_workers_times_out(clip_directory, tmp_path, cluster, monkeypatch):
    monkeypatch.setattr("mien.pipeline.executors.NO_WORKER_TIMEOUT_SECONDS", 0)
    with pytest.raises(mien.MienError, match="has had no workers"):
        mien.analyze_all(clip_directory, tmp_path, scheduler=cluster.scheduler_address)


def test_lost_scheduler_prints_one_error_line(clip_directory, tmp_path, cluster):
    command = [sys.executable, "-m", "mien", "analyze", clip_directory, "-o", tmp_path]
    command += ["--scheduler", cluster.scheduler_address]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        wait_until(lambda: cluster.scheduler.tasks)
        cluster.close()
        (line,) = process.communicate(timeout=TIMEOUT_SECONDS)[1].splitlines()
    assert process.returncode == 1 and "the scheduler was lost" in line


def test_parquet_export_without_pyarrow_raises(tmp_path, monkeypatch):
    source = factories.write_openface(tmp_path / "v.csv")
    mien.analyze_all(source, tmp_path / "out", exports="parquet")
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    for exports in ("parquet", ()):
        with pytest.raises(mien.MienError, match="needs pyarrow"):
            mien.export(tmp_path / "out/v", exports)
