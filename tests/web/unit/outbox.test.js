import assert from "node:assert/strict";
import { test } from "node:test";
import { createEnvironment, flushTasks } from "./environment.js";

const makeEdit = (name) => ({ action: "name", face_id: 0, name });

test("edits are resent in order with their ids, and then leave the storage", async (context) => {
  const environment = createEnvironment(context);
  const store = await environment.openStore();
  environment.getStatus = () => 503;
  for (const name of "ab") store.edit(makeEdit(name));
  await flushTasks();
  assert.equal(Object.keys(environment.storage).length, 2);
  environment.getStatus = () => 200;
  await environment.retry();
  assert.equal(environment.requests.map(({ name }) => name).join(""), "aab");
  assert.equal(environment.requests[0].id, environment.requests[1].id);
  assert.deepEqual([Object.keys(environment.storage), store.outbox.trouble], [[], null]);
});

test("a refused edit is reported, and blocks no later one", async (context) => {
  const environment = createEnvironment(context);
  const store = await environment.openStore();
  environment.getStatus = ({ name }) => (name === "a" ? 409 : 200);
  for (const name of "ab") store.edit(makeEdit(name));
  await flushTasks();
  assert.match(environment.notices.get("refused"), /that edit was not made/);
  assert.deepEqual([environment.requests.length, store.waiting], [2, []]);
});

test("a queued edit follows the recording's contents, not its name", async (context) => {
  const environment = createEnvironment(context);
  environment.isOnline = false;
  (await environment.openStore()).edit(makeEdit("a"));
  await flushTasks();
  environment.isOnline = true;
  await (await environment.openStore({ key: "other contents" })).outbox.send();
  assert.equal(environment.requests.length, 0);
  assert.match(environment.notices.get("orphans"), /another recording \(talk\)/);
  const store = await environment.openStore({ name: "renamed" });
  assert.equal(store.coding.people[0].person, "a");
  await store.outbox.send();
  assert.deepEqual(
    environment.requests.map(({ key }) => key),
    ["contents"],
  );
});

test("an entry of release 0.2 is delivered by its recording's name", async (context) => {
  const environment = createEnvironment(context);
  const entry = { recording: "talk", edit: { ...makeEdit("a"), id: "1" }, query: {} };
  environment.storage.setItem("mien edit study /1", JSON.stringify(entry));
  await (await environment.openStore()).outbox.send();
  assert.deepEqual(environment.requests, [{ recording: "talk", ...entry.edit }]);
});
