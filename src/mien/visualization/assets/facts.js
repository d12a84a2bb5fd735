// What page.py wrote into the page about this recording.

import { $ } from "./dom.js";

export const facts = JSON.parse($("facts").textContent);
export const index = JSON.parse($("index").textContent);
export const recording = facts.recording;

/** The seconds that a frame lasts, and the time at which the last one ends. */
export const FRAME = (recording.end - recording.start) / (recording.frames - 1) || 1 / 30;
export const END = recording.end + FRAME;
/** Times are rounded to the millisecond, and must not fall short of their own frame. */
export const SLACK = 0.002;
