import assert from "node:assert/strict";
import { test } from "node:test";
import { createEnvironment, flushTasks, NOD } from "./environment.js";

const EDITS = [
  { action: "event", before: null, after: { ...NOD, onset: 3 } },
  { action: "check", start: 0, end: 4, face_id: null, checked: true },
  { action: "check", start: 1, end: 2, face_id: 1, checked: false },
  { action: "split", face_id: 0, at: 3 },
  { action: "merge", face_id: 2, into: 1 },
  { action: "name", face_id: 1, name: "Ana" },
  { action: "discard", face_id: 0 },
];

test("offline, each undo and redo shows at once, and names its edit", async (context) => {
  const environment = createEnvironment(context);
  const store = await environment.openStore();
  environment.isOnline = false;
  const history = [store.coding];
  for (const edit of EDITS) {
    store.edit(edit);
    history.push(store.coding);
  }
  await flushTasks();
  assert.deepEqual(store.coding.events, [{ ...NOD, onset: 3, face_id: 1 }]);
  assert.deepEqual(store.coding.checked.map(String), ["0,4,0", "0,1,1", "2,4,1"]);
  for (const expected of history.slice(0, -1).reverse()) {
    store.step("undo");
    assert.deepEqual(store.coding, expected);
  }
  for (const expected of history.slice(1)) {
    store.step("redo");
    assert.deepEqual(store.coding, expected);
  }
  environment.isOnline = true;
  await environment.retry();
  const ids = environment.requests.slice(0, EDITS.length).map(({ id }) => id);
  const targets = environment.requests.slice(EDITS.length).map(({ target }) => target);
  assert.deepEqual(targets, [...ids.toReversed(), ...ids]);
});

test("an undo skips a refused edit, and is then limited to earlier sessions", async (context) => {
  const environment = createEnvironment(context);
  const store = await environment.openStore();
  environment.getStatus = ({ action }) => (action === "event" ? 409 : 200);
  store.edit(EDITS[0]);
  await flushTasks();
  store.step("undo");
  await flushTasks();
  const { target, max_time } = environment.requests[1];
  assert.deepEqual([target, max_time], [undefined, 5]);
});

test("offline, an earlier session's edit is not undone unseen", async (context) => {
  const environment = createEnvironment(context);
  const store = await environment.openStore();
  store.isConnected = false;
  store.step("undo");
  assert.deepEqual(store.waiting, []);
  assert.match(environment.notices.get("refused"), /Cannot undo/);
});
