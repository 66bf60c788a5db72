// Draws the samples, and keeps their filters in the address.
"use strict";

const PAGE_GROUPS = 10;
const LABELLED_BOXES = 8; // more labels than this would hide a small picture
const NO_TAG = "(none)";
const { groups, images } = data;
const filters = [...byId("filters").querySelectorAll("select")];
const severalRuns = !byId("filters").elements.run.parentNode.hidden;
// A view is what one card shows: a group, or one row in two evaluations.
const singles = groups.map((group) => ({ groups: [group] }));
const pairs = data.pairs.map((pair) => ({ ...pair, groups: pair.groups.map((index) => groups[index]) }));

const decimal = (value) => (value === null ? "–" : value.toFixed(3));
const moment = (group) => {
  if (severalRuns) return group.step ? `${group.run}, step ${group.step}` : group.run;
  return group.step ? `After step ${group.step}` : "Before training";
};

function box([label, x1, y1, x2, y2], kind) {
  const node = element("div", `box ${kind}`, label && element("span", "", isolated(label)));
  const percent = (value) => Math.min(100, Math.max(0, value / 10));
  const [left, right] = [percent(x1), percent(x2)].sort((a, b) => a - b);
  const [top, bottom] = [percent(y1), percent(y2)].sort((a, b) => a - b);
  node.style.inset = `${top}% ${100 - right}% ${100 - bottom}% ${left}%`;
  node.classList.toggle("point", left === right && top === bottom);
  node.classList.toggle("at-edge", kind === "true" ? bottom > 90 : top < 10);
  node.title = label ? `${kind}: ${label}` : kind;
  return node;
}

function enlarge(small) {
  const large = element("div", "picture", ...small.cloneNode(true).children);
  const { width, height } = small.getBoundingClientRect();
  large.style.width = `min(94vw, ${(88 * width) / height}vh)`;
  byId("enlarged").replaceChildren(large, element("button", "", "Close"));
  byId("enlarged").showModal();
}

function picture(name, trueBoxes, predictedBoxes) {
  let image = element("div", "missing quiet", "No picture was saved");
  if (Object.hasOwn(images, name)) {
    image = Object.assign(element("img"), { alt: "What the model saw", src: `data:image/jpeg;base64,${images[name]}` });
  }
  const boxes = [
    ...(trueBoxes ?? []).map((found) => box(found, "true")),
    ...(predictedBoxes ?? []).map((found) => box(found, "predicted")),
  ];
  const node = Object.assign(element("button", "picture", image, ...boxes), { title: "Enlarge" });
  node.classList.toggle("crowded", boxes.length > LABELLED_BOXES);
  node.addEventListener("click", () => enlarge(node));
  return node;
}

function verdict(completion) {
  const badge = element("b", `badge ${completion.result}`, completion.result);
  return element("div", "verdict", badge, ` reward ${decimal(completion.reward)}`);
}

const labelled = (label, block) => element("div", "", element("span", "quiet", label), block);
const hasBoxes = (group) => Boolean(group.true_boxes) || group.completions.some((completion) => completion.boxes);

function completionMatches(completion, { result, symptom }) {
  return [completion.result, ""].includes(result) && (symptom !== "truncated" || completion.finish_reason === "length");
}

function turnWithCalls({ text, calls }) {
  const replies = calls.map(({ name, reply, error, images: names }) =>
    element(
      "div",
      "call",
      element("span", "quiet", "Reply", name && " from ", name && isolated(name)),
      ...names.map((file) => picture(file)),
      error ? textBlock("error", error) : reply && textBlock("reply", reply),
    ),
  );
  return element("div", "turn", textBlock("response", text), ...replies);
}

function completionCard(group, completion, wanted, title) {
  const { advantage, answer, boxes, box_count: boxCount } = completion;
  const facts = [
    advantage !== null && `advantage ${advantage > 0 ? "+" : ""}${decimal(advantage)}`,
    ...Object.entries(completion.parts).map(([name, value]) => `${name} ${decimal(value)}`),
    completion.token_count > 0 && `${completion.token_count} tokens`,
    completion.finish_reason === "length" && "hit the length limit",
    boxCount > (boxes?.length ?? 0) && `${boxes.length} of ${boxCount} boxes drawn`,
  ];
  const extracted = answer ? textBlock("answer", answer) : element("pre", "answer quiet", "none found");
  const card = element(
    "div",
    "completion",
    title && element("b", "", isolated(title)),
    verdict(completion),
    hasBoxes(group) && picture(group.images[0], group.true_boxes, boxes),
    // Where boxes are the answer, the picture shows both sides.
    (answer || !boxCount) &&
      element("div", "against", labelled("Answer", extracted), labelled("Truth", textBlock("truth", group.truth))),
    ...completion.turns.map(turnWithCalls),
    !completion.ends_in_call && textBlock("response", completion.response),
    completion.error && textBlock("error", completion.error),
    element("div", "quiet", ...facts.filter(Boolean).flatMap((fact) => [element("span", "part", fact), " "])),
  );
  card.classList.toggle("dimmed", !completionMatches(completion, wanted));
  return card;
}

