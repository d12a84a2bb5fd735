// Verifies that a file that the user selected is the report's recording.

/**
 * @typedef {object} VideoIdentity
 * @property {string | null} digest
 * @property {number | null} byteCount The input's size when it was analysed. It may have grown.
 * @property {boolean} isOnPlayerClock
 * @property {string} copyComment In the metadata of mien's converted copy, at the end of the file.
 */

const CHUNK_COUNT = 256;
const CHUNK_BYTES = 1 << 18;
const TRAILER_BYTES = 4096;

/**
 * As `compute_fingerprint` in storage/directory.py. `step` has the odd denominator 255, so no
 * offset is a tie, which the two languages would round differently.
 * @param {Blob} file
 */
async function computeFingerprint(file) {
  const step = Math.max((file.size - CHUNK_BYTES) / (CHUNK_COUNT - 1), CHUNK_BYTES);
  const offsets = Array.from({ length: CHUNK_COUNT }, (_, index) => Math.round(index * step));
  const chunks = offsets.map((offset) => file.slice(offset, offset + CHUNK_BYTES));
  const content = await new Blob([String(file.size), ...chunks]).arrayBuffer();
  return new Uint8Array(await crypto.subtle.digest("SHA-256", content)).toHex();
}

/**
 * @param {File} file
 * @param {VideoIdentity} identity
 */
export async function isConvertedCopy(file, { copyComment }) {
  return (await file.slice(-TRAILER_BYTES).text()).includes(copyComment);
}

/**
 * Resolve to the reason why `file` cannot be played as the original video, or to null.
 * @param {File} file
 * @param {VideoIdentity} identity
 */
export async function findVideoProblem(file, { digest, byteCount, isOnPlayerClock }) {
  const advice = "select the file that mien export RESULTS --to playable writes";
  if ((await computeFingerprint(file.slice(0, byteCount ?? file.size))) !== digest) {
    return `${file.name} is not the video that was analysed. Select that one, or ${advice}.`;
  }
  return isOnPlayerClock ? null : `${file.name} was analysed at another frame rate, so ${advice}.`;
}
