// The review: a person keeps or drops suspects, and saves that as a CSV file.
// guard/cli/review_page.py describes the data. Names reach the page only as text.
"use strict";

const PAGE = 48;
const data = JSON.parse(document.getElementById("data").textContent);
const $ = (id) => document.getElementById(id);
const count = (number) => number.toLocaleString("en");
const samples = data.groups.flatMap((group) => group.samples);
const steps = [];
let group, place;
let saved = decisions();

function decisions() {
  return samples.map((sample) => sample.decision).join();
}

function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function picture(uri, alt) {
  return make("img", uri ? { src: uri, alt } : { alt: "No picture" });
}

function tally(some) {
  const decided = (decision) => some.filter((sample) => sample.decision === decision).length;
  return [decided("keep"), decided("drop"), decided("")].map(count);
}

function fate(sample) {
  return { keep: "Kept", drop: "Dropped" }[sample.decision] ?? (sample.kept ? "Stays in" : "Left out");
}

// Deciding.

function decide(some, decision) {
  steps.push({ group, place, before: some.map((sample) => [sample, sample.decision]) });
  for (const sample of some) sample.decision = decision;
  showDecisions();
}

function toggle(decision) {
  const sample = group.samples[place];
  decide([sample], sample.decision === decision ? "" : decision);
}

function decideAndGoOn(decision) {
  decide([group.samples[place]], decision);
  go(place + 1);
}

function undo() {
  const step = steps.pop();
  if (!step) return;
  for (const [sample, decision] of step.before) sample.decision = decision;
  openGroup(step.group, step.place);
}

function save() {
  const lines = samples.map((s) => `${s.line},"${s.decision || data.auto[Number(s.kept)]}"`);
  const text = ["\ufeff" + data.header, ...lines, ""].join("\r\n"); // Excel needs the mark to read accents.
  const href = URL.createObjectURL(new Blob([text], { type: "text/csv" }));
  make("a", { href, download: "decisions.csv" }).click();
  saved = decisions();
  $("saved").hidden = false;
}

// Moving. Only one page of one group is in the document, however many suspects there are.

function openGroup(chosen, at = 0, focus = true) {
  if (!chosen) return;
  group = chosen;
  place = undefined;
  for (const each of data.groups) {
    each.button.ariaCurrent = each === group;
    each.button.tabIndex = each === group ? 0 : -1;
  }
  if (focus) group.button.scrollIntoView({ block: "nearest", inline: "nearest" });
  $("title").textContent = group.title;
  $("meaning").textContent = group.meaning;
  for (const id of ["mean", "difference"]) $(id).closest("figure").hidden = !group.mean;
  $("spot").hidden = !group.samples.some((sample) => sample.spot);
  if (group.mean) [$("mean").src, $("difference").src] = [group.mean, group.difference];
  for (const box of document.querySelectorAll(".box")) {
    box.hidden = !group.box;
    ["left", "top", "width", "height"].forEach((side, i) => (box.style[side] = `${100 * group.box?.[i]}%`));
  }
  if (focus) $("about").scrollIntoView({ block: "nearest" });
  go(at, focus);
}

function go(to, focus = true) {
  const from = place;
  place = Math.max(0, Math.min(to, group.samples.length - 1));
  const first = place - (place % PAGE);
  if (from === undefined || from - (from % PAGE) !== first) showPage(first);
  [...$("tiles").children].forEach((tile, i) => {
    tile.ariaSelected = first + i === place;
    tile.tabIndex = first + i === place ? 0 : -1;
  });
  showChosen();
  showDecisions();
  if (focus) {
    const tile = $("tiles").children[place - first];
    tile.focus({ preventScroll: true });
    tile.scrollIntoView({ block: "nearest" });
  }
}

// Showing.

function showPage(first) {
  const shown = group.samples.slice(first, first + PAGE);
  const tiles = shown.map((sample, i) => {
    const choice = (decision, title, sign) => {
      const onclick = () => (go(first + i), toggle(decision));
      return make("i", { className: decision, title, ariaHidden: true, onclick }, sign);
    };
    const caption = make("div", {}, make("span"), choice("keep", "Keep", "✓"), choice("drop", "Drop", "✕"));
    const properties = { className: "tile", role: "option", title: sample.name, onclick: () => go(first + i) };
    const position = { ariaPosInSet: first + i + 1, ariaSetSize: group.samples.length };
    return make("div", { ...properties, ...position }, picture(sample.picture, sample.name), caption);
  });
  $("tiles").replaceChildren(...tiles);
  $("pages").hidden = group.samples.length <= PAGE;
  $("range").textContent = `${count(first + 1)} to ${count(first + shown.length)} of ${count(group.samples.length)}`;
  $("earlier").disabled = first === 0;
  $("later").disabled = first + PAGE >= group.samples.length;
}

