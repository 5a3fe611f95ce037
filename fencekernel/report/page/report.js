"use strict";
// Text from the logs enters the page only through textContent.
const PAGE = 200;
const SEVERITIES = ["info", "low", "medium", "high", "critical"];
const [ID, TIME, KIND, ACCESS, OUTCOME, PID, PROGRAM, SUBJECT, CALL, CONFIDENCE] = Array(10).keys();
const byId = (id) => document.getElementById(id);
const { strings, rows, records, batch } = JSON.parse(byId("data").textContent);
const callNames = new Map([...byId("call").options].map((option) => [option.value, option.text]));
let matching = [];
let start = 0;

function filterFindings() {
  const least = SEVERITIES.indexOf(byId("severity").value);
  const text = byId("finding-text").value.toLowerCase();
  const findings = [...document.querySelectorAll(".finding")];
  for (const finding of findings) {
    finding.hidden = SEVERITIES.indexOf(finding.dataset.severity) < least || !finding.textContent.toLowerCase().includes(text);
  }
  byId("finding-count").textContent = `${findings.filter((each) => !each.hidden).length} of ${findings.length}`;
}

function filterEvents() {
  const text = byId("event-text").value.toLowerCase();
  const hasText = strings.map((each) => each.toLowerCase().includes(text));
  const wanted = [["call", CALL], ["kind", KIND], ["outcome", OUTCOME]]
    .filter(([id]) => byId(id).value)
    .map(([id, column]) => [column, strings.indexOf(byId(id).value)]);
  matching = [];
  rows.forEach((row, index) => {
    const fits = hasText[row[SUBJECT]] || hasText[row[PROGRAM]] || String(row[PID]) === text || row[ID] === text;
    if (fits && wanted.every(([column, value]) => row[column] === value)) matching.push(index);
  });
  showPage(0);
}

function showPage(first) {
  start = first;
  const shown = matching.slice(start, start + PAGE);
  byId("rows").replaceChildren(...shown.map(eventRow));
  byId("earlier").disabled = start === 0;
  byId("later").disabled = start + PAGE >= matching.length;
  byId("event-count").textContent = `${shown.length ? start + 1 : 0} to ${start + shown.length} of ${matching.length}`;
}

function eventRow(index) {
  const row = rows[index];
  const line = document.createElement("tr");
  const doubt = strings[row[CONFIDENCE]] === "high" ? "" : ` (${strings[row[CONFIDENCE]]} confidence)`;
  for (const text of [
    new Date(row[TIME]).toISOString().slice(11, 23),
    callNames.get(strings[row[CALL]]),
    `${row[PID]} ${strings[row[PROGRAM]]}${doubt}`,
    `${strings[row[KIND]]} ${strings[row[ACCESS]]}`,
    strings[row[OUTCOME]],
    strings[row[SUBJECT]],
  ]) line.insertCell().textContent = text;
  line.className = "event";
  line.tabIndex = 0;
  line.addEventListener("click", () => toggleRecords(line, index));
  line.addEventListener("keydown", (event) => event.key === "Enter" && toggleRecords(line, index));
  return line;
}

async function toggleRecords(line, index) {
  if (line.nextSibling?.className === "records") return line.nextSibling.remove();
  const holder = document.createElement("tr");
  const cell = holder.insertCell();
  const text = cell.appendChild(document.createElement("pre"));
  holder.className = "records";
  cell.colSpan = 6;
  line.after(holder);
  const packed = Uint8Array.from(atob(records[Math.floor(index / batch)]), (char) => char.charCodeAt(0));
  const unpacked = await new Response(new Blob([packed]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
  text.textContent = unpacked[index % batch].join("\n");
}

for (const [id, column] of [["kind", KIND], ["outcome", OUTCOME]]) {
  const values = [...new Set(rows.map((row) => strings[row[column]]))].filter(Boolean).sort();
  byId(id).append(...values.map((value) => new Option(value)));
}
for (const id of ["severity", "finding-text"]) byId(id).addEventListener("input", filterFindings);
for (const id of ["call", "kind", "outcome", "event-text"]) byId(id).addEventListener("input", filterEvents);
byId("earlier").addEventListener("click", () => showPage(start - PAGE));
byId("later").addEventListener("click", () => showPage(start + PAGE));
document.addEventListener("click", (event) => {
  const call = event.target.closest("button[data-call]");
  const mark = event.target.closest("a[href^='#finding-']");
  if (call) {
    byId("call").value = call.dataset.call;
    filterEvents();
    byId("events").scrollIntoView();
  } else if (mark) {
    Object.assign(document.querySelector(mark.getAttribute("href")), { open: true, hidden: false });
  }
});
filterFindings();
filterEvents();
