// What a tab keeps across a reload: { draft, settings: { name: text }, turns }. chat.js describes a turn.

const KEY = "chat";

export function loadChat() {
  const empty = { draft: "", settings: {}, turns: [] };
  return { ...empty, ...JSON.parse(sessionStorage.getItem(KEY)) };
}

/** Returns false if the chat is over the browser's quota, which is about 5 MB. */
export function saveChat(chat) {
  try {
    sessionStorage.setItem(KEY, JSON.stringify(chat));
    return true;
  } catch {
    return false;
  }
}
