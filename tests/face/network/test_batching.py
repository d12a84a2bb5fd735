"""Batched inference on a background thread gives the same results as immediate inference."""

import threading
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from mien.demo import portrait
from mien.face.network.backend import NetworkBackend
from mien.face.network.runtime import BATCH_SIZE, Batcher
from mien.media.frame import Frame
from mien.tracking import tracker


def generate_frames(count):
    luma = cv2.cvtColor(portrait(), cv2.COLOR_RGB2GRAY)
    for index in range(count):
        translated = np.roll(luma, round(20 * np.sin(index / 5)), axis=1)
        yield Frame.from_image(translated, index, index / 30)


@given(st.lists(st.sampled_from([False] * 20 + [True]), max_size=3 * BATCH_SIZE))
def test_each_patch_gets_its_output_at_any_request_time(immediate_flags):
    def run_network(patches, facings):
        return patches + np.real(facings)

    with ThreadPoolExecutor(1) as executor:
        batcher, getters = Batcher(run_network, executor), []
        for index, is_immediate in enumerate(immediate_flags):
            getters.append(batcher.submit_patch(np.array(index), 0.5 + 0j))
            assert not is_immediate or getters[-1]() == index + 0.5
        assert [get_output() - 0.5 for get_output in getters] == list(range(len(getters)))


def test_batched_and_unbatched_tracks_are_equal(monkeypatch):
    batched = tracker.track_faces(generate_frames(80), NetworkBackend())
    monkeypatch.setattr(tracker, "LAG_FRAMES", 0)
    unbatched = tracker.track_faces(generate_frames(80), NetworkBackend())
    assert np.isfinite(batched.openness).all()
    np.testing.assert_allclose(batched.points, unbatched.points, atol=1e-3)
    np.testing.assert_allclose(batched.openness, unbatched.openness, atol=1e-4)
    np.testing.assert_allclose(batched.curve("smile"), unbatched.curve("smile"), atol=1e-4)


def test_thread_exits_when_backend_is_deleted():
    initial_threads, backend = set(threading.enumerate()), NetworkBackend()
    tracker.track_faces(generate_frames(80), backend)
    (thread,) = set(threading.enumerate()) - initial_threads
    del backend
    thread.join(10)
    assert not thread.is_alive()
