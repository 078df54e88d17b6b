// Numbers and times as text, each with its unit.

export const number = new Intl.NumberFormat("en", { maximumFractionDigits: 2 }).format;
export const dollars = new Intl.NumberFormat("en", { style: "currency", currency: "USD" }).format;

export const count = (n, noun) => `${number(n)} ${noun}${n === 1 ? "" : "s"}`;
export const cards = (hundredths) => count(hundredths / 100, "card");
export const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
export const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);
export const shortModel = (model) => model.replace(/^NVIDIA[- ]/, "");

/** Joins the parts that are there. */
export const listed = (parts, separator = ", ") => parts.filter(Boolean).join(separator);

export function memory(mib) {
  return mib < 1024 ? `${mib} MiB` : `${number(Math.round(mib / 102.4) / 10)} GiB`;
}

/** Gives a function that writes Unix seconds in the viewer's time zone. */
export function dates(options) {
  const format = new Intl.DateTimeFormat(undefined, { hourCycle: "h23", ...options });
  return (seconds) => format.format(seconds * 1000);
}

export const moment = dates({ dateStyle: "medium", timeStyle: "short" });
export const timeOfDay = dates({ timeStyle: "medium" });

/** An open end is null. */
export function period(start, end) {
  return listed([start != null && `from ${moment(start)}`, end != null && `until ${moment(end)}`], " ");
}

const UNITS = [["d", 86400], ["h", 3600], ["min", 60]];

export function duration(seconds) {
  const [unit, size] = UNITS.find(([, length]) => seconds >= 2 * length) ?? ["s", 1];
  return `${Math.max(Math.floor(seconds / size), 0)} ${unit}`;
}
