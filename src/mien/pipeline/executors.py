"""Run jobs in local worker processes or on a Dask cluster.

A job is one recording. It may request helpers, which run on workers that no job needs. Dask workers
must see the inputs and the output under the same paths as the client.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, CancelledError, Future, wait
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from multiprocessing import current_process
from pathlib import Path
from typing import Any

from mien.core.errors import MienError
from mien.io.files import make_absolute
from mien.pipeline.jobs import Job, Outcome, get_cached_outcome, run_job
from mien.pipeline.workers import Helper, Worker, get_worker_count, provide_helpers, send_message
from mien.storage.directory import compute_fingerprint, get_stage_keys
from mien.storage.manifest import remove_abandoned_transactions, remove_if_empty

POLL_INTERVAL_SECONDS = 0.1
CONNECT_TIMEOUT_SECONDS = 10
NO_WORKER_TIMEOUT_SECONDS = 120
HELPER_PRIORITY = -(10**9)  # on Dask: below that of every job

type OutcomeCallback = Callable[[Job, Outcome], None]

_thread_state = threading.local()


def run_locally(
    jobs: list[Job],
    worker_count: int | None,
    on_progress: Callable[[Job, float], None],
    on_outcome: OutcomeCallback,
) -> None:
    """Start `jobs` in order. With one job or a `worker_count` of 1, they run in this process."""
    if len(jobs) == 1 or worker_count == 1:
        for job in jobs:
            with provide_helpers(worker_count) as request_helpers:
                outcome = run_job(job, partial(on_progress, job), request_helpers)
            on_outcome(job, outcome)
        return
    queue = deque(jobs)
    helpers: dict[Path, list[Helper]] = {}  # those not yet started, by the source of a running job
    running: dict[Future[Any], tuple[Worker, Job | Helper]] = {}
    idle_workers: list[Worker] = []
    unfinished_count, max_running_count = len(jobs), get_worker_count(worker_count)
    with ExitStack() as stack:
        stack.callback(lambda: _remove_partial_outputs(*(task for _, task in running.values())))
        while unfinished_count:
            while (queue or any(helpers.values())) and len(running) < max_running_count:
                if not idle_workers:
                    idle_workers.append(Worker())
                    stack.callback(idle_workers[0].close)
                worker = idle_workers.pop()
                task = queue.popleft() if queue else max(helpers.values(), key=len).pop()
                try:
                    running[worker.pool.submit(_run_in_worker, task)] = worker, task
                except BrokenExecutor:  # the worker died between two tasks
                    if isinstance(task, Job):
                        queue.appendleft(task)
            done_futures, _ = wait(running, POLL_INTERVAL_SECONDS, FIRST_COMPLETED)
            for worker, task in running.values():
                if isinstance(task, Job):
                    for message in worker.read_messages():
                        if isinstance(message, list):
                            helpers[task.source] = message
                        else:
                            on_progress(task, message)
            for future in done_futures:
                worker, task = running.pop(future)
                if isinstance(task, Job):
                    on_outcome(task, _get_local_outcome(future, task))
                    helpers.pop(task.source, None)
                    unfinished_count -= 1
                if not isinstance(future.exception(), BrokenExecutor):
                    idle_workers.append(worker)


def _get_local_outcome(future: Future[Outcome], job: Job) -> Outcome:
    try:
        return future.result()
    except BrokenExecutor:
        _remove_partial_outputs(job)
        return job.make_failure("its worker process died, possibly out of memory")
    except Exception as error:
        return job.make_failure(f"cannot be sent to a worker process ({error}); use --jobs 1")


def _remove_partial_outputs(*tasks: Job | Helper) -> None:
    for job in (task for task in tasks if isinstance(task, Job)):
        with suppress(MienError):
            remove_abandoned_transactions(job.directory)
        remove_if_empty(job.directory)


def _run_in_worker(task: Job | Helper) -> Outcome | None:
    if not isinstance(task, Job):
        return task()
    return run_job(task, send_message, lambda helper, count: send_message([helper] * count))


def run_on_cluster(jobs: list[Job], address: str, on_outcome: OutcomeCallback) -> None:
    """Run `jobs` on the Dask scheduler at `address`, which reassigns those of a dead worker."""
    try:
        from distributed import Client
        from distributed.comm import get_address_host
    except ImportError as error:
        raise MienError("--scheduler needs Dask: install mien with its cluster extra") from error
    with _silence_dask_loggers():
        try:
            get_address_host(address)  # a client with a malformed address takes a minute to close
            client = Client(address, set_as_default=False, timeout=CONNECT_TIMEOUT_SECONDS)
        except (OSError, ValueError) as error:
            raise MienError(f"{address}: cannot connect to a Dask scheduler ({error})") from error
        try:
            with client:
                _submit_and_wait(client, jobs, address, on_outcome)
        except (CancelledError, OSError) as error:
            message = "the scheduler was lost; run the command again to resume"
            raise MienError(f"{address}: {message}") from error


def _submit_and_wait(
    client: Any, jobs: list[Job], address: str, on_outcome: OutcomeCallback
) -> None:
    submit_job = partial(client.submit, _run_job_on_cluster, pure=False)
    futures = {
        submit_job(_make_paths_absolute(job), get_stage_keys(), priority=-index): job
        for index, job in enumerate(jobs)
    }
    last_check_time = last_worker_time = time.monotonic()
    while futures:
        for future in [future for future in futures if future.done()]:
            job = futures.pop(future)
            outcome = _get_cluster_outcome(future, job)
            future.release()  # otherwise Dask reruns the job if its worker dies later
            on_outcome(job, outcome)
        time.sleep(POLL_INTERVAL_SECONDS)
        if client.status != "running":
            raise CancelledError
        if (now := time.monotonic()) - last_check_time > 1:
            last_check_time = now
            if client.nthreads():
                last_worker_time = now
            if now - last_worker_time > NO_WORKER_TIMEOUT_SECONDS:
                message = f"the scheduler has had no workers for {NO_WORKER_TIMEOUT_SECONDS} s"
                raise MienError(f"{address}: {message}; start some, and run the command again")


def _get_cluster_outcome(future: Any, job: Job) -> Outcome:
    from distributed import KilledWorker

    try:
        return future.result()
    except KilledWorker:
        return job.make_failure("every worker that ran it died, possibly out of memory")
    except CancelledError:
        raise
    except Exception as error:
        return job.make_failure(f"failed on the worker ({type(error).__name__}: {error})")


@contextmanager
def _silence_dask_loggers() -> Iterator[None]:
    """Suppress Dask's tracebacks for the errors that `run_on_cluster` reports itself."""
    loggers = map(logging.getLogger, ("distributed", "distributed.client", "tornado"))
    with ExitStack() as stack:
        for logger in loggers:
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL + 1)
        yield


