// The form that takes a token.

import { forgetToken, keepToken } from "./api.js";
import { byId } from "./dom.js";

/** `then` is given the namespace that was typed. */
export function onSignIn(then) {
  byId("sign-in").addEventListener("submit", (event) => {
    event.preventDefault();
    keepToken(byId("token").value.trim());
    byId("token").value = "";
    then(byId("namespace").value.trim());
  });
}

export function showSignedIn(isSignedIn) {
  const formHadFocus = byId("sign-in").contains(document.activeElement);
  byId("sign-in").hidden = isSignedIn;
  for (const element of [document.querySelector("main"), byId("search"), byId("sign-out")]) {
    element.hidden = !isSignedIn;
  }
  if (isSignedIn && formHadFocus) byId("search").focus();
}

export function signOut(why, namespace) {
  forgetToken();
  byId("refusal").textContent = why;
  byId("namespace").value = namespace;
  showSignedIn(false);
  byId("token").focus();
}
