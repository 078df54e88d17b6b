// The banners, and the sign of life. Old figures must never pass for new ones.

import { byId, h, show } from "./dom.js";
import { count, timeOfDay } from "./formats.js";

const FILTERS_WAIT = "Your new search or filter waits for the controller. The rows below are from before it.";

export function showAlarms(view, failure, filtersWait) {
  const alarms = failure ? aboutFailure(view, failure, filtersWait) : aboutFleet(view);
  show(byId("alarms"), alarms.filter(Boolean).map((text) => h("p.alarm", null, text)));
  document.querySelector("main").classList.toggle("stale", Boolean(failure));
  if (view || failure) {
    byId("pulse").className = failure ? "bad" : "good";
    show(byId("pulse"), failure ? "Not live" : "Live");
  }
}

function aboutFailure(view, failure, filtersWait) {
  const since = view ? `What you see is from ${timeOfDay(view.now)}. ` : "";
  return [`${since}No new figures from the controller: ${failure}`, view && filtersWait && FILTERS_WAIT];
}

function aboutFleet(view) {
  if (!view) return [];
  const advice = view.isAdministrator ? "Run moorage audit." : "Tell an administrator.";
  return [
    view.overbooked && `More runs than fits on ${count(view.overbooked, "card")}. ${advice}`,
    view.stale.length && `The controller cannot watch ${view.stale.join(", ")}, so they may be out of date.`,
  ];
}
