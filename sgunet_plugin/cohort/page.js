"use strict";
const $ = (selector) => document.querySelector(selector);
const { measures, cases } = JSON.parse($("#data").textContent);
const list = $("#cases"), slider = $("#slice"), canvas = $("canvas");
const ZOOM = 3, WHEEL_STEP = 40;
const MARKS = { accepted: "✓", rejected: "✗", flagged: "!", failed: "failed" };
const FILTERS = {
  all: () => true,
  open: (one) => one.mask && !one.verdict,
  flagged: (one) => one.flagged,
  rejected: (one) => one.verdict === "rejected",
  failed: (one) => !one.mask,
};
// The cases arrive with the lowest quality first, and sorting is stable.
const ORDERS = {
  quality: () => 0,
  oddness: (a, b) => (b.oddness ?? -1) - (a.oddness ?? -1),
  number: (a, b) => a.number - b.number,
};
let shown = [], current, strips = [], wheeled = 0;

function element(tag, text, properties = {}) {
  return Object.assign(document.createElement(tag), { textContent: text }, properties);
}

// The browser keeps each verdict until a run has put it in the table. One that denies storage can still save the file.
const storageKey = (one) => `sgunet ${one.number} ${one.mask}`;

function remember(one) {
  try {
    localStorage[storageKey(one)] = JSON.stringify([one.inTable, one.verdict, one.saved]);
  } catch {}
}

function recall(one) {
  one.inTable = one.saved = one.verdict;
  try {
    const stored = JSON.parse(localStorage[storageKey(one)] ?? "[]");
    if (stored[0] === one.inTable) [, one.verdict, one.saved] = stored;
    else if (stored.length) localStorage.removeItem(storageKey(one));
  } catch {}
}

const count = (test) => cases.filter(test).length;
const unsaved = () => count((one) => one.verdict !== one.saved);

function showProgress() {
  const waiting = unsaved(), given = count((one) => one.verdict), masks = count((one) => one.mask);
  const saved = count((one) => one.verdict !== one.inTable) ? ". Put verdicts.csv in the output folder, and run again" : "";
  $("#progress").textContent = `${given} of ${masks} reviewed${waiting ? `, ${waiting} not saved` : saved}`;
  $("#save").classList.toggle("unsaved", waiting > 0);
}

function label(one) {
  const state = one.mask ? one.verdict || (one.flagged ? "flagged" : "") : "failed";
  const parts = [one.name ?? `Case ${one.number}`, one.quality?.toFixed(2), one.edited && "edited", MARKS[state]];
  return { textContent: parts.filter(Boolean).join(" · "), className: state };
}

function showList() {
  shown = cases.filter(FILTERS[$("#filter").value]).sort(ORDERS[$("#order").value]);
  const options = new DocumentFragment();
  for (const one of shown) options.append(element("option", "", label(one)));
  list.replaceChildren(options);
  select(0);
}

function select(place) {
  list.selectedIndex = Math.max(0, Math.min(place, shown.length - 1));
  current = shown[list.selectedIndex];
  for (const part of ["#viewer", "#planes", "#verdicts", "table"]) $(part).hidden = !current?.mask;
  showFacts(current ?? {});
  if (!current?.mask) return;
  showTable(current.organs);
  showPictures(current.slices);
}

function showFacts(one) {
  const title = [`Case ${one.number}`, one.name].filter(Boolean).join(": ");
  $("h2").textContent = one.number ? title + (one.edited ? " (edited)" : "") : "No such case";
  $("#about").textContent = [...(one.about ?? []), ...(one.identity ?? [])].filter(Boolean).join(" · ");
  const failure = one.number ? [`This scan failed: ${one.cause ?? "the table gives the cause, under this case number."}`] : [];
  $("#findings").replaceChildren(...(one.findings ?? failure).map((sentence) => element("li", sentence)));
  for (const button of $("#verdicts").children) button.ariaPressed = button.value === one.verdict;
}

function showTable(organs) {
  const table = $("table"), used = [...measures.keys()].filter((i) => organs.some((organ) => organ[4][i] !== null));
  table.replaceChildren();
  const headings = ["Organ", "Status", ...used.map((i) => measures[i][0])];
  table.createTHead().insertRow().append(...headings.map((text) => element("th", text)));
  const body = table.createTBody();
  for (const [name, colour, status, remark, numbers] of organs) {
    const row = body.insertRow(), heading = element("th", name.replaceAll("_", " "), { scope: "row" });
    heading.style.borderLeftColor = `#${colour}`;
    row.className = remark ? "flag" : "";
    row.append(heading, element("td", [status.replace("_", " "), remark].filter(Boolean).join(", ")));
    row.append(...used.map((i) => element("td", numbers[i]?.toFixed(measures[i][1]) ?? "")));
  }
}

