// Who uses the pool, and who waits for room in it.

import { div, element, span } from "./dom.js";
import { compact, duration, plural } from "./format.js";

/** Returns the class that gives an element a client's colour, which is grey for one that is not listed. */
export function colourOf(pool, name) {
  return `colour-${pool.clients.find((client) => client.name === name)?.colour ?? "other"}`;
}

export function clientList(pool) {
  const rows = (present) =>
    pool.clients.filter((client) => client.batches > 0 === present).map((client) => clientRow(pool, client));
  const all = [...rows(true), ...pool.waiting.map(waitingRow), ...rows(false)];
  if (all.length) return all;
  const up = pool.workers.find((worker) => worker.state === "up");
  const command = up && element("code", {}, `zmqvec run --workers ${up.address}`);
  return div("empty", up ? "No one uses these workers. To try them:" : "No clients.", command);
}

function clientRow(pool, client) {
  const { name, batches, hung } = client;
  const about = batches
    ? `${client.num_envs.toLocaleString("en")} × ${client.envs.join(", ")} on ${plural(client.workers, "worker")}`
    : `Last seen ${duration(client.left_seconds)} ago`;
  return element(
    "button",
    {
      type: "button",
      class: `client ${colourOf(pool, name)} ${batches ? "" : "left"}`,
      "data-client": name,
      "aria-pressed": String(name === pool.chosen),
      title: `${name}\n${about}`,
    },
    span("swatch"),
    span("name", name),
    hung
      ? span("tag failure", `${hung} hung`)
      : span("figure", batches > 0 && `${compact(client.steps_per_second)}/s`),
    span("note", about),
  );
}

function waitingRow({ name, num_envs, workers, age_seconds }) {
  return div(
    "client waiting",
    span("swatch"),
    span("name", name),
    span("tag warning", `waiting ${duration(age_seconds)}`),
    span("note", `Needs room for ${plural(num_envs, "env")} on ${plural(workers, "worker")}`),
  );
}
