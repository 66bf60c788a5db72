// Draws one group of samples as a card, and the strip of boxes before and after.
"use strict";

// These symptoms belong to single completions. The others belong to a whole group.
const COMPLETION_SYMPTOMS = ["truncated", "failed call", "out of turns", "truth not rewarded"];
const SCALE_NOTE =
  "Both are on one scale, from 0 to 1000 across the image. The response and the data file may each use another.";
const severalRuns = document.body.classList.contains("several");

const decimal = (value) => (value === null ? "–" : value.toFixed(3));
const signed = (value) => (value > 0 ? `+${decimal(value)}` : decimal(value));
const labelled = (label, block) => element("div", "", element("span", "quiet", label), block);
const hasBoxes = (group) => Boolean(group.true_boxes) || group.completions.some((completion) => completion.boxes);

function moment(group) {
  if (severalRuns) return group.step ? `${group.run}, step ${group.step}` : group.run;
  return group.step ? `After step ${group.step}` : "Before training";
}

function completionMatches(completion, { result, symptom }) {
  if (result && completion.result !== result) return false;
  return !COMPLETION_SYMPTOMS.includes(symptom) || completion.symptoms.includes(symptom);
}

function verdict(completion) {
  const badge = element("b", `badge ${completion.result}`, completion.result);
  return element("div", "verdict", badge, ` reward ${decimal(completion.reward)}`);
}

function factList(facts) {
  const list = element("div", "quiet");
  for (const fact of facts) list.append(element("span", "part", fact), " ");
  return list;
}

// What a tool returned for one call, or what an environment showed after the turn.
function replyBlock({ tool, text, error, images }) {
  const label = element("span", "quiet", tool === undefined ? "Observation" : "Reply");
  if (tool) label.append(" from ", isolated(tool));
  const block = element("div", "call", label, ...images.map((name) => picture(name)));
  if (error) block.append(textBlock("error", error));
  else if (text.trim()) block.append(textBlock("reply", text));
  return block;
}

function turnBlock(turn, index) {
  const facts = [];
  if (turn.reward) facts.push(`reward ${signed(turn.reward)}`);
  if (turn.success !== null) facts.push(turn.success ? "success" : "no success");
  if (turn.done) facts.push("done");
  const heading = element("div", "turn-heading", element("b", "", `Turn ${index + 1}`), factList(facts));
  return element("div", "turn", heading, textBlock("response", turn.text), ...turn.replies.map(replyBlock));
}

function boxesAsText(boxes) {
  const lines = boxes.map(([label, ...corners]) => `[${corners.map(Math.round).join(", ")}] ${label}`.trim());
  return lines.join("\n") || "no boxes";
}

function answerBesideTruth(group, completion) {
  const sides = (answer, truth) => {
    const answerBlock = answer ? textBlock("answer", answer) : element("pre", "answer quiet", "none found");
    return element("div", "against", labelled("Answer", answerBlock), labelled("Truth", textBlock("truth", truth)));
  };
  if (group.true_boxes && completion.box_count) {
    // The model may count in pixels of the resized image, and the data in those of the original.
    const block = sides(boxesAsText(completion.boxes), boxesAsText(group.true_boxes));
    block.append(element("small", "quiet", SCALE_NOTE));
    return block;
  }
  const isEpisodeWithNoTruth = completion.turns.length && group.truth === "null";
  return isEpisodeWithNoTruth ? null : sides(completion.answer, group.truth);
}

function completionFacts(completion) {
  const facts = [];
  if (completion.advantage !== null) facts.push(`advantage ${signed(completion.advantage)}`);
  for (const [name, value] of Object.entries(completion.parts)) facts.push(`${name} ${decimal(value)}`);
  if (completion.token_count) facts.push(`${completion.token_count} tokens`);
  if (completion.symptoms.includes("truncated")) facts.push("hit the length limit");
  if (completion.symptoms.includes("out of turns")) facts.push("ran out of turns");
  const drawnBoxes = completion.boxes?.length ?? 0;
  if (completion.box_count > drawnBoxes) facts.push(`${drawnBoxes} of ${completion.box_count} boxes drawn`);
  return facts;
}

