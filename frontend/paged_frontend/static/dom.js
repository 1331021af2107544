// Small helpers for the page's elements.

export function byId(id) {
  return document.getElementById(id);
}

/** Leaves an unchanged element alone, so that its text can be selected and a screen reader stays quiet. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** Copies text to the clipboard. `navigator.clipboard` would not do: plain HTTP from another machine has none. */
export function copyText(text) {
  const focused = document.activeElement;
  const box = Object.assign(document.createElement("textarea"), { value: text, readOnly: true, className: "unseen" });
  document.body.append(box);
  box.select();
  const isCopied = document.execCommand("copy");
  box.remove();
  focused.focus();
  return isCopied;
}
