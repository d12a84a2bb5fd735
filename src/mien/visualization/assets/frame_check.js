// Verifies that a browser seeks in a video, and then shows the frame that mien decodes.
//
// The pixels are compared, because Firefox reports the requested time as the frame's `mediaTime`.

/** @typedef {{ time: number, frames: number[][] }} Probe The middle frame is at `time`. */

const SEEK_TIMEOUT_MILLISECONDS = 15_000;
const PAINT_TIMEOUT_MILLISECONDS = 500;
const SEEK_OFFSET_SECONDS = 0.002;
const GRID_SIZE = 32; // `PROBE_SIZE` in media.py
const CELL_SIZE = 16;
/** A neighbor with less than this fraction of the expected frame's squared error is on screen. */
const MAX_ERROR_RATIO = 0.6;
/** A squared error above this fraction of the image's variance is an unrelated frame. */
const MAX_UNEXPLAINED_FRACTION = 0.25;
/** Squared gray levels that rounding explains. */
const NOISE_VARIANCE = 0.05;

/**
 * Resolve to whether a seek to `time` completes before the timeout.
 * @param {HTMLVideoElement} video
 * @param {number} time
 * @returns {Promise<boolean>}
 */
export function seekVideo(video, time) {
  return new Promise((resolve) => {
    setTimeout(resolve, SEEK_TIMEOUT_MILLISECONDS, false);
    video.addEventListener("seeked", () => resolve(true), { once: true });
    video.currentTime = time;
  });
}

/** @param {HTMLVideoElement} video */
function readLuma(video) {
  const side = GRID_SIZE * CELL_SIZE;
  const context = new OffscreenCanvas(side, side).getContext("2d", { willReadFrequently: true });
  if (!context) throw new Error("this browser has no 2D canvas");
  context.drawImage(video, 0, 0, side, side);
  const { data } = context.getImageData(0, 0, side, side);
  const luma = new Array(GRID_SIZE ** 2).fill(0);
  for (let pixel = 0; pixel < side ** 2; pixel++) {
    const row = Math.floor(pixel / side / CELL_SIZE);
    const column = Math.floor((pixel % side) / CELL_SIZE);
    const value =
      0.299 * data[4 * pixel] + 0.587 * data[4 * pixel + 1] + 0.114 * data[4 * pixel + 2];
    luma[row * GRID_SIZE + column] += value / CELL_SIZE ** 2;
  }
  return luma;
}

/** @param {number[]} values */
function computeVariance(values) {
  const mean = values.reduce((sum, value) => sum + value, 0) / values.length;
  return values.reduce((sum, value) => sum + (value - mean) ** 2, 0) / values.length;
}

/**
 * Return whether `image` may be the middle one of `frames`. A brightness offset is ignored.
 * @param {number[]} image
 * @param {number[][]} frames
 */
export function matchesMiddleFrame(image, frames) {
  const errors = frames.map(
    (frame) => computeVariance(frame.map((value, index) => value - image[index])) + NOISE_VARIANCE,
  );
  const middle = frames.length >> 1;
  const maxError = MAX_UNEXPLAINED_FRACTION * computeVariance(frames[middle]) + 1;
  return errors[middle] <= maxError && Math.min(...errors) >= MAX_ERROR_RATIO * errors[middle];
}

/**
 * Resolve to whether `video` passes every probe. `origin` is the video's time at mien's time 0.
 * @param {HTMLVideoElement} video
 * @param {number} origin
 * @param {Probe[]} probes
 */
export async function verifyFrames(video, origin, probes) {
  for (const { time, frames } of probes) {
    if (!(await seekVideo(video, origin + time + SEEK_OFFSET_SECONDS))) return false;
    if (matchesMiddleFrame(readLuma(video), frames)) continue;
    // `seeked` can precede the new frame.
    await new Promise((resolve) => setTimeout(resolve, PAINT_TIMEOUT_MILLISECONDS));
    if (!matchesMiddleFrame(readLuma(video), frames)) return false;
  }
  return true;
}