function completionCard(group, completion, wanted, title) {
  const card = element(
    "div",
    "completion",
    title && element("b", "", isolated(title)),
    verdict(completion),
    hasBoxes(group) && picture(group.images[0], group.true_boxes, completion.boxes),
    answerBesideTruth(group, completion),
    ...completion.turns.map(turnBlock),
    completion.response !== null && textBlock("response", completion.response),
    completion.error && textBlock("error", completion.error),
    factList(completionFacts(completion)),
  );
  card.classList.toggle("dimmed", !completionMatches(completion, wanted));
  return card;
}

// The completions that match the filters come first.
function completionCards(group, wanted, title) {
  const matching = group.completions.filter((completion) => completionMatches(completion, wanted));
  const others = group.completions.filter((completion) => !matching.includes(completion));
  return [...matching, ...others].map((completion) => completionCard(group, completion, wanted, title));
}

function rowLink(view, group) {
  const address = { source: view.name ?? group.source, step: group.step, file: group.file, row: group.row };
  if (severalRuns) address.run = group.run;
  const link = element("a", "", `row ${group.row}`);
  link.href = `#${new URLSearchParams(address)}`;
  link.title = "The address of this row, to send with the page";
  return link;
}

function groupHeading(view, group) {
  let when = `${group.source}, step ${group.step}`;
  if (severalRuns) when = `${group.run} · ${when}`;
  const heading = element("h3", "", isolated(group.domain), " · ", isolated(view.name ?? when));
  if (view.flip) heading.append(` · ${view.flip}`);

  const place = element("span", "quiet");
  place.title = group.file;
  if (group.tag) place.append(isolated(group.tag), " · ");
  place.append(isolated(group.file.split("/").at(-1)), " ", rowLink(view, group));
  if (group.completions.length < group.completion_count) {
    place.append(` · ${group.completions.length} of ${group.completion_count} completions`);
  }
  if (group.images.length < group.image_count) place.append(` · ${group.images.length} of ${group.image_count} images`);
  heading.append(" ", place);
  return heading;
}

// A view is what one card shows: a group, or one row in two evaluations, whose comparison has a name.
function groupCard(view, wanted) {
  const group = view.groups.at(-1);
  // With boxes, each completion draws its own on the first image.
  const imageNames = hasBoxes(group) ? group.images.slice(1) : group.images;
  const question = element(
    "div",
    "question",
    ...imageNames.filter((name) => !isClip(name)).map((name) => picture(name)),
    labelled("Prompt", textBlock("prompt", group.prompt)),
    hasBoxes(group) && labelled("Ground truth, as the data file has it", textBlock("truth", group.truth)),
  );
  const cards = view.groups.flatMap((half) => completionCards(half, wanted, view.name && moment(half)));
  const strips = imageNames.filter(isClip).map((name) => picture(name));
  const clips = strips.length > 0 && element("div", "clips", ...strips); // They need the card's whole width.
  const completions = element("div", "completions", ...cards);
  return element("article", "group", groupHeading(view, group), clips, question, completions);
}

// Each column of the strip is a held-out row, in one evaluation or in two.
function drawStrip() {
  byId("boxes").hidden = !data.strip.length;
  const evaluationCount = data.strip[0]?.length ?? 0;
  for (let evaluation = 0; evaluation < evaluationCount; evaluation++) {
    const groups = data.strip.map((column) => data.groups[column[evaluation]]);
    const needsTitle = severalRuns || evaluationCount > 1;
    const row = element("div", "row", element("b", "moment", needsTitle && moment(groups[0])));
    for (const group of groups) {
      const [first] = group.completions;
      row.append(element("div", "cell", picture(group.images[0], group.true_boxes, first.boxes), verdict(first)));
    }
    byId("strip").append(row);
  }
}

drawStrip();
