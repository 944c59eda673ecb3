// Numbers as people read them. A figure that a worker did not report is a dash.

const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const PRECISE = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 5 });
const WHOLE = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const CLOCK = new Intl.DateTimeFormat("en", { timeStyle: "medium", hourCycle: "h23" });

const orDash = (format) => (value) => (value === null ? "–" : format(value));

export const compact = orDash(COMPACT.format);
export const precise = orDash(PRECISE.format);
export const whole = orDash(WHOLE.format);
export const plural = (count, one, many = `${one}s`) => `${whole(count)} ${count === 1 ? one : many}`;
export const clock = (ageSeconds) => CLOCK.format(Date.now() - 1000 * Math.min(ageSeconds, 1e9));
export const sum = (items, key) => items.reduce((total, item) => total + item[key], 0);

export const memory = orDash((bytes) =>
  bytes < 2 ** 30 ? `${whole(bytes / 2 ** 20)} MiB` : `${compact(bytes / 2 ** 30)} GiB`,
);

/** For ages and waits, in whole units. */
export const duration = orDash((seconds) => {
  if (seconds < 120) return `${whole(seconds)} s`;
  if (seconds < 7200) return `${whole(seconds / 60)} min`;
  return seconds < 172800 ? `${whole(seconds / 3600)} h` : `${whole(seconds / 86400)} d`;
});

export const stepTime = orDash((seconds) =>
  seconds < 1 ? `${compact(seconds * 1000)} ms` : `${compact(seconds)} s`,
);
