"""Worker processes, and how a job asks for more of them.

A process pool loses every running job when one process dies, and cannot tell which job caused it.
Each core therefore has a pool of one process.
"""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

# Workers are single-threaded, because every core has one.
WORKER_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "OPENCV_FOR_THREADS_NUM": "1"}

# A helper does some of a job's work in another process. The job is correct whether its helpers run,
# fail or never start.
type Helper = Callable[[], None]
type HelperRequester = Callable[[Helper, int], None]  # the second argument is the useful count
type Message = float | list[Helper]  # to the parent: a job's completed fraction, or helpers to run

_parent_connection: Connection  # set only in a worker process


class Parallelism(NamedTuple):
    """The means by which one job uses several processes."""

    directory: Path  # for checkpoints; it need not exist
    request_helpers: HelperRequester


class Worker:
    """A pool of one process, which sends messages through a pipe and exits when it closes."""

    def __init__(self) -> None:
        from multiprocessing import Pipe

        from loky import ProcessPoolExecutor

        self._connection, self._child_connection = Pipe()
        self.pool = ProcessPoolExecutor(
            1, initializer=_init_worker, initargs=(self._child_connection,), env=WORKER_ENVIRONMENT
        )

    def read_messages(self) -> Iterator[Message]:
        """Yield the messages that the process has sent since the last call."""
        while self._connection.poll():
            yield self._connection.recv()

    def close(self) -> None:
        """End the process, even if it is busy."""
        self._connection.close()  # skips interpreter shutdown, which takes longer than a short clip
        self.pool.shutdown()
        self._child_connection.close()


def get_worker_count(requested_count: int | None) -> int:
    """Return `requested_count`, or for None the number of cores that this process may use."""
    return requested_count or os.process_cpu_count() or 1


@contextmanager
def provide_helpers(worker_count: int | None) -> Iterator[HelperRequester]:
    """Let a job in this process use up to `worker_count` processes, including this one."""

    def start_helpers(helper: Helper, count: int) -> None:
        from multiprocessing import current_process, parent_process

        # A daemon may not have children, and the workers of a caller's pool already fill the cores.
        if current_process().daemon or (worker_count is None and parent_process()):
            return
        for _ in range(min(count, get_worker_count(worker_count) - 1)):
            worker = Worker()
            stack.callback(worker.close)
            worker.pool.submit(helper)

    with ExitStack() as stack:
        yield start_helpers


def send_message(message: Message) -> None:
    """Send `message` from a worker process to `Worker.read_messages`."""
    _parent_connection.send(message)


def _init_worker(parent_connection: Connection) -> None:
    global _parent_connection
    _parent_connection = parent_connection
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent process handles Ctrl-C
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """Exit when the parent's connection closes, so that a killed batch leaves no orphan process."""
    with suppress(EOFError, OSError):
        _parent_connection.recv()
    os._exit(1)
