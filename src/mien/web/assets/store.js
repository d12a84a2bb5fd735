// One recording's coding: what the server has, with the edits that are on their way laid over it.

import { applyEdit, invertEdit, replaceEvents } from "./coding.js";
import { notice, sentence } from "./dom.js";
import { facts } from "./facts.js";
import { Outbox, TAB_ID } from "./outbox.js";
import { address, ask } from "./server.js";

const POLL_MILLISECONDS = 1000;
const LOCK_PREFIX = "mien tab ";
const isStep = (edit) => ["undo", "redo"].includes(edit.action);

export class Store {
  saved = facts.coding;
  /** Whether the server answered when it was last asked. */
  isConnected = true;
  /** This tab's edits as { id, undo, redo }. One of an earlier page, which the server picks, is {}. */
  #stacks = { undo: [], redo: [] };
  /** The edit that each queued undo or redo amounts to. */
  #previews = new WeakMap();
  #otherTabs = [];

  /** `onChange` hears of every change, and is given the event that an undo or a redo restored. */
  constructor(name, onChange) {
    Object.assign(this, { name, onChange });
    this.outbox = new Outbox((...delivery) => this.#take(...delivery), onChange);
    let coding = this.saved;
    for (const { edit } of this.waiting) {
      const { undo } = this.#stacks;
      if (!isStep(edit)) undo.push({ id: edit.id, undo: invertEdit(coding, edit), redo: edit });
      else if (edit.action === "undo" && undo.at(-1)?.id === edit.target) undo.pop();
      coding = applyEdit(coding, edit);
    }
  }

  /** Each open tab holds a lock, so that no other tab undoes its edits. */
  async start() {
    navigator.locks.request(LOCK_PREFIX + TAB_ID, () => new Promise(() => {}));
    this.outbox.send();
    await this.#poll();
  }

  #isOwn = (entry) => (entry.key ? entry.key === facts.key : entry.recording === this.name);

  get waiting() {
    return this.outbox.waiting.filter(this.#isOwn);
  }

  /** Return the coding as it will be once every edit is saved. */
  get coding() {
    const edits = this.waiting.map((entry) => this.#previews.get(entry) ?? entry.edit);
    return edits.reduce(applyEdit, this.saved);
  }

  edit(edit) {
    const undo = invertEdit(this.coding, edit);
    this.#stacks.undo.push({ id: this.#queue(edit).edit.id, undo, redo: edit });
    this.#stacks.redo = [];
    this.onChange();
  }

  /** Return whether there is anything for `action`, "undo" or "redo". */
  canStep(action) {
    const isStored = action === "undo" ? this.saved.canUndo : this.saved.canRedo;
    return this.#stacks[action].length > 0 || isStored;
  }

  /** Undo or redo this tab's edits first, and then those from before the page was opened. */
  step(action) {
    const step = this.#stacks[action].at(-1) ?? {};
    if (!step.id && (this.outbox.trouble || !this.isConnected)) {
      return notice("refused", `Cannot ${action} an earlier session's edit until edits are saved.`);
    }
    this.#stacks[action].pop();
    this.#stacks[action === "undo" ? "redo" : "undo"].push(step);
    const limits = { max_time: facts.coding.logTime, excluded_tabs: this.#otherTabs };
    const entry = this.#queue(step.id ? { action, target: step.id } : { action, ...limits });
    if (step.id) this.#previews.set(entry, step[action]);
    this.onChange(step[action]?.after);
  }

  #queue(edit) {
    notice("refused");
    const target = { recording: this.name, key: facts.key, analysis: facts.coding.analysis };
    return this.outbox.add(target, edit);
  }

  /** The saved state replaces the entry in one step, so that no key acts on an older coding. */
  async #take(entry, answer, removeEntry) {
    let restored;
    if (this.#isOwn(entry)) {
      const { edit } = entry;
      if (answer?.base === this.saved.revision) {
        const events = replaceEvents(this.saved.events, answer.went, answer.came);
        this.saved = { ...answer, events };
        if (isStep(edit) && !edit.target && answer.came.length === 1) [restored] = answer.came;
      } else {
        const state = await this.#fetch();
        if (!state) return;
        if (state.events) this.saved = state;
      }
      if (!answer) this.#forget(edit);
    }
    removeEntry();
    this.onChange(restored);
  }

  /** Take a refused edit, or the step of a refused undo or redo, off the stacks. */
  #forget(edit) {
    const id = isStep(edit) ? edit.target : edit.id;
    for (const stack of Object.values(this.#stacks)) {
      const index = stack.findLastIndex((step) => step.id === id);
      if (index >= 0) stack.splice(index, 1);
    }
  }

  /** Return the server's state, which has no events if it is unchanged, or null on failure. */
  async #fetch() {
    const { revision } = this.saved;
    const wasConnected = this.isConnected;
    let state = null;
    try {
      state = await ask(address("state", { recording: this.name, revision }));
      notice("folder", state.trouble && sentence(`note: ${state.trouble}`));
    } catch (error) {
      notice("folder", !this.outbox.trouble && `${error.message}.`);
    }
    this.isConnected = state !== null;
    if (this.isConnected !== wasConnected) this.onChange();
    return state;
  }

  /** Take in what another tab, ELAN or a spreadsheet has changed. */
  async #poll() {
    const { held } = await navigator.locks.query();
    const tabIds = held.map(({ name }) => name.slice(LOCK_PREFIX.length));
    this.#otherTabs = tabIds.filter((id) => id !== TAB_ID);
    if (this.waiting.length) notice("folder");
    else {
      const { saved } = this;
      const state = await this.#fetch();
      // A state that crosses an edit on its way may or may not hold it.
      if (state?.events && saved === this.saved && !this.waiting.length) {
        this.saved = state;
        this.onChange();
      }
    }
    setTimeout(() => this.#poll(), POLL_MILLISECONDS);
  }
}
