// Filters the samples, and keeps the filters in the address.
"use strict";

const PAGE_GROUPS = 10;
const NO_TAG = "(none)";
const filters = [...byId("filters").querySelectorAll("select")];
const singles = data.groups.map((group) => ({ groups: [group] }));
const pairs = data.pairs.map((pair) => ({ ...pair, groups: pair.groups.map((index) => data.groups[index]) }));
let waitingViews = []; // These match the filters, and are not drawn yet.

const chosenFilters = () => Object.fromEntries(filters.map((select) => [select.name, select.value]));
const isFiltered = () => filters.some((select) => select.value);

function showMore() {
  const wanted = chosenFilters();
  for (const view of waitingViews.splice(0, PAGE_GROUPS)) byId("groups").append(groupCard(view, wanted));
  byId("more").hidden = !waitingViews.length;
}

function groupMatches(view, group, wanted) {
  const allows = (name, ...values) => !wanted[name] || values.includes(wanted[name]);
  return (
    allows("run", group.run) &&
    allows("source", group.source, view.name) &&
    allows("step", String(group.step)) &&
    allows("domain", group.domain) &&
    allows("tag", group.tag || NO_TAG) &&
    allows("file", group.file) &&
    allows("row", String(group.row)) &&
    allows("symptom", ...group.symptoms) &&
    allows("flip", view.flip) &&
    group.completions.some((completion) => completionMatches(completion, wanted))
  );
}

function applyFilters() {
  const wanted = chosenFilters();
  const wantsPairs = wanted.flip || pairs.some((pair) => pair.name === wanted.source);
  const views = wantsPairs ? pairs : singles;
  waitingViews = views.filter((view) => view.groups.some((group) => groupMatches(view, group, wanted)));
  byId("count").value = `Matches: ${waitingViews.length}`;
  byId("clear").disabled = !isFiltered();
  // A filter with nothing to choose from, such as the row, shows only while an address sets it.
  for (const select of filters) select.parentNode.hidden = !select.value && !choices[select.name].length;
  byId("groups").replaceChildren();
  showMore();
}

function scrollToFiltered() {
  if (isFiltered()) byId("samples").scrollIntoView();
}

function readAddress() {
  const address = new URLSearchParams(location.hash.slice(1));
  for (const select of filters) {
    const value = address.get(select.name) ?? "";
    // A step that this page lacks must show nothing, not everything.
    if (![...select.options].some((option) => option.value === value)) select.add(new Option(value, value));
    select.value = value;
  }
  applyFilters();
  scrollToFiltered();
}

function changeFilters() {
  const chosen = Object.entries(chosenFilters()).filter(([, value]) => value);
  history.replaceState(null, "", `#${new URLSearchParams(chosen)}`);
  applyFilters();
  const isScrolledPastStart = byId("samples").getBoundingClientRect().top < 0;
  if (isScrolledPastStart) byId("samples").scrollIntoView();
}

function clearFilters() {
  for (const select of filters) select.value = "";
  changeFilters();
}

const distinct = (items, valueOf) => [...new Set(items.map(valueOf))];
const comparisonNames = distinct(pairs, (pair) => pair.name);
const choices = {
  run: severalRuns ? distinct(data.groups, (group) => group.run).sort() : [],
  source: [...distinct(data.groups, (group) => group.source).sort(), ...comparisonNames],
  step: distinct(data.groups, (group) => group.step),
  domain: distinct(data.groups, (group) => group.domain).sort(),
  tag: distinct(data.groups, (group) => group.tag || NO_TAG).sort(),
  file: [],
  row: [],
  result: ["right", "wrong", "error", "ungraded"],
  symptom: data.symptoms,
  flip: pairs.length ? data.flips : [],
};
for (const select of filters) {
  select.add(new Option("all", ""));
  for (const value of choices[select.name]) select.add(new Option(value, value));
  select.addEventListener("change", changeFilters);
}
byId("clear").addEventListener("click", clearFilters);
byId("more").addEventListener("click", showMore);
addEventListener("hashchange", readAddress);
addEventListener("click", (event) => {
  // A link to the address that the page already has fires no hashchange.
  if (event.target.closest("a")?.hash === location.hash) readAddress();
});
// Pictures and charts above the samples take their sizes late.
addEventListener("load", () => requestAnimationFrame(scrollToFiltered));
readAddress();
