// What has happened, newest first.

import { div, span } from "./dom.js";
import { duration } from "./format.js";

const TITLES = new Map(
  Object.entries({
    open: "Batch opened",
    close: "Batch closed",
    recovery: "Batch recovered",
    move: "Envs moved here",
    expiry: "Client fell silent",
    failed_open: "Batch failed to open",
    env_error: "Env raised an error",
    crash: "Runner crashed",
    kill: "Runner killed",
    hung: "Batch hangs",
    down: "Worker down",
    refused: "Worker refuses this page",
    draining: "Worker shutting down",
    back: "Worker up",
    restarted: "Worker restarted",
  }),
);

export function eventList({ events }, withRoutine) {
  const shown = events.filter((event) => withRoutine || event.level !== "routine");
  return shown.length ? shown.map(eventRow) : div("empty", "Failures, recoveries and moves will show here.");
}

function eventRow({ kind, level, count, age_seconds, worker, workers, client, env, text }) {
  const about = [workers > 1 ? `${workers} workers` : worker, client, env].filter(Boolean).join(" · ");
  const needsText = (level === "failure" && kind !== "down") || !TITLES.has(kind);
  const row = div(
    `event ${level}`,
    span("swatch"),
    span("name", TITLES.get(kind) ?? kind, count > 1 && span("count", ` ×${count}`)),
    span("when", `${duration(age_seconds)} ago`),
    span("note", about),
    needsText && text !== "" && span("text", text),
  );
  row.title = `${about}\n${text}`;
  return row;
}
