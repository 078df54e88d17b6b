// The pieces that the panels share.

import { h } from "./dom.js";
import { number } from "./formats.js";

export const TONES = ["bad", "busy", "good", "idle"];

/** A button that merges `change` into the viewer's choices. */
export function choice(spec, change, attributes, ...children) {
  return h(`button${spec}`, { "data-choose": JSON.stringify(change), ...attributes }, children);
}

/** A button that sets the filter `name` to `value`, or clears it if it has that value. */
export function nodeFilter(spec, choices, name, value, ...children) {
  const isChosen = choices[name] === value;
  const change = { [name]: isChosen ? "" : value, nodes: 0 };
  return choice(spec, change, { "data-key": value, "aria-pressed": String(isChosen) }, children);
}

/** A button that opens or closes the row `value`. The choice `name` holds the one that is open. */
export function opener(spec, choices, name, value, ...children) {
  const isOpen = choices[name] === value;
  return choice(spec, { [name]: isOpen ? "" : value }, { "aria-expanded": String(isOpen) }, children);
}

/** `options` each have a `label`, a `change` and `isChosen`. */
export function switcher(title, options) {
  const buttons = options.map(({ label, change, isChosen }) =>
    choice("", change, { "aria-pressed": String(isChosen) }, label));
  return h(".switch", { role: "group", "aria-label": title }, buttons);
}

/** `parts` are pairs of a class and a size. */
export function bar(parts) {
  const segments = parts.filter(([, size]) => size > 0);
  return h("span.bar", null, segments.map(([kind, size]) => h(`i.${kind}`, { style: { flexGrow: size } })));
}

export const pill = (row) => h(`span.pill.${TONES[row.tone]}`, null, row.state);
export const name = (text) => h("bdi.name", null, text);
export const detail = (text) => text && h("p.detail", null, text);
export const figure = (...children) => h("span.figure", null, children);
export const strong = (text) => h("strong", null, text);
export const top = (...children) => h("span.top", null, children);

export function heading(title, note, ...tools) {
  return h(".heading", null, h("h2", null, title), h("span.note", null, note), tools);
}

/** A page of a list, or null if the list is empty. */
export function rows(page, draw, keyOf = (row) => row.name) {
  if (!page.total) return null;
  return h("ul.rows", null, page.rows.map((row) => h("li", { "data-key": keyOf(row) }, draw(row))));
}

/** Its buttons are never `disabled`, which would take the focus from them. */
export function pager(list, { total, number: page, size }) {
  if (total <= size) return null;
  const last = Math.min((page + 1) * size, total);
  const button = (label, sign, to, isOff) =>
    choice("", { [list]: to }, { "aria-label": label, "aria-disabled": String(isOff) }, sign);
  return h("nav.pager", { "aria-label": `Pages of ${list}` },
    `${number(page * size + 1)}–${number(last)} of ${number(total)}`,
    button("Previous page", "‹", page - 1, page === 0),
    button("Next page", "›", page + 1, last === total));
}

/** What an empty list says: that its components are off, that the search hides it, or `otherwise`. */
export function empty(view, choices, components, otherwise) {
  if (components.length && !components.some((one) => view.components.includes(one))) {
    return h("p.empty", null, "Switched off.");
  }
  return h("p.empty", null, choices.q ? "Nothing matches." : otherwise);
}

/** A table in a frame that the keyboard can scroll. `lines` are its rows. */
export function table(title, headers, lines) {
  const head = h("tr", null, headers.map((text) => h("th", { scope: "col" }, text)));
  return h(".scroll", { tabindex: 0, role: "group", "aria-label": title },
    h("table", null, h("thead", null, head), h("tbody", null, lines)));
}