function showChosen() {
  const sample = group.samples[place];
  $("large").parentElement.hidden = !sample.picture;
  if (sample.picture) $("large").src = sample.picture;
  $("spot").style.visibility = sample.spot ? "" : "hidden"; // It keeps its place, so that nothing jumps.
  if (sample.spot) $("spot").querySelector("img").src = sample.spot;
  $("name").textContent = sample.name;
  $("label").textContent = data.names[sample.label];
  showHonest("same", sample.label);
  $("other").value = sample.resembles;
  showHonest("alike", sample.resembles);
}

function showHonest(id, label) {
  const pictures = (data.honest[label] ?? []).map((uri) => picture(uri, `Honest: ${data.names[label]}`));
  $(id).replaceChildren(...pictures);
}

function showDecisions() {
  const sample = group.samples[place];
  [...$("tiles").children].forEach((tile, i) => {
    const each = group.samples[place - (place % PAGE) + i];
    tile.dataset.decision = each.decision;
    tile.querySelector("span").textContent = fate(each);
  });
  const by = sample.decision ? "by you" : "unless you decide";
  $("detail").textContent = `Score ${sample.score.toFixed(2)}\n${fate(sample)} ${by}`;
  for (const decision of ["keep", "drop"]) $(decision).ariaPressed = sample.decision === decision;
  showProgress(group);
  const [kept, dropped, open] = tally(samples);
  $("tally").textContent = `You keep ${kept} and drop ${dropped}, and leave ${open} to guard.`;
  $("undo").disabled = !steps.length;
  if (!$("saved").hidden) $("saved").hidden = decisions() !== saved;
}

function showProgress(each) {
  const [kept, dropped, open] = tally(each.samples);
  const counts = [`${kept} kept`, `${dropped} dropped`, `${open} undecided`];
  each.button.lastChild.textContent = counts.filter((text) => !text.startsWith("0")).join(", ");
}

// Wiring.

const columns = () => getComputedStyle($("tiles")).gridTemplateColumns.split(" ").length;
const neighbour = (step) => data.groups[data.groups.indexOf(group) + step];
const turn = (pages) => go(place - (place % PAGE) + pages * PAGE);
const BUTTONS = {
  keep: () => toggle("keep"),
  drop: () => toggle("drop"),
  "keep-all": () => decide(group.samples, "keep"),
  "drop-all": () => decide(group.samples, "drop"),
  "reset-all": () => decide(group.samples, ""),
  earlier: () => turn(-1),
  later: () => turn(1),
  undo,
  save,
};
const LETTERS = {
  k: () => decideAndGoOn("keep"),
  d: () => decideAndGoOn("drop"),
  u: () => decideAndGoOn(""),
  n: () => openGroup(neighbour(1)),
  p: () => openGroup(neighbour(-1)),
  z: undo,
  s: save,
};
const WITH_SHIFT = { k: BUTTONS["keep-all"], d: BUTTONS["drop-all"], u: BUTTONS["reset-all"] };
const MOVES = {
  ArrowLeft: () => go(place - 1),
  ArrowRight: () => go(place + 1),
  ArrowUp: () => go(place - columns()),
  ArrowDown: () => go(place + columns()),
  PageUp: () => turn(-1),
  PageDown: () => (place - (place % PAGE) + PAGE < group.samples.length ? turn(1) : go(Infinity)),
  Home: () => go(0),
  End: () => go(Infinity),
};

addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target === $("other")) return;
  // By Shift, not by the letter's case, so that Caps Lock never decides on a whole group.
  const letter = (event.shiftKey ? WITH_SHIFT : LETTERS)[event.key.toLowerCase()];
  const action = letter ?? ($("review").contains(event.target) ? MOVES[event.key] : undefined);
  if (action) {
    event.preventDefault();
    action();
  }
});
addEventListener("beforeunload", (event) => {
  if (decisions() !== saved) event.preventDefault();
});
for (const [id, action] of Object.entries(BUTTONS)) $(id).onclick = action;
for (const each of data.groups) {
  const lines = [make("b", {}, each.name), make("span", {}, each.kind), make("span")];
  each.button = make("button", { onclick: () => openGroup(each) }, ...lines);
  $("groups").append(each.button);
  showProgress(each);
}
for (const label of Object.keys(data.honest)) $("other").add(new Option(data.names[label], label));
$("other").onchange = () => showHonest("alike", $("other").value);
for (const id of ["tiles", "mark", "same", "alike", "chosen"]) $(id).classList.toggle("smooth", data.smooth);
$("review").hidden = false;
openGroup(data.groups[0], 0, false);
$("tiles").firstChild.focus({ preventScroll: true });
