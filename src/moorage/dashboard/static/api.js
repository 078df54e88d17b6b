// The token, and the requests that carry it.

const PATIENCE_MS = 15000;
const LONGEST_ERROR = 300;

/** The token is missing or opens nothing, so asking again is of no use. */
export class Refused extends Error {}

export function keepToken(token) {
  sessionStorage.setItem("token", token);
}

export function forgetToken() {
  sessionStorage.removeItem("token");
}

/** Empty values are left out. */
export function encoded(values) {
  return new URLSearchParams(Object.entries(values).filter(([, value]) => value)).toString();
}

export async function ask(route, question, signal) {
  const token = sessionStorage.getItem("token");
  if (!token) throw new Refused("");
  if (!/^[!-~]+$/.test(token)) throw new Refused("the token is not valid");

  const reply = await fetch(`${route}?${encoded(question)}`, {
    headers: { Authorization: `Bearer ${token}` },
    signal: AbortSignal.any([signal, AbortSignal.timeout(PATIENCE_MS)]),
  });
  if (reply.ok) return reply.json();
  const message = (await reply.text()).slice(0, LONGEST_ERROR).trim();
  throw reply.status === 401 || reply.status === 403 ? new Refused(message) : new Error(message);
}
