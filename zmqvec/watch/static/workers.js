// A card for each worker, and the details of one.

import { colourOf } from "./clients.js";
import { div, element, span } from "./dom.js";
import { compact, duration, memory, plural, stepTime, whole } from "./format.js";

const MOST_ROOMY = 6; // With more workers, cards are small.
const STATES = {
  up: ["recovery", "up"],
  asking: ["routine", "asking"],
  draining: ["warning", "stopping"],
  hung: ["failure", "hung"],
  down: ["failure", "down"],
  refused: ["failure", "refuses"],
};

export function workerCards(pool) {
  const roomy = pool.workers.length <= MOST_ROOMY;
  const names = pool.workers.map((worker) => worker.name);
  const isOwn = (name) => name && names.indexOf(name) === names.lastIndexOf(name);
  const cards = pool.workers.map((each) =>
    card(pool, each, isOwn(each.name) ? each.name : each.address, roomy),
  );
  return div(roomy ? "cards roomy" : "cards", cards);
}

function card(pool, worker, title, roomy) {
  const marks = worker.marks.map(({ client, hung }) =>
    span(hung ? "mark hung" : `mark ${colourOf(pool, client)}`),
  );
  return element(
    "button",
    {
      type: "button",
      class: `card ${STATES[worker.state][0]}`,
      "data-worker": worker.address,
      "data-state": worker.state,
      title: worker.error || worker.address,
    },
    span("row", span("name", title), roomy && stateTag(worker)),
    span("marks", marks),
    roomy || worker.state === "up" ? span("note", load(worker, roomy)) : stateTag(worker),
    roomy && worker.serves.length > 0 && span("note", `Serves ${worker.serves.join(", ")}`),
  );
}

function stateTag({ state, state_seconds }) {
  const [level, word] = STATES[state];
  return span(
    `tag ${level}`,
    state === "down" || state === "hung" ? `${word} ${duration(state_seconds)}` : word,
  );
}

function load(worker, roomy) {
  if (worker.error || worker.state === "asking") return worker.error;
  if (!worker.has_figures) return roomy ? "This worker reports no figures" : "no figures";
  const used = worker.batches
    ? `${plural(worker.num_envs, "env")} · ${compact(worker.steps_per_second)}/s`
    : "idle";
  return roomy ? `${used} · ${plural(worker.cores, "core")} · ${memory(worker.memory_bytes)}` : used;
}

export function workerDetails(pool, address) {
  const worker = pool.workers.find((each) => each.address === address);
  if (!worker) return div("empty", `${address} has left the pool.`);
  const { counters, has_figures } = worker;
  const facts = [
    ["Name", worker.name],
    ["Problem", worker.error],
    ["Software", worker.software],
    ["Serves", worker.serves.join(", ")],
    ["Cores", worker.cores && whole(worker.cores)],
    ["Memory", has_figures && memory(worker.memory_bytes)],
    ["Up for", has_figures && duration(worker.uptime_seconds)],
    ["Failures", has_figures && failureCounts(counters)],
    ["Recoveries", has_figures && whole(counters.recovery)],
  ].filter(([, value]) => value);
  return [
    element("h2", { class: "row" }, span("name", address), stateTag(worker)),
    element(
      "dl",
      {},
      facts.flatMap(([name, value]) => [element("dt", {}, name), element("dd", {}, value)]),
    ),
    pool.batches.length > 0 && div("table", batchTable(pool)),
  ];
}

function failureCounts({ crash, kill, env_error, failed_open }) {
  return [
    plural(crash, "crash", "crashes"),
    plural(kill, "kill"),
    plural(env_error, "env error"),
    plural(failed_open, "failed open"),
  ].join(", ");
}

function batchTable(pool) {
  const columns = [
    ["Client", "words", (batch) => [span(`swatch ${colourOf(pool, batch.client)}`), batch.client]],
    ["Env", "words", (batch) => batch.env],
    [
      "State",
      "words",
      (batch) => (batch.hung ? stateTag({ state: "hung", state_seconds: batch.busy_seconds }) : batch.state),
    ],
    ["Path", "words", (batch) => batch.path],
    ["Envs", null, (batch) => whole(batch.num_envs)],
    ["Steps/s", null, (batch) => compact(batch.steps_per_second)],
    ["Step", null, (batch) => stepTime(batch.step_seconds)],
    ["Episodes", null, (batch) => whole(batch.episodes)],
    ["Memory", null, (batch) => memory(batch.memory_bytes)],
    ["PID", null, (batch) => batch.pid ?? "–"],
  ];
  const head = columns.map(([title, kind]) => element("th", { class: kind }, title));
  const rows = pool.batches.map((batch) =>
    element(
      "tr",
      {},
      columns.map(([, kind, cell]) => element("td", { class: kind }, cell(batch))),
    ),
  );
  return element("table", {}, element("thead", {}, element("tr", {}, head)), element("tbody", {}, rows));
}
