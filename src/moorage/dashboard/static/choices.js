// The viewer's search, filters and pages. The address's fragment holds them, so that a view can be linked to.

import { encoded, keepToken } from "./api.js";
import { STATE_NAMES } from "./states.js";

const LONGEST_TEXT = 512;
const LAST_PAGE = 1_000_000;

const PAGES = [
  "nodes", "racks", "teams", "waiting", "timeline", "pools", "rentals", "faults", "rollouts", "functions",
];
const FILTERS = ["q", "team", "namespace", "state", "model", "level", "rack", "past"];
/** What the controller is asked. */
const ASKED = [...FILTERS, ...PAGES];
/** These only change how its answer is drawn. */
const DRAWN = ["open", "why", "lane", "range", "figures"];

/** The values that a choice may have, where they are few. */
const ALLOWED = { state: STATE_NAMES, past: ["hour"], range: ["day", "week", "month"] };

/** A token is taken out of the address, and a choice that makes no sense is dropped. */
export function readAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  if (given.get("token")) keepToken(given.get("token"));
  const choices = {};
  for (const name of [...ASKED, ...DRAWN]) {
    const text = given.get(name) ?? "";
    choices[name] = PAGES.includes(name) ? pageNumber(text) : checked(name, text);
  }
  return choices;
}

function pageNumber(text) {
  return /^[0-9]+$/.test(text) && Number(text) <= LAST_PAGE ? Number(text) : 0;
}

function checked(name, text) {
  const isAllowed = ALLOWED[name]?.includes(text) ?? text.length <= LONGEST_TEXT;
  return isAllowed ? text : "";
}

export function writeAddress(choices) {
  const fragment = encoded(choices);
  history.replaceState(null, "", location.pathname + (fragment && `#${fragment}`));
}

/** Another search or team begins every list at its first page. */
export function changed(choices, change) {
  const next = { ...choices };
  if ("q" in change || "team" in change) {
    for (const list of PAGES) next[list] = 0;
  }
  return Object.assign(next, change);
}

export function asked(choices) {
  return Object.fromEntries(ASKED.map((name) => [name, choices[name]]));
}

export function isSameQuestion(one, other) {
  return ASKED.every((name) => one[name] === other[name]);
}
