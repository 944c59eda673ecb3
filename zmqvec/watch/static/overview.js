// The pool as a whole: what is wrong with it, and its totals.

import { div, element, span } from "./dom.js";
import { compact, plural, sum, whole } from "./format.js";

const ANSWERING = new Set(["up", "draining", "hung"]);
const FAILURES = ["crash", "kill", "env_error", "failed_open"];

/** Returns what needs attention, worst first, as pairs of a level and words. */
export function troubles({ workers, waiting }) {
  const count = (state) => workers.filter((worker) => worker.state === state).length;
  const hung = sum(workers, "hung");
  return [
    count("down") && ["failure", `${plural(count("down"), "worker")} down`],
    hung && ["failure", `${plural(hung, "batch", "batches")} hung`],
    count("refused") && [
      "failure",
      `${plural(count("refused"), "worker refuses", "workers refuse")} this page`,
    ],
    count("draining") && ["warning", `${plural(count("draining"), "worker")} shutting down`],
    waiting.length && ["warning", `${plural(waiting.length, "client")} waiting`],
    count("asking") && ["routine", `Asking ${plural(count("asking"), "worker")}`],
  ].filter(Boolean);
}

export function pills(found) {
  return (found.length ? found : [["recovery", "All workers are up"]]).map(([level, words]) =>
    span(`pill ${level}`, words),
  );
}

export function totals({ workers, clients, waiting }) {
  const up = workers.filter((worker) => ANSWERING.has(worker.state));
  const counted = (kind) => workers.reduce((total, worker) => total + (worker.counters[kind] ?? 0), 0);
  const failures = FAILURES.reduce((total, kind) => total + counted(kind), 0);
  const present = clients.filter((client) => client.batches);
  return [
    total(
      "Steps per second",
      compact(sum(up, "steps_per_second")),
      `${compact(sum(present, "episodes"))} episodes`,
    ),
    total("Envs", whole(sum(up, "num_envs")), `in ${plural(sum(up, "batches"), "batch", "batches")}`),
    total("Workers up", `${up.length} of ${workers.length}`, plural(sum(up, "cores"), "core")),
    total("Clients", whole(present.length), `${waiting.length || "none"} waiting`),
    total("Simulator failures", whole(failures), plural(counted("recovery"), "recovery", "recoveries")),
  ];
}

function total(name, value, note) {
  return div(null, element("dt", {}, name), element("dd", {}, element("b", {}, value), span("note", note)));
}
