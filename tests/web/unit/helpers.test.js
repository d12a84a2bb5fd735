import assert from "node:assert/strict";
import { test } from "node:test";
import { importModule } from "./environment.js";

test("a key has its command on each layout", async () => {
  const { resolveKey } = await importModule("keyboard.js");
  const expectedKeys = {
    "- Digit6": "-", // French
    "é Digit2": "2",
    "a KeyQ": "a",
    "+ Digit1": "+", // Czech, Swiss
    "= Digit0": "=", // German
    "! Digit1": "1",
    "Ф KeyA": "a", // Russian
    "ю Period": ".",
    "à KeyZ": "à", // Bépo
    "ArrowUp ArrowUp": "arrowup",
  };
  for (const [press, expected] of Object.entries(expectedKeys)) {
    const [key, code] = press.split(" ");
    assert.equal(resolveKey({ key, code }), expected, press);
  }
});

test("time is fully checked only if it is checked for everyone", async () => {
  const { describeChecked } = await importModule("checked.js");
  const checked = [
    [0, 2, null],
    [2, 9, 0],
    [5, 6, 1],
  ];
  assert.deepEqual(describeChecked(checked, [0]), ["0:09 fully checked"]);
  const expected = ["0:03 fully checked", "0:06 checked for some people"];
  assert.deepEqual(describeChecked(checked, [0, 1]), expected);
});

test("a neighboring or unrelated frame fails a probe, and a still video passes", async () => {
  const { matchesMiddleFrame } = await importModule("frame_check.js");
  const makeFrame = (phase, offset = 0) =>
    Array.from({ length: 1024 }, (_, index) => offset + 50 * Math.sin(index / 9 + phase / 20));
  const frames = [0, 1, 2, 3, 4].map((phase) => makeFrame(phase));
  const images = [makeFrame(2, 3), makeFrame(1), makeFrame(4), makeFrame(60)];
  assert.deepEqual(
    images.map((image) => matchesMiddleFrame(image, frames)),
    [true, false, false, false],
  );
  assert.ok(matchesMiddleFrame(makeFrame(0.2), Array(5).fill(makeFrame(0))));
});
