// A coder's progress through a study's sample.

import { clockText } from "./numbers.js";

/** @typedef {{ recording: string, total: number, remaining: number, seconds: number }} Progress */

/** @param {Progress[]} rows One for each recording. */
export function describeSample(rows) {
  const sumColumn = (/** @type {"total" | "remaining" | "seconds"} */ name) =>
    rows.reduce((sum, row) => sum + row[name], 0);
  const [total, remaining] = [sumColumn("total"), sumColumn("remaining")];
  const counts = `Sample: ${total - remaining} of ${total} checked`;
  return remaining ? `${counts} · ${clockText(sumColumn("seconds"), 0)} left` : `${counts} · done`;
}
