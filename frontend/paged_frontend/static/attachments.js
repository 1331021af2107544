// Holds the images that will go with the next message. They come by paste, by drop or from a button.
// An image is a data: URL of the file as it is, since the server scales it as the model needs.

import { byId, setText } from "./dom.js";

const TYPES = ["image/jpeg", "image/png", "image/webp", "image/gif"];
const MOST_BYTES = 23 * 2 ** 20; // In base64, this nearly fills the largest body that the server takes.

let images = [];
let reading = Promise.resolve(); // Files are read one after another, so that they keep their order.

export function attachedImages() {
  return images;
}

/** Resolves when every file that has been added is among the images. */
export function whenRead() {
  return reading;
}

export function setAttachedImages(urls) {
  images = urls;
  byId("attachments").replaceChildren(...images.map(preview));
  byId("attachments").hidden = !images.length;
}

export function thumbnail(url, index) {
  return Object.assign(document.createElement("img"), { src: url, alt: `Image ${index + 1}` });
}

/** Shows the button only for a model that reads images. */
export function offerImages(isOffered) {
  byId("attach").hidden = !isOffered;
}

function preview(url, index) {
  const item = document.createElement("li");
  const remove = Object.assign(document.createElement("button"), { type: "button", textContent: "×" });
  remove.setAttribute("aria-label", `Remove image ${index + 1}`);
  remove.onclick = () => {
    setAttachedImages(images.filter((_, each) => each !== index));
    byId("prompt").focus();
  };
  item.append(thumbnail(url, index), remove);
  return item;
}

export function showAttachmentProblem(text) {
  setText(byId("attachment-problem"), text);
  byId("attachment-problem").hidden = !text;
}

function problemWith(file) {
  if (byId("attach").hidden) return "This model does not read images.";
  if (!TYPES.includes(file.type)) return `${file.name} is not a JPEG, PNG, WebP or GIF image.`;
  if (file.size > MOST_BYTES) return `${file.name} is larger than ${MOST_BYTES / 2 ** 20} MiB.`;
  return "";
}

function dataUrlOf(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = reject;
    reader.readAsDataURL(file);
  });
}

function addFiles(files) {
  showAttachmentProblem(files.map(problemWith).find(Boolean) ?? "");
  for (const file of files.filter((file) => !problemWith(file))) {
    reading = reading
      .then(() => dataUrlOf(file))
      .then((url) => setAttachedImages([...images, url]))
      .catch(() => showAttachmentProblem(`${file.name} could not be read.`));
  }
  byId("prompt").focus();
}

byId("files").accept = TYPES.join(",");
byId("attach").onclick = () => byId("files").click();

byId("files").onchange = ({ target }) => {
  addFiles([...target.files]);
  target.value = ""; // so that the same file can be picked again
};

byId("prompt").onpaste = (event) => {
  const { files, types } = event.clipboardData;
  // Office programs copy a picture of the text along with it, and then the text is what is meant.
  if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
  event.preventDefault();
  addFiles([...files]);
};

document.ondragover = (event) => {
  if (event.dataTransfer.types.includes("Files")) event.preventDefault();
};

document.ondrop = (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault(); // or the browser would leave the page to show the file
  addFiles([...event.dataTransfer.files]);
};
