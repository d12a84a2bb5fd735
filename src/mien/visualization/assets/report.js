// Starts report.html, the page that is only for viewing.

import { $, element, notice } from "./dom.js";
import { facts, recording } from "./facts.js";
import { findVideoProblem, isConvertedCopy } from "./video_identity.js";
import { Viewer } from "./viewer.js";
import { loadTracks } from "./tracks.js";

function offerToPick() {
  const picker = element("input", { type: "file", ariaLabel: "The video" });
  picker.onchange = async () => {
    const [file] = picker.files;
    if (!file) return;
    const isCopy = await isConvertedCopy(file, facts.identity);
    const problem = !isCopy && (await findVideoProblem(file, facts.identity));
    notice("picked", problem);
    if (!problem) viewer.player.open([URL.createObjectURL(file) + (isCopy ? "#copy" : "")]);
  };
  const command = element("code", {}, "mien review");
  $("unplayable").replaceChildren(
    element("h2", {}, "The video is not here, or will not play"),
    element("p", {}, command, " converts one that the browser cannot play. If it has moved:"),
    picker,
  );
  $("unplayable").hidden = false;
}

const viewer = new Viewer(await loadTracks(), offerToPick);
$("status").className = "quiet";
$("status").append("View only. To correct, run ", element("code", {}, "mien review"));
$("video").addEventListener("loadeddata", () => {
  // A page on disk may not read a video's pixels, so it cannot verify the frame as the review does.
  const isMatroska = /\.mkv$/i.test(recording.input) && !viewer.player.isCopy;
  const problem = "Firefox can show an MKV file a few frames off. For exact frames, run";
  const isAffected = isMatroska && navigator.userAgent.includes("Firefox");
  notice("clock", isAffected && `${problem} mien export RESULTS --to playable.`);
});
viewer.start();
window.viewer = viewer;
