// Each person's curves and points, unpacked from the page.

import { FRAME, SLACK, index } from "./facts.js";
import { lastUpTo } from "./numbers.js";

/** Undo `_pack` in packing.py. */
async function unpack(node, columns, step, Values = Float32Array) {
  const text = atob(node.textContent);
  const packed = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) packed[i] = text.charCodeAt(i);
  const stream = new Response(packed).body.pipeThrough(new DecompressionStream("deflate"));
  const bytes = new Uint8Array(await new Response(stream).arrayBuffer());
  const count = bytes.length / 4;
  const values = new Values(count);
  const above = new Int32Array(columns);
  for (let i = 0; i < count; i++) {
    const low = bytes[i] | (bytes[i + count] << 8);
    const zigzag = low | (bytes[i + 2 * count] << 16) | (bytes[i + 3 * count] << 24);
    const whole = (above[i % columns] += (zigzag >>> 1) ^ -(zigzag & 1));
    values[i] = whole === index.unknown ? NaN : whole * step;
  }
  return values;
}

/** One person's curves, with a row for each frame that shows them, and their points. */
export class Track {
  curves = { time: [], starts: [] };
  /** The spans of time in which they were seen. */
  seen = [];
  blocks = new Map();
  #packedBlocks = [];
  #firstRows = [];

  async add(node) {
    const { curve, first } = node.dataset;
    if (curve === "time") this.curves.time = await unpack(node, 1, index.timeStep, Float64Array);
    else if (curve) this.curves[curve] = await unpack(node, 1, index.curveStep);
    else {
      this.#packedBlocks.push(node);
      this.#firstRows.push(Number(first));
    }
  }

  findSeen() {
    const { time, starts } = this.curves;
    for (let row = 0; row < time.length; row++) {
      if (starts[row]) this.seen.push([time[row], time[row]]);
      this.seen[this.seen.length - 1][1] = time[row] + FRAME;
    }
  }

  isSeenDuring(start, end) {
    return this.seen.some(([from, to]) => from - SLACK <= end && start < to - SLACK);
  }

  /** Return the row that is on screen at a time, or -1. */
  rowAt(time) {
    const { time: times, starts } = this.curves;
    const row = lastUpTo(times, time + SLACK);
    const goesOn = row + 1 < times.length && !starts[row + 1];
    return row >= 0 && (goesOn || time < times[row] + FRAME - SLACK) ? row : -1;
  }

  /** Return the value of each curve at a time, by name. */
  getSignals(time) {
    const row = this.rowAt(time);
    const entries = Object.entries(this.curves).map(([name, values]) => [name, values[row]]);
    return Object.fromEntries(entries);
  }

  /** Return x, y, x, y... at a time. If they are still packed, return null and call `ready`. */
  pointsAt(time, ready = () => {}) {
    const row = this.rowAt(time);
    if (row < 0) return null;
    const block = lastUpTo(this.#firstRows, row);
    const width = 2 * index.pointCount;
    for (const held of this.blocks.keys()) if (Math.abs(held - block) > 1) this.blocks.delete(held);
    for (const wanted of [block, block + 1]) {
      if (!this.#packedBlocks[wanted] || this.blocks.has(wanted)) continue;
      this.blocks.set(wanted, null);
      unpack(this.#packedBlocks[wanted], width, index.pointStep).then((values) => {
        this.blocks.set(wanted, values);
        ready();
      });
    }
    const from = (row - this.#firstRows[block]) * width;
    return this.blocks.get(block)?.subarray(from, from + width) ?? null;
  }
}

/** Return each face's track by its id. */
export async function loadTracks(page = document) {
  const tracks = new Map();
  const unpacking = [...page.querySelectorAll("script[data-face]")].map((node) => {
    const faceId = Number(node.dataset.face);
    if (!tracks.has(faceId)) tracks.set(faceId, new Track());
    return tracks.get(faceId).add(node);
  });
  await Promise.all(unpacking);
  tracks.forEach((track) => track.findSeen());
  return tracks;
}