function groupCard(view, wanted) {
  const group = view.groups.at(-1);
  const file = isolated(group.file.split("/").at(-1));
  const place = element("span", "quiet", isolated(group.tag), group.tag && " · ", file, ` row ${group.row}`);
  place.title = group.file;
  const cut = (count, total, noun) => count < total && ` · ${count} of ${total} ${noun}`;
  const when = view.name ?? `${severalRuns ? `${group.run} · ` : ""}${group.source}, step ${group.step}`;
  const cuts = [
    cut(group.completions.length, group.completion_count, "completions"),
    cut(group.images.length, group.image_count, "images"),
  ];
  const question = element(
    "div",
    "question",
    ...group.images.slice(hasBoxes(group) ? 1 : 0).map((name) => picture(name)),
    labelled("Prompt", textBlock("prompt", group.prompt)),
    hasBoxes(group) && labelled("Ground truth", textBlock("truth", group.truth)),
  );
  const cards = view.groups.flatMap((half) =>
    half.completions.map((completion) => completionCard(half, completion, wanted, view.name && moment(half))),
  );
  const title = [isolated(group.domain), " · ", isolated(when), view.flip && ` · ${view.flip}`, " "];
  const heading = element("h3", "", ...title, place, element("span", "quiet", ...cuts));
  return element("article", "group", heading, question, element("div", "completions", ...cards));
}

function drawStrip() {
  const columns = data.strip.map((column) => column.map((index) => groups[index]));
  byId("boxes").hidden = !columns.length;
  columns[0]?.forEach((first, half) => {
    const cells = columns.map((column) => {
      const { images: names, true_boxes: truth, completions } = column[half];
      return element("div", "cell", picture(names[0], truth, completions[0].boxes), verdict(completions[0]));
    });
    const title = element("b", "moment", (severalRuns || columns[0].length > 1) && moment(first));
    byId("strip").append(element("div", "row", title, ...cells));
  });
}

let waiting = [];
const chosenFilters = () => Object.fromEntries(filters.map((select) => [select.name, select.value]));

function showMore() {
  const wanted = chosenFilters();
  byId("groups").append(...waiting.splice(0, PAGE_GROUPS).map((view) => groupCard(view, wanted)));
  byId("more").hidden = !waiting.length;
}

function applyFilters() {
  const wanted = chosenFilters();
  const allows = (name, ...values) => ["", ...values].includes(wanted[name]);
  const matches = (view) => (group) =>
    allows("run", group.run) &&
    allows("source", group.source, view.name) &&
    allows("step", String(group.step)) &&
    allows("domain", group.domain) &&
    allows("tag", group.tag || NO_TAG) &&
    allows("symptom", ...group.symptoms) &&
    allows("flip", view.flip) &&
    group.completions.some((completion) => completionMatches(completion, wanted));
  const paired = wanted.flip || pairs.some((pair) => pair.name === wanted.source);
  waiting = (paired ? pairs : singles).filter((view) => view.groups.some(matches(view)));
  byId("count").value = `Matches: ${waiting.length}`;
  byId("groups").replaceChildren();
  showMore();
}

function readAddress() {
  const state = new URLSearchParams(location.hash.slice(1));
  for (const select of filters) {
    const value = state.get(select.name) ?? "";
    // A step that this page lacks must show nothing, not everything.
    if (![...select.options].some((option) => option.value === value)) select.add(new Option(value, value));
    select.value = value;
  }
  applyFilters();
  scrollToFiltered();
}

function scrollToFiltered() {
  if (filters.some((select) => select.value)) byId("samples").scrollIntoView();
}

function writeAddress() {
  const chosen = Object.entries(chosenFilters()).filter(([, value]) => value);
  history.replaceState(null, "", `#${new URLSearchParams(chosen)}`);
  applyFilters();
}

const distinct = (values) => [...new Set(values)];
const choices = {
  run: distinct(groups.map((group) => group.run)).sort(),
  source: [...distinct(groups.map((group) => group.source)).sort(), ...distinct(pairs.map((pair) => pair.name))],
  step: distinct(groups.map((group) => group.step)),
  domain: distinct(groups.map((group) => group.domain)).sort(),
  tag: distinct(groups.map((group) => group.tag || NO_TAG)).sort(),
  result: ["right", "wrong", "error"],
  symptom: data.symptoms,
  flip: data.flips,
};
for (const select of filters) {
  select.append(new Option("all", ""), ...choices[select.name].map((value) => new Option(value, value)));
  select.addEventListener("change", writeAddress);
}
byId("more").addEventListener("click", showMore);
byId("enlarged").addEventListener("click", () => byId("enlarged").close());
addEventListener("hashchange", readAddress);
// A link to the address that the page already has fires no hashchange.
addEventListener("click", (event) => event.target.closest("a")?.hash === location.hash && readAddress());
// Pictures and charts above the samples take their sizes late.
addEventListener("load", () => requestAnimationFrame(scrollToFiltered));
drawStrip();
readAddress();
