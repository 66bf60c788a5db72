// What the page's scripts share. Strings reach the page only as text nodes and attribute values, never as markup.
"use strict";

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);

// A child that is false, null or empty is left out, so that a caller can write `condition && child`.
function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children.filter(Boolean));
  return node;
}

// A name from the data, whose direction must not reorder its neighbours.
const isolated = (name) => element("bdi", "", name);

const RIGHT_TO_LEFT = /[\p{sc=Arabic}\p{sc=Hebrew}\p{sc=Syriac}\p{sc=Thaana}\p{sc=Nko}\p{sc=Adlam}]/gu;
// The group makes `split` keep these words, with their vowel marks and with Arabic's punctuation.
const RIGHT_TO_LEFT_WORD = new RegExp(`((?:${RIGHT_TO_LEFT.source}\\p{M}*|[،؛؟ـ])+)`, "u");
// Roles, tags and LaTeX commands are Latin in any language, and often come first, which misleads dir="auto".
const SCAFFOLDING = /^(?:system|user|assistant|tool):|<\/?\w{1,30}>|\\[a-z]{1,30}/gm;
const SENTENCE_MARKS = /[\s.,:;!?"«»]/;
const BRACKETS = ["()", "[]", "{}"];

function direction(text) {
  const words = text.replace(SCAFFOLDING, "");
  const letters = words.match(/\p{L}/gu)?.length ?? 0;
  const rightToLeftLetters = words.match(RIGHT_TO_LEFT)?.length ?? 0;
  if (!letters) return "";
  return 2 * rightToLeftLetters >= letters ? "rtl" : "ltr";
}

// Whether a character at one end of a formula is punctuation of the sentence around it. A bracket is, unless its
// partner is in the formula too.
function belongsToSentence(character, formula) {
  const pair = BRACKETS.find((brackets) => brackets.includes(character));
  if (!pair) return SENTENCE_MARKS.test(character);
  return !formula.includes(pair.replace(character, ""));
}

// What stands between right-to-left words: a number, a formula or Latin words, which must run left to right as a whole.
function betweenWords(text) {
  if (!/[\p{L}\d]/u.test(text) || RIGHT_TO_LEFT_WORD.test(text)) return [text];
  let start = 0;
  let end = text.length;
  while (belongsToSentence(text[start], text) && !/^\.\d/.test(text.slice(start, start + 2))) start++;
  while (belongsToSentence(text[end - 1], text)) end--;
  const formula = isolated(text.slice(start, end));
  formula.dir = "ltr";
  return [text.slice(0, start), formula, text.slice(end)];
}

// Text from the data or the model. Each line runs in the direction of most of its letters.
function textBlock(className, text) {
  if (!RIGHT_TO_LEFT_WORD.test(text)) return element("pre", className, text);
  const block = element("pre", className);
  block.dir = direction(text);
  for (const line of text.split(/(?<=\n)/)) {
    const node = element("span", "line", ...line.split(RIGHT_TO_LEFT_WORD).flatMap(betweenWords));
    node.dir = direction(line);
    block.append(node);
  }
  return block;
}
