// The pieces and formats that the panels share.

import { h } from "./dom.js";

export const TONES = ["bad", "busy", "good", "idle"];

export const number = new Intl.NumberFormat("en", { maximumFractionDigits: 2 }).format;
export const dollars = new Intl.NumberFormat("en", { style: "currency", currency: "USD" }).format;
export const count = (n, noun) => `${number(n)} ${noun}${n === 1 ? "" : "s"}`;
export const capital = (word) => word[0].toUpperCase() + word.slice(1);

export function dates(options) {
  const format = new Intl.DateTimeFormat(undefined, { hourCycle: "h23", ...options });
  return (seconds) => format.format(seconds * 1000);
}
const moment = dates({ dateStyle: "medium", timeStyle: "short" });

/** An open end is null. */
export function period(start, end) {
  return [start != null && `from ${moment(start)}`, end != null && `until ${moment(end)}`].filter(Boolean).join(" ");
}

export function age(seconds) {
  const [unit, size] = [["d", 86400], ["h", 3600], ["min", 60]].find(([, s]) => seconds >= 2 * s) ?? ["s", 1];
  return `${Math.max(Math.floor(seconds / size), 0)} ${unit}`;
}

/** A button that merges `change` into the viewer's choices: see app.js. */
export function choice(spec, change, attributes, ...children) {
  return h(`button${spec}`, { "data-choose": JSON.stringify(change), ...attributes }, children);
}

/** `parts` are pairs of a class and a size. */
export function bar(parts) {
  const segments = parts.filter(([, size]) => size > 0);
  return h(".bar", null, segments.map(([kind, size]) => h(`i.${kind}`, { style: { flexGrow: size } })));
}

export const pill = (row) => h(`span.pill.${TONES[row.tone]}`, null, row.state);
export const name = (text) => h("bdi.name", { title: text }, text);
export const detail = (text) => text && h("p.detail", { title: text }, text);

export function heading(title, note, ...tools) {
  return h(".heading", null, h("h2", null, title), h("span.note", null, note), tools);
}

export function pager(list, { total, number: page, size }) {
  if (total <= size) return null;
  const last = Math.min((page + 1) * size, total);
  return h("nav.pager", { "aria-label": `Pages of ${list}` },
    `${number(page * size + 1)}–${number(last)} of ${number(total)}`,
    choice("", { [list]: page - 1 }, { disabled: page === 0, "aria-label": "Previous page" }, "‹"),
    choice("", { [list]: page + 1 }, { disabled: last === total, "aria-label": "Next page" }, "›"));
}

/** What an empty list says: that its jobs are off, that the search hides it, or `otherwise`. */
export function empty(view, choices, jobs, otherwise) {
  const off = jobs.length && !jobs.some((job) => view.jobs.includes(job));
  return h("p.empty", null, off ? "Switched off." : choices.q ? "Nothing matches." : otherwise);
}
