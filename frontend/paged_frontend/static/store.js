// What a tab keeps across a reload. It is a stored format: later pages must go on reading every version.
//
// Version 1 is { version, draft, settings: { name: text }, turns: [{ question, thought, answer, figures, ending }] }.
// `figures` and the three before it are text. `ending` is null or { kind: "note" | "error" | "full", text }.

const KEY = "chat";
const VERSION = 1;

function read() {
  try {
    return JSON.parse(sessionStorage.getItem(KEY));
  } catch {
    return null;
  }
}

const found = read();
const isFromLaterPage = found?.version > VERSION; // as after a rollback. It is left for that page

export const kept = found?.version === VERSION ? found : { draft: "", settings: {}, turns: [] };

/** False if it could not be kept. */
export function keep(state) {
  if (isFromLaterPage) return false;
  try {
    sessionStorage.setItem(KEY, JSON.stringify({ version: VERSION, ...state }));
    return true;
  } catch {
    return false; // the browser's quota, of about 5 MB
  }
}
