// The clock. It follows the video, and with no video to show it runs by itself.

import { $ } from "./dom.js";
import { END, FRAME, SLACK, recording } from "./facts.js";
import { endOf } from "./events.js";
import { seekVideo } from "./frame_check.js";
import { clamp } from "./numbers.js";

const LEAD_IN = 0.4;
const LEAD_OUT = 0.3;

export class Player {
  video = $("video");
  time = recording.start;
  playing = false;
  hasVideo = false;
  /** Resolves to whether the video at an address shows the right frames. It may seek. */
  verifySource = (_address, origin) => seekVideo(this.video, origin + 0.7 * recording.end);
  #loadCount = 0;
  #speed = 1;
  #stopAt = END;
  #origin = 0;
  #sources = [];
  #request = 0;

  /** `onChange` hears of every new time, and `onUnplayable` that no source could be played. */
  constructor(tracks, onChange, onUnplayable) {
    Object.assign(this, { tracks, onChange, onUnplayable });
    this.video.onerror = () => this.#tryNext();
    this.video.onloadeddata = () => this.video.videoWidth || this.#tryNext(); // only sound plays
    this.video.onseeked = () => onChange();
  }

  /** Show the first of these addresses that the browser can play. */
  open(sources) {
    this.#sources = [...sources];
    this.#tryNext();
  }

  #tryNext() {
    this.hasVideo = false;
    this.#loadCount++;
    this.video.style.opacity = 0; // until it is verified
    this.video.hidden = !this.#sources.length;
    if (this.video.hidden) return this.onUnplayable(this.video.error);
    this.video.src = this.#sources.shift();
    this.video.cancelVideoFrameCallback(this.firstFrame);
    this.firstFrame = this.video.requestVideoFrameCallback((_, frame) => this.#begin(frame));
  }

  /** A browser's clock may start where the file's stamps do, so it is set by the first frame. */
  async #begin({ mediaTime }) {
    const loadCount = this.#loadCount;
    this.#origin = this.isCopy ? 0 : mediaTime - recording.start;
    const isVerified = await this.verifySource(this.video.src, this.#origin);
    if (loadCount !== this.#loadCount) return;
    if (!isVerified) return this.#tryNext();
    this.video.style.opacity = 1;
    this.hasVideo = true;
    $("unplayable").hidden = true;
    this.seek(this.time);
    if (this.playing) this.play(this.#stopAt);
  }

  /** Whether the video is mien's converted copy, which is on the result's clock. */
  get isCopy() {
    return /&location=|\/playable\.mp4$|#copy$/.test(this.video.src);
  }

  set speed(speed) {
    this.video.playbackRate = this.#speed = speed;
  }

  seek(time) {
    this.time = clamp(time, 0, recording.end);
    if (this.hasVideo) this.video.currentTime = this.#origin + this.time + SLACK;
    this.onChange();
  }

  /** Stop at a time. */
  show(time) {
    this.pause();
    this.seek(time);
  }

  /** Go to the next or the previous frame, by the frames' own times where a face gives them. */
  step(direction) {
    const track = [...this.tracks.values()].find((one) => one.rowAt(this.time) >= 0);
    const row = track?.rowAt(this.time);
    const isUnbroken = track?.curves.starts[Math.max(row, row + direction)] === 0;
    this.show(isUnbroken ? track.curves.time[row + direction] : this.time + direction * FRAME);
  }

  toggle() {
    if (this.playing) return this.pause();
    if (this.time >= recording.end - FRAME / 2) this.seek(0);
    this.play();
  }

  playEvent(event) {
    this.seek(event.onset - LEAD_IN);
    this.play(endOf(event) + LEAD_OUT);
  }

  play(stopAt = END) {
    this.#stopAt = Math.min(stopAt, END);
    this.video.playbackRate = this.#speed;
    // A pause that comes first cancels it. A browser may also forbid it until the first key.
    const onFailure = ({ name }) => name === "NotAllowedError" && this.pause();
    if (this.hasVideo) this.video.play().catch(onFailure);
    if (this.playing) return;
    this.playing = true;
    this.#tickAfter(performance.now());
  }

  pause() {
    this.playing = false;
    cancelAnimationFrame(this.#request);
    this.video.pause();
    this.onChange();
  }

  #tickAfter(before) {
    this.#request = requestAnimationFrame(() => {
      const now = performance.now();
      const ownTime = this.time + ((now - before) / 1000) * this.#speed;
      const time = this.hasVideo ? this.video.currentTime - this.#origin : ownTime;
      this.time = clamp(time, 0, recording.end);
      if (time >= this.#stopAt || (this.hasVideo && this.video.ended)) return this.pause();
      this.#tickAfter(now);
      this.onChange();
    });
  }
}