def _make_paths_absolute(job: Job) -> Job:
    paths = {name: getattr(job.settings, name) for name in ("model", "coder")}
    paths = {name: str(make_absolute(Path(path))) for name, path in paths.items() if path}
    settings = replace(job.settings, **paths)
    source, directory = make_absolute(job.source), job.directory.resolve()
    return replace(job, settings=settings, source=source, directory=directory)


def _run_job_on_cluster(job: Job, client_stage_keys: dict[str, str]) -> Outcome:
    if client_stage_keys != get_stage_keys():
        return job.make_failure("the worker and the client have different versions of mien")
    # Dask repeats a job whose worker died just after finishing it.
    if outcome := get_cached_outcome(job, compute_fingerprint):
        return outcome
    future = _run_in_subprocess(job)
    return _get_local_outcome(future, job) if future else job.make_failure("cannot start a process")


def _run_helper_on_cluster(helper: Helper) -> None:
    _run_in_subprocess(helper)


def _run_in_subprocess(task: Job | Helper) -> Future[Any] | None:
    """Return the finished future of `task`. Dask would blame a crash on all of a worker's tasks."""
    from distributed import fire_and_forget, get_client

    # A daemon, such as a Dask worker, may not have child processes. Ours exit with their parent.
    current_process().daemon = False
    for _ in range(2):
        if not hasattr(_thread_state, "worker"):
            _thread_state.worker = Worker()
        try:
            future = _thread_state.worker.pool.submit(_run_in_worker, task)
        except BrokenExecutor:  # the previous task killed the process
            _thread_state.worker.close()
            del _thread_state.worker
            continue
        is_done = False
        while not is_done:
            is_done = bool(wait([future], POLL_INTERVAL_SECONDS).done)
            for message in _thread_state.worker.read_messages():
                for helper in message if isinstance(message, list) else ():
                    options = {"pure": False, "priority": HELPER_PRIORITY}
                    fire_and_forget(get_client().submit(_run_helper_on_cluster, helper, **options))
        return future
    return None
