// Leads the coder through the study's sample, one interval after another.

import { isChecked } from "./checked.js";
import { $, element, notice, sentence } from "./dom.js";
import { clockText } from "./numbers.js";
import { describeSample } from "./sample_progress.js";
import { address, ask } from "./server.js";

/** @import { Progress } from "./sample_progress.js" */
/** @typedef {{ start: number, end: number, faceId: number }} SampledInterval */

const HASH = "#sample"; // in a page's address, opens its first unchecked interval
const MARGIN_SECONDS = 1;
const END_TOLERANCE_SECONDS = 0.3;

export class SampleGuide {
  /** @type {Progress[] | null} Of the study. Only the other recordings' rows are read. */
  #rows = null;
  #hasReachedEnd = false;
  #hasVideo = false;
  /** Whether to open another recording once this one's edits are saved. */
  #isLeaving = false;
  #progressText = element("span", { id: "sample-progress" });
  #intervalText = element("span", { id: "sample-interval", className: "quiet clipped spring" });

  /**
   * @param {any} viewer
   * @param {any} store
   */
  constructor(viewer, store) {
    this.viewer = viewer;
    this.store = store;
    const tools = element("span", { id: "sample-tools", className: "tools" });
    $("sample").append(this.#progressText, this.#intervalText, tools);
  }

  async start() {
    const first = this.#listRemaining()[0];
    if (location.hash === HASH && first) this.#open(first);
    await this.#fetchProgress();
  }

  listCommands() {
    const shared = { place: "sample-tools", showsKey: true };
    return [
      {
        ...shared,
        id: "sample-replay",
        label: "Replay",
        keys: ["shift enter"],
        about: "Play the sampled interval again",
        isEnabled: () => Boolean(this.viewer.sampleInterval),
        run: () => this.#play(),
      },
      {
        ...shared,
        id: "sample-next",
        label: () => (this.viewer.sampleInterval ? "Skip" : "Next interval"),
        keys: ["shift arrowdown"],
        about: "Go to the next unchecked interval of the sample",
        isEnabled: () => this.#listProgress().some((row) => row.remaining),
        run: () => this.#advance(),
      },
    ];
  }

  recordPlayhead() {
    const { sampleInterval, player } = this.viewer;
    const isVideoNew = player.hasVideo && !this.#hasVideo;
    this.#hasVideo = player.hasVideo;
    if (!sampleInterval) return;
    if (isVideoNew) {
      this.#hasReachedEnd = false; // only the landmarks have played
      this.#play();
    }
    this.#hasReachedEnd ||= player.time >= sampleInterval.end - END_TOLERANCE_SECONDS;
  }

  /** Mark the open interval as checked, and open the next. */
  markChecked() {
    const { start, end, faceId } = this.viewer.sampleInterval;
    if (!this.#hasReachedEnd) {
      notice("sample", "Play the interval to its end first, to see any missed event (⇧Enter).");
      return;
    }
    this.store.edit({ action: "check", start, end, face_id: faceId, checked: true });
    this.#advance();
  }

  draw() {
    const { viewer } = this;
    const [rows, interval] = [this.#listProgress(), viewer.sampleInterval];
    if (interval && interval.faceId !== viewer.filterId) viewer.sampleInterval = null;
    $("sample").hidden = !rows.some((row) => row.total);
    this.#progressText.textContent = this.#rows ? describeSample(rows) : "Sample";
    this.#intervalText.textContent = viewer.sampleInterval ? this.#describe(interval) : "";
    if (this.#isLeaving && this.#rows && !this.store.waiting.length) this.#leave(rows);
  }

  /** @param {SampledInterval} interval */
  #describe({ start, end, faceId }) {
    const times = `${clockText(start, 0)} to ${clockText(end, 0)}`;
    return `${this.viewer.name(faceId)}, ${times}. Correct the events, then press C.`;
  }

  async #fetchProgress() {
    try {
      this.#rows = await ask(address("sample"));
      this.viewer.draw();
    } catch (error) {
      notice("sample", sentence(/** @type {Error} */ (error).message));
    }
  }

  #listRemaining() {
    /** @type {[number, number, number][]} */
    const sample = this.viewer.sample;
    return sample
      .filter(([start, end, faceId]) => !isChecked(this.viewer.checked, [faceId], start, end))
      .map(([start, end, faceId]) => ({ start, end, faceId }));
  }

  /** @returns {Progress[]} This recording's row is first. */
  #listProgress() {
    const [recording, remaining] = [this.store.name, this.#listRemaining()];
    const seconds = remaining.reduce((sum, { start, end }) => sum + end - start, 0);
    const total = this.viewer.sample.length;
    const rows = this.#rows ?? [];
    const index = rows.findIndex((row) => row.recording === recording);
    const otherRows = [...rows.slice(index + 1), ...rows.slice(0, Math.max(index, 0))];
    return [{ recording, total, remaining: remaining.length, seconds }, ...otherRows];
  }

  /** Open the next unchecked interval: here, in the following recordings, or a skipped one. */
  #advance() {
    const [current, remaining] = [this.viewer.sampleInterval, this.#listRemaining()];
    const next = remaining.find(
      ({ start, faceId }) => !current || (faceId - current.faceId || start - current.start) > 0,
    );
    const hasOthers = this.#listProgress().some((row, index) => index > 0 && row.remaining);
    const interval = next ?? (hasOthers ? undefined : remaining[0]);
    if (interval) return this.#open(interval);
    this.#isLeaving = true;
    this.viewer.sampleInterval = null;
    this.viewer.player.pause();
    this.viewer.draw();
  }

  /** @param {Progress[]} rows */
  #leave(rows) {
    const recording = rows.slice(1).find((row) => row.remaining)?.recording;
    this.#isLeaving = false;
    if (recording) location.assign(address("recording", { recording }) + HASH);
  }

  /** @param {SampledInterval} interval */
  #open(interval) {
    const { viewer } = this;
    notice("sample");
    this.#isLeaving = false;
    viewer.range = viewer.selectedKey = null;
    $("order").value = "time";
    $("filter").value = "";
    viewer.filterBy(interval.faceId);
    viewer.player.show(interval.start);
    viewer.sampleInterval = interval;
    this.#hasReachedEnd = false;
    this.#play();
    viewer.draw();
  }

  #play() {
    const { timeline, player, sampleInterval } = this.viewer;
    const { start, end } = sampleInterval;
    timeline.axis.show(start - MARGIN_SECONDS, end - start + 2 * MARGIN_SECONDS);
    timeline.redraw();
    player.seek(start);
    player.play(end);
  }
}
