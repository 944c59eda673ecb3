// Asks the server for the pool and the pictures, draws them, and keeps what the reader has chosen.

import { Chart, latest } from "./chart.js";
import { clientList, colourOf } from "./clients.js";
import { byId, div, element, show, span } from "./dom.js";
import { eventList } from "./events.js";
import { compact } from "./format.js";
import { pills, totals, troubles } from "./overview.js";
import { pictureWall } from "./pictures.js";
import { workerCards, workerDetails } from "./workers.js";

const POOL_MS = 1000;
const PICTURES_MS = 200;
const TIMEOUT_MS = 8000;
const SPANS = [
  [300, "5 min"],
  [3600, "1 h"],
  [86400, "24 h"],
];

const token = new URLSearchParams(location.search).get("token");
const chosen = {
  client: new URLSearchParams(location.hash.slice(1)).get("client") ?? "",
  worker: "",
  span: SPANS[0][0],
};
const speedChart = new Chart(byId("speed"));
const returnsChart = new Chart(byId("returns"));
let pool = null;
let picturesInView = false;
let newestRequest = 0;
let tokenRefused = false;

const isOn = (id) => byId(id).getAttribute("aria-pressed") === "true";
const hasEnvs = (name) => pool?.clients.some((client) => client.name === name && client.batches > 0);

/** Returns the server's JSON, or null if it gave none. */
async function get(path, query) {
  try {
    const response = await fetch(`${path}?${new URLSearchParams({ ...query, token })}`, {
      signal: AbortSignal.timeout(TIMEOUT_MS),
    });
    tokenRefused = response.status === 403;
    return response.ok ? await response.json() : null;
  } catch {
    return null;
  }
}

async function refreshPool() {
  const request = ++newestRequest;
  // Until the reader chooses a client, the page stays with its own choice for as long as that has envs.
  const client = chosen.client || (hasEnvs(pool?.chosen) ? pool.chosen : "");
  const answer = await get("api/pool", { ...chosen, client });
  if (request !== newestRequest) return; // The reader has chosen something else since.
  document.body.classList.toggle("offline", !answer);
  if (!answer) {
    const why = tokenRefused
      ? "zmqvec watch has a new token: open the address that it printed"
      : "zmqvec watch does not answer, so these figures are old";
    showTroubles([["failure", why]]);
    return;
  }
  if (answer.chosen !== pool?.chosen) show(byId("pictures"), pictureWall({ pictures: [], refusals: [] }));
  pool = answer;
  draw();
}

async function refreshPictures() {
  const client = pool?.chosen;
  // Each request makes envs render, so none is sent for pictures that no one can see.
  if (document.hidden || !picturesInView || isOn("pause") || !hasEnvs(client)) return;
  const answer = await get("api/pictures", { client });
  if (answer && client === pool.chosen && hasEnvs(client)) show(byId("pictures"), pictureWall(answer));
}

function showTroubles(found) {
  show(byId("health"), pills(found));
  document.title = found.length ? `${found[0][1]} · zmqvec` : "zmqvec";
}

function draw() {
  showTroubles(troubles(pool));
  show(byId("totals"), totals(pool));
  show(byId("clients"), clientList(pool));
  show(byId("workers"), workerCards(pool));
  show(byId("events"), eventList(pool, !isOn("trouble")));
  show(byId("spans"), SPANS.map(spanButton));
  drawSpeeds();
  drawReturns();
  show(
    byId("pictures-of"),
    pool.chosen !== null && [span(`swatch ${colourOf(pool, pool.chosen)}`), pool.chosen],
  );
  if (!hasEnvs(pool.chosen)) {
    const words = pool.chosen === null ? "A client's envs will show here." : "This client has no envs now.";
    show(byId("pictures"), div("empty", words));
  }
  if (chosen.worker) {
    show(byId("details"), workerDetails(pool, chosen.worker));
    if (!byId("dialog").open) byId("dialog").showModal();
  }
}

function spanButton([seconds, label]) {
  const pressed = String(seconds === pool.history.span);
  return element("button", { type: "button", "data-span": seconds, "aria-pressed": pressed }, label);
}

function drawSpeeds() {
  const { ages, total, speeds } = pool.history;
  const series = speeds.map(({ client, values }) => ({
    label: client,
    colour: colourOf(pool, client),
    values,
  }));
  const rest = total.map((all, at) =>
    Math.max(
      0,
      speeds.reduce((left, { values }) => left - values[at], all),
    ),
  );
  if (rest.some((value) => value > 0.1))
    series.push({ label: "others", colour: "colour-other", values: rest });
  speedChart.show({ ages, series, stacked: true, empty: "No steps yet." });
}

function drawReturns() {
  const { ages, returns } = pool.history;
  const series = returns.map(({ env, values }, number) => ({
    label: env,
    colour: `${colourOf(pool, pool.chosen)} dashes-${number}`,
    values,
  }));
  const empty =
    pool.chosen === null ? "No episodes yet." : "No episode of this client has been reported yet.";
  returnsChart.show({ ages, series, stacked: false, empty });
  show(
    byId("returns-of"),
    series.map(({ label, values }) => span("latest", `${label} `, element("b", {}, compact(latest(values))))),
  );
}

async function repeat(task, pauseMs) {
  try {
    await task();
  } finally {
    setTimeout(() => repeat(task, pauseMs), pauseMs);
  }
}

document.addEventListener("click", ({ target }) => {
  const button = target.closest("button");
  if (target === byId("dialog") || button?.id === "close") {
    byId("dialog").close();
  } else if (button?.id) {
    button.setAttribute("aria-pressed", String(!isOn(button.id)));
    refreshPool();
  } else if (button) {
    const { client, worker, span: seconds } = button.dataset;
    if (client) {
      history.replaceState(null, "", `#${new URLSearchParams({ client })}`);
      byId("pause").setAttribute("aria-pressed", "false");
    }
    Object.assign(chosen, {
      client: client ?? chosen.client,
      worker: worker ?? "",
      span: seconds ?? chosen.span,
    });
    refreshPool();
  }
});
byId("dialog").addEventListener("close", () => {
  chosen.worker = "";
});
new IntersectionObserver((entries) => {
  picturesInView = entries.at(-1).isIntersecting;
}).observe(byId("pictures"));

repeat(refreshPool, POOL_MS);
repeat(refreshPictures, PICTURES_MS);
