// The pictures of the chosen client's envs.

import { div, element, span } from "./dom.js";
import { duration, plural } from "./format.js";

const STALE_SECONDS = 5;

export function pictureWall({ pictures, refusals }) {
  const refused = refusals.map(
    ({ text, workers }) => `No pictures from ${plural(workers, "worker")}: ${text}`,
  );
  const reasons = new Set(
    pictures.filter((picture) => !picture.url && picture.reason).map(({ reason }) => reason),
  );
  const notes = [...refused, ...[...reasons].map((reason) => `No picture: ${reason}`)].map((note) =>
    div(null, note),
  );
  if (!pictures.some((picture) => picture.url))
    return div("empty", notes.length ? notes : "Waiting for pictures…");
  return [div("wall", pictures.map(tile)), notes.length > 0 && div("note remarks", notes)];
}

function tile({ index, worker, url, small, hung, age_seconds }) {
  const stale = url && age_seconds > STALE_SECONDS;
  const picture = url
    ? element("img", { src: url, alt: `Env ${index}`, class: small ? "pixels" : null })
    : div("blank note", "no picture");
  const state = hung
    ? span("tag failure", "hung")
    : stale && span("tag routine", `${duration(age_seconds)} old`);
  return element(
    "figure",
    { class: hung ? "stale" : null },
    picture,
    element("figcaption", { class: "row" }, element("b", {}, `env ${index}`), span("note", worker)),
    state,
  );
}
