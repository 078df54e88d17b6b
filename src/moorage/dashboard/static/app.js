// Asks for a view every two seconds while the page can be seen, and draws it.
//
// A panel is a function from the view and the viewer's choices to elements: see dom.js.
// A button only changes the choices, which live in the address: see choices.js.

import { Refused, ask } from "./api.js";
import { showAlarms } from "./alarms.js";
import { charts } from "./charts.js";
import { asked, changed, isSameQuestion, readAddress, writeAddress } from "./choices.js";
import { cloud } from "./cloud.js";
import { byId, keepingFocus, show } from "./dom.js";
import { forgetExplanation, refreshExplanation } from "./explanation.js";
import { faults, functions, rollouts } from "./lists.js";
import { nodes } from "./nodes.js";
import { racks } from "./racks.js";
import { onSignIn, showSignedIn, signOut } from "./sign-in.js";
import { summary } from "./summary.js";
import { team, teams } from "./teams.js";
import { timeline } from "./timeline.js";
import { waiting } from "./waiting.js";

const EVERY_MS = 2000;
const TYPING_MS = 150;
const PANELS = {
  team, summary, charts, waiting, racks, nodes, timeline, teams, faults, cloud, rollouts, functions,
};

/** What the viewer wants to see. */
let choices;
/** The last view, and the question that it answers. */
let answer;
/** Why the last request failed, if it did. */
let failure = "";
let request;
let timer;

function openAddress() {
  choices = readAddress();
  byId("search").value = choices.q;
  writeAddress(choices);
  refresh();
}

function choose(change) {
  const before = choices;
  choices = changed(choices, change);
  byId("search").value = choices.q;
  writeAddress(choices);
  draw();
  if (isSameQuestion(before, choices)) {
    explainOpenRow();
  } else {
    stopAsking();
    timer = setTimeout(refresh, "q" in change ? TYPING_MS : 0);
  }
}

function stopAsking() {
  request?.abort();
  clearTimeout(timer);
}

async function refresh() {
  stopAsking();
  request = new AbortController();
  const { signal } = request;
  const question = asked(choices);
  try {
    answer = { view: await ask("view", question, signal), question };
    failure = "";
  } catch (error) {
    if (signal.aborted) return;
    if (error instanceof Refused) return leave(error.message);
    failure = error.message;
  }
  timer = setTimeout(refreshIfSeen, EVERY_MS);
  draw();
  if (!failure) explainOpenRow();
}

function refreshIfSeen() {
  if (!document.hidden && byId("sign-in").hidden) refresh();
}

async function explainOpenRow() {
  if (await refreshExplanation(choices)) draw();
}

function draw() {
  const filtersWait = !answer || !isSameQuestion(answer.question, choices);
  showAlarms(answer?.view, failure, filtersWait);
  if (!answer) return;
  showSignedIn(true);
  // Headings and pressed buttons go by the question that the rows answer, not by one that is still open.
  const drawn = { ...choices, ...answer.question };
  keepingFocus(() => {
    for (const [id, panel] of Object.entries(PANELS)) {
      show(byId(id), panel(answer.view, drawn));
    }
  });
}

function leave(why) {
  stopAsking();
  forgetExplanation();
  answer = undefined;
  failure = "";
  for (const id of [...Object.keys(PANELS), "alarms", "pulse"]) {
    show(byId(id));
  }
  signOut(why, choices.namespace);
}

onSignIn((namespace) => {
  choices = changed(choices, { namespace });
  writeAddress(choices);
  refresh();
});
byId("sign-out").addEventListener("click", () => leave(""));
byId("search").addEventListener("input", (event) => choose({ q: event.target.value }));
document.querySelector("main").addEventListener("click", (event) => {
  const button = event.target.closest("[data-choose]");
  if (button && button.getAttribute("aria-disabled") !== "true") {
    choose(JSON.parse(button.dataset.choose));
  }
});
document.addEventListener("visibilitychange", refreshIfSeen);
window.addEventListener("hashchange", openAddress);
openAddress();
