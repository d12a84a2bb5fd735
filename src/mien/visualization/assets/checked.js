// Set operations on checked intervals.

import { clockText } from "./numbers.js";

/** @typedef {[start: number, end: number, faceId: number | null]} Interval Null is every face. */
/** @typedef {[start: number, end: number]} Span */

/** @param {(Interval | Span)[]} intervals */
function mergeSpans(intervals) {
  /** @type {Span[]} */
  const spans = [];
  for (const [start, end] of intervals.toSorted((a, b) => a[0] - b[0])) {
    const last = spans.at(-1);
    if (last && start <= last[1]) last[1] = Math.max(last[1], end);
    else spans.push([start, end]);
  }
  return spans;
}

/**
 * @param {Span[]} first
 * @param {Span[]} second
 */
function intersectSpans(first, second) {
  /** @type {Span[]} */
  const spans = [];
  for (let i = 0, j = 0; i < first.length && j < second.length;) {
    const start = Math.max(first[i][0], second[j][0]);
    const end = Math.min(first[i][1], second[j][1]);
    if (start < end) spans.push([start, end]);
    if (first[i][1] === end) i++;
    else j++;
  }
  return spans;
}

/**
 * Return the spans that are checked for every one of `faceIds`, sorted and merged.
 * @param {Interval[]} checked
 * @param {number[]} faceIds
 */
export function intersectChecked(checked, faceIds) {
  return (faceIds.length ? faceIds : [null])
    .map((faceId) => mergeSpans(checked.filter(([, , id]) => id === null || id === faceId)))
    .reduce(intersectSpans);
}

/**
 * @param {Interval[]} checked
 * @param {number[]} faceIds
 * @param {number} start
 * @param {number} end
 */
export function isChecked(checked, faceIds, start, end) {
  return intersectChecked(checked, faceIds).some((span) => span[0] <= start && end <= span[1]);
}

/**
 * Describe the time that is checked for all of `faceIds`, and the time for only some of them.
 * @param {Interval[]} checked
 * @param {number[]} faceIds
 */
export function describeChecked(checked, faceIds) {
  const sumSeconds = (/** @type {Span[]} */ spans) =>
    spans.reduce((sum, [start, end]) => sum + end - start, 0);
  const fullSeconds = sumSeconds(intersectChecked(checked, faceIds));
  const relevant = checked.filter(([, , id]) => id === null || faceIds.includes(id));
  const partialSeconds = sumSeconds(mergeSpans(relevant)) - fullSeconds;
  return [
    ...(fullSeconds ? [`${clockText(fullSeconds, 0)} fully checked`] : []),
    ...(partialSeconds > 0.001 ? [`${clockText(partialSeconds, 0)} checked for some people`] : []),
  ];
}
