// Draws a panel of curves.

import { lastUpTo } from "./numbers.js";

const angleRanges = new WeakMap();

/** Angles are drawn over the range that this person uses, and the rest over their usual one. */
export function rangeOf(track, curves) {
  if (curves[0].units !== "degrees") return [curves[0].lowest, curves[0].highest];
  const key = track.curves[curves[0].name];
  if (!angleRanges.has(key)) {
    const stride = Math.ceil(track.curves.time.length / 3000);
    const angles = [];
    for (const values of curves.map(({ name }) => track.curves[name])) {
      for (let row = 0; row < values.length; row += stride) angles.push(values[row]);
    }
    const sorted = Float32Array.from(angles.filter(Number.isFinite)).sort();
    const [low, high] = [0.005, 0.995].map((share) => sorted[Math.floor(share * sorted.length)]);
    angleRanges.set(key, [Math.min(low || 0, -4) - 1, Math.max(high || 0, 4) + 1]);
  }
  return angleRanges.get(key);
}

/** Draw the lowest and the highest value in each pixel, so that hours in view hide no blink. */
export function drawCurve(pen, axis, track, curve, yOf) {
  const { time, starts, [curve.name]: values } = track.curves;
  const first = Math.max(lastUpTo(time, axis.from), 0);
  const last = Math.min(lastUpTo(time, axis.to) + 1, time.length - 1);
  const lineWidth = last - first > 2 * axis.width ? 1 : 1.4;
  Object.assign(pen, { strokeStyle: curve.colour, lineWidth, lineJoin: "bevel" }).beginPath();
  let isJoined = false;
  for (let row = first; row <= last; ) {
    const x = axis.x(time[row]);
    const until = axis.timeAt(Math.floor(x) + 1);
    let [low, high] = [Infinity, -Infinity];
    if (starts[row]) isJoined = false;
    do {
      if (values[row] < low) low = values[row];
      if (values[row] > high) high = values[row];
    } while (++row <= last && time[row] < until);
    if (low <= high) {
      if (isJoined) pen.lineTo(x, yOf(low));
      else pen.moveTo(x, yOf(low));
      pen.lineTo(x, yOf(high));
    }
    isJoined = low <= high;
  }
  pen.stroke();
}
