// Asks the server, on behalf of the coder who is at the page.

import { $ } from "./dom.js";

export const sitting = JSON.parse($("sitting").textContent);
export const GONE = "mien review has stopped. Start it again";

/** The part of an address that says who codes. */
export const coderQuery = sitting.coder ? { coder: sitting.coder } : {};

export function address(path, query = {}) {
  return `${path}?${new URLSearchParams({ ...coderQuery, ...query })}`;
}

export function portraitAddress(recording, person) {
  const place = person.portrait?.map((value) => `&place=${value}`).join("");
  return place && address("portrait", { recording }) + place;
}

/** Return the answer. An error's `isFinal` says that asking again will not help. */
export async function ask(where, body) {
  const headers = { "Content-Type": "application/json" };
  const posting = body && { method: "POST", headers, body: JSON.stringify(body) };
  let response, text;
  try {
    response = await fetch(where, posting);
    text = await response.text();
  } catch {
    throw new Error(GONE);
  }
  if (response.ok) return JSON.parse(text);
  const isWorded = [409, 503].includes(response.status);
  const message = response.status === 403 ? GONE : `the server answered ${response.status}`;
  const isFinal = [400, 404, 409, 413].includes(response.status);
  throw Object.assign(new Error(isWorded ? text : message), { isFinal });
}

/** A server that starts again has a new token. Its first page brings the old tabs along. */
export function followRestarts() {
  const key = `mien token ${sitting.study} ${sitting.isFixed ? sitting.coder : ""}`;
  const [, token, page] = location.pathname.split("/");
  addEventListener("storage", (change) => {
    const isNew = change.key === key && change.newValue && change.newValue !== token;
    if (isNew) location.replace(`/${change.newValue}/${page}${location.search}${location.hash}`);
  });
  try {
    localStorage.setItem(key, token);
  } catch {
    // Without storage each tab is on its own.
  }
}
