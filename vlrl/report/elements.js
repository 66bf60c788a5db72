// What the page's scripts share. Strings reach the page only as text nodes and attribute values, never as markup.
"use strict";

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  for (const child of children) if (child) node.append(child);
  return node;
}

// A name from the data, whose direction must not reorder its neighbours.
const isolated = (name) => element("bdi", "", name);

const RIGHT_TO_LEFT = /[\p{sc=Arabic}\p{sc=Hebrew}\p{sc=Syriac}\p{sc=Thaana}\p{sc=Nko}\p{sc=Adlam}]/gu;
// Roles, tags and LaTeX commands are Latin in any language, and often come first, which misleads dir="auto".
const SCAFFOLDING = /(^(?:system|user|assistant|tool):|<\/?\w{1,30}>|\\[a-z]{1,30})/gm;

function direction(text) {
  const words = text.replace(SCAFFOLDING, "");
  const count = (pattern) => words.match(pattern)?.length ?? 0;
  const letters = count(/\p{L}/gu);
  return letters ? (2 * count(RIGHT_TO_LEFT) >= letters ? "rtl" : "ltr") : "";
}

// Text from the data or the model. Each line runs in the direction of most of its letters.
function textBlock(className, text) {
  if (text.search(RIGHT_TO_LEFT) < 0) return element("pre", className, text);
  const lines = text.split(/(?<=\n)/).map((line) => {
    const pieces = line.split(SCAFFOLDING).map((piece, index) => (index % 2 ? isolated(piece) : piece));
    return Object.assign(element("span", "line", ...pieces), { dir: direction(line) });
  });
  return Object.assign(element("pre", className, ...lines), { dir: direction(text) });
}
