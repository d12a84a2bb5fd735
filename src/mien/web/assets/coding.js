// Predicts the result of an edit, so that the page shows it before the server has stored it.

import { isKept, keyOf } from "./events.js";

/** @import { Interval } from "../../visualization/assets/checked.js" */
/** @typedef {{ onset: number, duration: number, trial_type: string, face_id: number }} Event */
/** @typedef {{ face_id: number, person?: string }} Person */
/** @typedef {{ events: Event[], checked: Interval[], people: Person[], nextFaceId: number }} Coding */
/**
 * The requests in annotation/requests.py, and "restore", which the page uses to invert one.
 * @typedef {{ action: "event", before: Event | null, after: Event | null }
 *   | { action: "check", start: number, end: number, face_id: number | null, checked: boolean }
 *   | { action: "name", face_id: number, name: string }
 *   | { action: "merge", face_id: number, into: number }
 *   | { action: "split", face_id: number, at: number }
 *   | { action: "discard", face_id: number }
 *   | { action: "restore", fields: Partial<Coding> }
 *   | { action: "undo" | "redo" }} Edit
 */

/**
 * @param {Event[]} events
 * @param {Event[]} removed
 * @param {Event[]} added
 */
export function replaceEvents(events, removed, added) {
  const remaining = [...events];
  for (const target of removed) {
    const index = remaining.findIndex(
      (event) =>
        event.onset === target.onset &&
        keyOf(event) === keyOf(target) &&
        isKept(event) === isKept(target),
    );
    if (index >= 0) remaining.splice(index, 1);
  }
  return [...remaining, ...added];
}

/**
 * @param {Coding} coding
 * @param {Interval} target
 * @returns {Interval[]}
 */
function subtractChecked({ checked, people }, [start, end, faceId]) {
  return checked.flatMap((interval) => {
    const isShared = interval[2] === null && faceId !== null;
    const ids = isShared ? people.map((person) => person.face_id) : [interval[2]];
    return ids.flatMap((id) => {
      /** @type {Interval[]} */
      const parts = [
        [interval[0], Math.min(interval[1], start), id],
        [Math.max(interval[0], end), interval[1], id],
      ];
      if (faceId !== null && id !== faceId) return [[interval[0], interval[1], id]];
      return parts.filter((part) => part[0] < part[1]);
    });
  });
}

/**
 * Give the events of `faceId` from `start` on to `targetId`, or with null delete them.
 * @param {Event[]} events
 * @param {number} faceId
 * @param {number | null} targetId
 */
function reassignEvents(events, faceId, targetId, start = -Infinity) {
  return events.flatMap((event) => {
    if (event.face_id !== faceId || event.onset + event.duration / 2 < start) return [event];
    return targetId === null ? [] : [{ ...event, face_id: targetId }];
  });
}

/**
 * Name a face. If another face has `name`, the two exchange names.
 * @param {Person[]} people
 * @param {number} faceId
 * @param {string} name
 */
function renamePerson(people, faceId, name) {
  const oldName = people.find((item) => item.face_id === faceId)?.person;
  return people.map((item) => {
    if (item.face_id === faceId) return { ...item, person: name };
    if (!name || item.person !== name) return item;
    return { ...item, person: oldName === `face${faceId}` ? "" : oldName };
  });
}

/**
 * @param {Coding} coding
 * @param {Edit} edit
 * @returns {Partial<Coding>}
 */
function computeChanges(coding, edit) {
  const { events, checked, people, nextFaceId } = coding;
  switch (edit.action) {
    case "event": {
      const { before, after } = edit;
      return { events: replaceEvents(events, before ? [before] : [], after ? [after] : []) };
    }
    case "check": {
      /** @type {Interval} */
      const target = [edit.start, edit.end, edit.face_id];
      return { checked: edit.checked ? [...checked, target] : subtractChecked(coding, target) };
    }
    case "name":
      return { people: renamePerson(people, edit.face_id, edit.name.trim()) };
    case "merge":
    case "discard":
      return {
        events: reassignEvents(events, edit.face_id, edit.action === "merge" ? edit.into : null),
        people: people.filter((item) => item.face_id !== edit.face_id),
      };
    case "split":
      return {
        events: reassignEvents(events, edit.face_id, nextFaceId, edit.at),
        people: [...people, { face_id: nextFaceId }],
        nextFaceId: nextFaceId + 1,
      };
    case "restore":
      return edit.fields;
    default:
      return {};
  }
}

/**
 * @param {Coding} coding
 * @param {Edit} edit
 * @returns {Coding}
 */
export function applyEdit(coding, edit) {
  return { ...coding, ...computeChanges(coding, edit) };
}

/**
 * Return the edit that restores `coding` after `edit`.
 * @param {Coding} coding
 * @param {Edit} edit
 * @returns {Edit}
 */
export function invertEdit(coding, edit) {
  if (edit.action === "event") return { action: "event", before: edit.after, after: edit.before };
  const changes = computeChanges(coding, edit);
  const entries = Object.entries(coding).filter(([name]) => name in changes);
  return { action: "restore", fields: Object.fromEntries(entries) };
}
