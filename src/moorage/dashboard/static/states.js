// The six states of a card. A split is hundredths of a card in each, in this order.

import { bar } from "./parts.js";

export const STATES = {
  used: "held by running pods",
  committed: "set aside and idle",
  lent: "set aside, borrowed",
  draining: "maintenance, cordons",
  broken: "unhealthy or down",
  free: "held by nobody",
};
export const STATE_NAMES = Object.keys(STATES);

export const partOf = (split, state) => split[STATE_NAMES.indexOf(state)];
export const splitBar = (split) => bar(STATE_NAMES.map((state) => [state, partOf(split, state)]));

/** Of one card, as "25% used, 75% free". */
export function splitInWords(split) {
  return STATE_NAMES
    .filter((state) => partOf(split, state))
    .map((state) => (partOf(split, state) === 100 ? state : `${partOf(split, state)}% ${state}`))
    .join(", ");
}