function showPictures({ stem, count, start }) {
  $("#planes").removeAttribute("src"); // else the last case's would stay until this one's has loaded
  $("#planes").src = `${stem}-planes.jpg`;
  $("#missing").hidden = true;
  const onerror = (event) => ($("#missing").hidden &&= !strips.includes(event.target));
  strips = ["slices.jpg", "outlines.png"].map((end) => Object.assign(new Image(), { onload: draw, onerror, src: `${stem}-${end}` }));
  Object.assign(slider, { max: count - 1, value: start });
  draw();
}

function draw() {
  if (!current?.mask) return;
  const { count, sides } = current.slices, pen = canvas.getContext("2d");
  $("output").textContent = `${slider.valueAsNumber + 1} of ${count}`;
  pen.clearRect(0, 0, canvas.width, canvas.height);
  if (!strips.every((strip) => strip.complete && strip.naturalWidth)) return;
  const width = strips[0].naturalWidth, height = strips[0].naturalHeight / count;
  const [across, down] = [canvas.width, canvas.height] = [width * ZOOM, height * ZOOM];
  for (const strip of $("#outlines").checked ? strips : [strips[0]]) {
    pen.drawImage(strip, 0, height * slider.value, width, height, 0, 0, across, down);
  }
  Object.assign(pen, { font: "24px sans-serif", fillStyle: "#ffc857", textAlign: "center", textBaseline: "middle" });
  const places = [[18, down / 2], [across - 18, down / 2], [across / 2, 20], [across / 2, down - 18]];
  places.forEach((place, side) => pen.fillText(sides[side], ...place));
}

function scrollSlices(steps) {
  slider.stepUp(steps);
  draw();
}

function judge(verdict) {
  if (!current?.mask) return;
  current.verdict = verdict;
  remember(current);
  Object.assign(list.selectedOptions[0], label(current));
  showProgress();
  select(list.selectedIndex + Boolean(verdict));
}

function save() {
  const judged = cases.filter((one) => one.mask).sort(ORDERS.number);
  const lines = ["case_number,verdict,mask_id", ...judged.map((one) => [one.number, one.verdict, one.mask].join())];
  const file = new Blob([lines.join("\r\n") + "\r\n"], { type: "text/csv" });
  element("a", "", { href: URL.createObjectURL(file), download: "verdicts.csv" }).click();
  for (const one of judged.filter((one) => one.saved !== one.verdict)) remember(Object.assign(one, { saved: one.verdict }));
  showProgress();
}

const KEYS = {
  arrowup: () => scrollSlices(-1),
  arrowdown: () => scrollSlices(1),
  arrowleft: () => select(list.selectedIndex - 1),
  arrowright: () => select(list.selectedIndex + 1),
  a: () => judge("accepted"),
  r: () => judge("rejected"),
  c: () => judge(""),
  o: () => $("#outlines").click(),
  s: save,
};

addEventListener("keydown", (event) => {
  const key = event.key.toLowerCase(), isArrow = key.startsWith("arrow");
  const inMenu = isArrow && event.target.matches("#order, #filter");
  if (!Object.hasOwn(KEYS, key) || inMenu || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  if (isArrow || !event.repeat) KEYS[key](); // a key that is held down must not judge unseen scans
});
addEventListener("beforeunload", (event) => unsaved() && event.preventDefault());
canvas.addEventListener("wheel", (event) => {
  event.preventDefault();
  wheeled += event.deltaMode ? event.deltaY * WHEEL_STEP : event.deltaY;
  if (Math.abs(wheeled) < WHEEL_STEP) return;
  scrollSlices(Math.sign(wheeled));
  wheeled = 0;
});
for (const button of $("#verdicts").children) button.onclick = () => judge(button.value);
for (const menu of [$("#order"), $("#filter")]) {
  menu.onchange = showList;
  menu.onclick = (event) => event.detail === 0 && menu.blur(); // a choice by mouse gives the arrows back to the slices
}
slider.oninput = $("#outlines").onchange = draw;
list.onchange = () => select(list.selectedIndex);
$("#save").onclick = save;

cases.forEach(recall);
const totals = `${count((one) => one.mask)} segmented, ${count(FILTERS.flagged)} flagged, ${count(FILTERS.failed)} failed`;
document.title = `SGU-Net: ${totals}`;
$("h1").textContent = totals;
if (cases.every((one) => one.quality == null)) $("#order option").remove();
showProgress();
showList();
