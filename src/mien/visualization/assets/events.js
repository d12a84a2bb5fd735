// What the pages work out from events and checked stretches. An event is a row of events.tsv.

export const endOf = (event) => event.onset + event.duration;
export const isKept = (event) => event.review !== "rejected";
export const byTime = (a, b) => a.onset - b.onset || a.face_id - b.face_id;

const keys = new WeakMap();

/** Events have no ids: one is known by whose it is, when, and its label. Those never change. */
export function keyOf(event) {
  if (!keys.has(event)) {
    keys.set(event, `${event.face_id} ${event.onset} ${event.duration} ${event.trial_type}`);
  }
  return keys.get(event);
}

/** Return what a person is called: their name, or else "face 0". */
export function nameOf(person) {
  const isNamed = person.person && person.person !== `face${person.face_id}`;
  return isNamed ? person.person : `face ${person.face_id}`;
}
