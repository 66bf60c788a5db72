// Draws pictures with their boxes, and enlarges one.
"use strict";

const LABELLED_BOXES = 8; // More labels than this would hide a small picture.
const ZOOM_FACTOR = 2;
const MAX_ZOOM = 8; // times the width at which the whole picture fits
const viewer = byId("enlarged");
const viewerArea = byId("enlarged-area");

// The corners run from 0 to 1000. `kind` is "true" or "predicted".
function box([label, x1, y1, x2, y2], kind) {
  const percent = (value) => Math.min(100, Math.max(0, value / 10));
  const left = percent(Math.min(x1, x2));
  const right = percent(Math.max(x1, x2));
  const top = percent(Math.min(y1, y2));
  const bottom = percent(Math.max(y1, y2));
  const node = element("div", `box ${kind}`, label && element("span", "", isolated(label)));
  node.style.inset = `${top}% ${100 - right}% ${100 - bottom}% ${left}%`;
  node.classList.toggle("point", left === right && top === bottom);
  node.classList.toggle("at-edge", kind === "true" ? bottom > 90 : top < 10);
  node.title = label ? `${kind}: ${label}` : kind;
  return node;
}

// A clip's picture is a strip of its frames.
function isClip(name) {
  return name.endsWith(".clip.jpg");
}

function savedImage(name) {
  if (!Object.hasOwn(data.images, name)) return element("div", "missing quiet", "No picture was saved");
  const image = element("img");
  image.alt = "What the model saw";
  image.src = `data:image/jpeg;base64,${data.images[name]}`;
  return image;
}

function picture(name, trueBoxes, predictedBoxes) {
  const node = element("button", "picture", savedImage(name));
  node.title = "Enlarge";
  for (const corners of trueBoxes ?? []) node.append(box(corners, "true"));
  for (const corners of predictedBoxes ?? []) node.append(box(corners, "predicted"));
  node.classList.toggle("crowded", node.querySelectorAll(".box").length > LABELLED_BOXES);
  node.addEventListener("click", () => enlarge(node));
  return node;
}

function enlarge(small) {
  viewerArea.replaceChildren(element("div", "picture", ...small.cloneNode(true).children));
  viewer.showModal();
  history.pushState({ enlarged: true }, ""); // Back then closes the picture, and does not leave the page.
  // On a phone the small picture is already as wide as the screen, so fitting it would gain nothing.
  setEnlargedWidth(Math.max(fittingWidth(), ZOOM_FACTOR * small.clientWidth));
}

function fittingWidth() {
  const { width, height } = viewerArea.firstChild.getBoundingClientRect();
  return Math.min(viewerArea.clientWidth, (viewerArea.clientHeight * width) / height);
}

// `focus` is the place on the screen whose part of the picture comes to the middle.
function setEnlargedWidth(widthPixels, focus) {
  const large = viewerArea.firstChild;
  const before = large.getBoundingClientRect();
  const middle = { x: viewerArea.clientWidth / 2, y: viewerArea.clientHeight / 2 };
  const shareAcross = ((focus ?? middle).x - before.left) / before.width;
  const shareDown = ((focus ?? middle).y - before.top) / before.height;
  const fitting = fittingWidth();
  large.style.width = `${Math.min(Math.max(widthPixels, fitting), MAX_ZOOM * fitting)}px`;
  viewerArea.scrollTo(shareAcross * large.clientWidth - middle.x, shareDown * large.clientHeight - middle.y);
}

function zoomEnlarged(factor, focus) {
  setEnlargedWidth(factor * viewerArea.firstChild.clientWidth, focus);
}

viewerArea.addEventListener("click", (event) => {
  if (event.target === viewerArea) viewer.close();
  else zoomEnlarged(ZOOM_FACTOR, event);
});
byId("zoom-in").addEventListener("click", () => zoomEnlarged(ZOOM_FACTOR));
byId("zoom-out").addEventListener("click", () => zoomEnlarged(1 / ZOOM_FACTOR));
byId("close").addEventListener("click", () => viewer.close());
viewer.addEventListener("close", () => {
  if (history.state?.enlarged) history.back();
});
addEventListener("popstate", () => viewer.close());
