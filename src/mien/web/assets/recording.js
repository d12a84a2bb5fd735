// Starts the page that corrects one recording.

import { editCommands } from "./actions.js";
import { $, element, preference, sentence, setPreference } from "./dom.js";
import { Editor } from "./editor.js";
import { keyOf } from "./events.js";
import { facts, index } from "./facts.js";
import { verifyFrames } from "./frame_check.js";
import { address, ask, followRestarts, sitting } from "./server.js";
import { loadTracks } from "./tracks.js";
import { Viewer } from "./viewer.js";

const name = new URLSearchParams(location.search).get("recording");
const PLACE = `mien place ${sitting.study} ${sitting.coder} ${facts.key}`;
const POLL_MILLISECONDS = 400;
let hasConverted = false;
let isLoadingTracks = false;

function showOverVideo(title, ...children) {
  $("unplayable").replaceChildren(element("h2", {}, title), ...children);
  $("unplayable").hidden = false;
}

/** The points play by themselves while the server writes a copy that the browser can show. */
async function convert() {
  try {
    if (hasConverted) throw new Error("this browser cannot play H.264");
    for (;;) {
      const { share } = await ask(address("convert", { recording: name }), {});
      if (share === null) break;
      const why = element("p", {}, "Your browser cannot play it exactly. This is done once.");
      showOverVideo("Converting the video", why, element("progress", { value: share }));
      await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS));
    }
    hasConverted = true;
    viewer.player.open([address("video", { recording: name, location: "cache" })]);
  } catch (error) {
    showOverVideo("No video to show", element("p", {}, sentence(error.message)));
  }
}

/** Compare the frames after a seek with the server's, once for each video and browser version. */
async function verifySource(url, origin) {
  const { search, searchParams } = new URL(url);
  const key = `verified ${facts.key} ${searchParams.get("location")}`;
  const isTrusted = searchParams.get("location") === "cache";
  if (isTrusted || preference(key) === navigator.userAgent) return true;
  const probes = await ask(`probes${search}`).catch(() => null);
  const isVerified = probes !== null && (await verifyFrames(viewer.player.video, origin, probes));
  if (isVerified) setPreference(key, navigator.userAgent);
  return isVerified;
}

/** Replace the tracks after a change of people. A reload would drop the keys pressed meanwhile. */
async function updateTracks() {
  if (isLoadingTracks) return;
  isLoadingTracks = true;
  const response = await fetch(address("recording", { recording: name })).catch(() => null);
  const html = response?.ok && (await response.text().catch(() => null));
  if (html) {
    const page = new DOMParser().parseFromString(html, "text/html");
    const tracks = await loadTracks(page);
    Object.assign(index, JSON.parse(page.getElementById("index").textContent));
    viewer.tracks.clear();
    tracks.forEach((track, faceId) => viewer.tracks.set(faceId, track));
    viewer.draw();
  }
  const isStale = () => viewer.editor.store.saved.stamp !== index.stamp;
  if (isStale()) await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS));
  isLoadingTracks = false;
  if (isStale()) updateTracks();
}

/** A reload comes back to the same place. */
function keepPlace() {
  const { player, timeline: { axis }, list } = viewer;
  addEventListener("pagehide", () => {
    const menus = { order: $("order").value, filter: $("filter").value, faceId: viewer.filterId };
    const place = { time: player.time, from: axis.from, span: axis.span, key: list.placeKey };
    sessionStorage.setItem(PLACE, JSON.stringify({ ...place, ...menus }));
  });
  const place = JSON.parse(sessionStorage.getItem(PLACE));
  if (!place) return;
  const event = viewer.events.find((one) => keyOf(one) === place.key);
  $("order").value = place.order;
  if (viewer.byLabel.has(place.filter)) $("filter").value = place.filter;
  if (viewer.person(place.faceId)) viewer.filterBy(place.faceId);
  list.placeKey = place.key;
  if (event) viewer.point(event);
  axis.show(place.from, place.span);
  player.seek(place.time);
  viewer.draw();
  list.scrollToPlace();
}

const viewer = new Viewer(await loadTracks(), convert);
viewer.player.verifySource = verifySource;
viewer.editor = new Editor(viewer, name, updateTracks);
viewer.commands.add(...editCommands(viewer.editor));
if (sitting.coder) $("status").before(element("span", { className: "coder" }, sitting.coder));
viewer.setCoding(viewer.editor.store.coding);
viewer.start();
if (facts.hasVideo && !facts.videos.length) convert();
followRestarts();
keepPlace();
viewer.editor.sample.start();
await viewer.editor.store.start();
window.viewer = viewer;
