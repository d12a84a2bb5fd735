// Delivers edits in order, and holds on to each until the server has it on disk.
//
// An edit that is waiting is also in the browser's storage, so it outlasts the tab. The next page
// of this study and coder delivers it, to the recording with the same contents, whatever its name.
// The server knows an edit that comes twice by its id.

import { notice, sentence } from "./dom.js";
import { ask, coderQuery, sitting } from "./server.js";

const RETRY_MILLISECONDS = 1000;
const PREFIX = `mien edit ${sitting.study} ${(sitting.coder ?? "").toLowerCase()}/`;

/** Ends the id of each edit that this page makes. */
export const TAB_ID = crypto.randomUUID().slice(0, 8);

/** An entry of release 0.2 has no key, and is delivered by its recording's name. */
const isDeliverable = ({ key }) => !key || sitting.keys.includes(key);

function leftWaiting() {
  try {
    const keys = Object.keys(localStorage).filter((key) => key.startsWith(PREFIX));
    return keys.sort().map((key) => JSON.parse(localStorage.getItem(key)));
  } catch {
    return [];
  }
}

export class Outbox {
  /** Each has `recording`, `key`, `analysis` and `edit`. */
  waiting = leftWaiting().filter(isDeliverable);
  /** Why one of them could not be saved. */
  trouble = null;
  #troubled = null;
  #isSending = false;
  #isStored = true;
  #count = 0;
  #timer = 0;

  /**
   * `onDone` is given each delivered entry, the server's answer unless it was refused, and a
   * function that removes the entry. An entry that it does not remove is delivered again.
   */
  constructor(onDone, onTrouble) {
    Object.assign(this, { onDone, onTrouble });
    const orphans = leftWaiting().filter((entry) => !isDeliverable(entry));
    const names = [...new Set(orphans.map((entry) => entry.recording))].join(", ");
    const text = `This browser holds unsaved edits of another recording (${names}).`;
    notice("orphans", names && `${text} They are saved when you next review that recording.`);
    addEventListener("beforeunload", (leaving) => {
      if (this.waiting.length && !this.#isStored) leaving.preventDefault();
    });
  }

  /** Queue `edit` for the `recording`, `key` and `analysis` in `target`, and return its entry. */
  add(target, edit) {
    const id = `${Date.now()}-${String(this.#count++).padStart(6, "0")}-${TAB_ID}`;
    const entry = { ...target, edit: { ...edit, id } };
    this.waiting.push(entry);
    try {
      localStorage.setItem(PREFIX + id, JSON.stringify(entry));
    } catch {
      this.#isStored = false;
    }
    this.send();
    return entry;
  }

  #remove(entry) {
    this.waiting = this.waiting.filter((other) => other !== entry);
    if (entry === this.#troubled) this.#setTrouble(null);
    try {
      localStorage.removeItem(PREFIX + entry.edit.id);
    } catch {
      // It was never stored.
    }
  }

  async send() {
    if (this.#isSending) return;
    clearTimeout(this.#timer);
    this.#isSending = true;
    // A recording that cannot be written holds up its own later edits, and no other's.
    const blocked = new Set();
    const next = () => this.waiting.find((entry) => !blocked.has(entry.recording));
    for (let entry = next(); entry; entry = next()) {
      if (!(await this.#deliver(entry))) blocked.add(entry.recording);
    }
    this.#isSending = false;
    if (this.waiting.length) this.#timer = setTimeout(() => this.send(), RETRY_MILLISECONDS);
  }

  /** Return whether the edit has left the outbox. */
  async #deliver(entry) {
    const { edit, query, ...target } = entry;
    let answer = null;
    try {
      answer = await ask(`edit?${new URLSearchParams({ ...target, ...coderQuery })}`, edit);
    } catch (error) {
      if (!error.isFinal) {
        this.#troubled = entry;
        this.#setTrouble(error.message);
        this.onTrouble();
        return false;
      }
      notice("refused", sentence(`that edit was not made: ${error.message}`));
    }
    await this.onDone(entry, answer, () => this.#remove(entry));
    return !this.waiting.includes(entry);
  }

  #setTrouble(trouble) {
    this.trouble = trouble;
    const kept = this.#isStored ? "Your edits are kept" : "Keep this tab open. Edits wait here";
    const text = `Not saved yet: ${trouble}. ${kept}, and are saved as soon as they can be.`;
    notice("unsaved", trouble && text);
  }
}
