// Small sums on numbers and times.

export function clamp(value, low, high) {
  return Math.min(Math.max(value, low), high);
}

/** Spell seconds as 1:02.50, or 1:01:02.50. */
export function clockText(seconds, decimals = 2) {
  const rounded = Number(Math.max(seconds, 0).toFixed(decimals));
  const hours = Math.floor(rounded / 3600);
  const minutes = Math.floor(rounded / 60) % 60;
  const rest = (rounded % 60).toFixed(decimals).padStart(decimals ? decimals + 3 : 2, "0");
  return hours ? `${hours}:${String(minutes).padStart(2, "0")}:${rest}` : `${minutes}:${rest}`;
}

/** Return the index of the last of the sorted values that is no more than `value`, or -1. */
export function lastUpTo(values, value) {
  let [low, high] = [0, values.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (values[middle] <= value) low = middle + 1;
    else high = middle;
  }
  return low - 1;
}

/** Return the box around points given as x, y, x, y and so on. */
export function boxOf(points) {
  const xs = points.filter((_, index) => index % 2 === 0);
  const ys = points.filter((_, index) => index % 2 === 1);
  const [left, right] = [Math.min(...xs), Math.max(...xs)];
  const [top, bottom] = [Math.min(...ys), Math.max(...ys)];
  const size = Math.max(right - left, bottom - top);
  return { left, right, top, bottom, size, x: (left + right) / 2, y: (top + bottom) / 2 };
}

/** Return the item after `current` in a list that wraps round. */
export function nextOf(items, current) {
  return items[(items.indexOf(current) + 1) % items.length];
}
