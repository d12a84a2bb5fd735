// Loads the pages' modules on Node.js, with fakes of the document, the storage and the server.

import { existsSync, readFileSync } from "node:fs";
import { registerHooks } from "node:module";
import { setImmediate } from "node:timers/promises";

const ASSET_DIRECTORIES = ["web", "visualization"].map(
  (name) => new URL(`../../../src/mien/${name}/assets/`, import.meta.url),
);
const FAKE_DOM_SOURCE = `
  export const $ = (id) => ({ textContent: JSON.stringify(globalThis.pageData[id]) });
  export const notice = (name, text) => globalThis.notices.set(name, text);
  export const sentence = (text) => text;`;
export const NOD = { onset: 1, duration: 1, trial_type: "nod", face_id: 0 };
let pageCount = 0;

// As on the server, both directories share one URL. The host separates the modules of each page.
registerHooks({
  resolve(specifier, context, nextResolve) {
    const url = URL.parse(specifier, context.parentURL);
    if (url?.protocol !== "mien:") return nextResolve(specifier, context);
    return { url: url.href, shortCircuit: true };
  },
  load(url, context, nextLoad) {
    if (!url.startsWith("mien:")) return nextLoad(url, context);
    const name = new URL(url).pathname.slice(1);
    const path = ASSET_DIRECTORIES.map((directory) => new URL(name, directory)).find(existsSync);
    const source = name === "dom.js" ? FAKE_DOM_SOURCE : readFileSync(path ?? name, "utf8");
    return { format: "module", source, shortCircuit: true };
  },
});

/** Import the module `name` as a newly opened page would. */
export function importModule(name) {
  return import(`mien://page${pageCount++}/${name}`);
}

/** Wait until every request that can complete has. */
export const flushTasks = () => setImmediate();

function createStorage() {
  const storage = {};
  return Object.setPrototypeOf(storage, {
    getItem: (key) => storage[key] ?? null,
    setItem: (key, value) => Object.assign(storage, { [key]: value }),
    removeItem: (key) => delete storage[key],
  });
}

/** Install the fakes for one test. The server logs each edit, and answers with `getStatus`. */
export function createEnvironment(testContext) {
  testContext.mock.timers.enable({ apis: ["setTimeout"] });
  const people = [{ face_id: 0 }, { face_id: 1 }];
  const coding = { events: [NOD], checked: [], people, nextFaceId: 2, revision: "r", logTime: 5 };
  const environment = {
    isOnline: true,
    getStatus: (_request) => 200,
    /** @type {any[]} */
    requests: [],
    notices: new Map(),
    storage: createStorage(),
    async openStore({ name = "talk", key = "contents" } = {}) {
      const facts = { key, coding, recording: {} };
      const pageData = { sitting: { study: "study", keys: [key] }, facts, index: {} };
      Object.assign(globalThis, { pageData });
      const { Store } = await importModule("store.js");
      return new Store(name, () => {});
    },
    async retry() {
      await flushTasks();
      testContext.mock.timers.tick(1000);
      await flushTasks();
    },
  };
  const fetch = async (url, options) => {
    if (!environment.isOnline) throw new TypeError("connection refused");
    if (!options) return { ok: true, text: () => "{}" };
    const query = Object.fromEntries(new URLSearchParams(url.split("?")[1]));
    const request = { ...query, ...JSON.parse(options.body) };
    const status = environment.getStatus(request);
    environment.requests.push(request);
    const answer = { ...coding, base: "r", went: [], came: [] };
    return { ok: status === 200, status, text: () => JSON.stringify(answer) };
  };
  Object.assign(globalThis, { fetch, notices: environment.notices, addEventListener() {} });
  Object.defineProperty(globalThis, "localStorage", {
    value: environment.storage,
    configurable: true,
  });
  return environment;
}
