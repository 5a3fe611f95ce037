"use strict";
// The pages work without this. It drops the token from the address, and keeps a page up to date in place.
const POLL_MILLISECONDS = 2000;
const byId = (id) => document.getElementById(id);
history.replaceState(null, "", document.body.dataset.address + location.hash);

function openTarget() {
  const target = location.hash && byId(location.hash.slice(1));
  if (target instanceof HTMLDetailsElement) target.open = true;
}

async function fetchText(address) {
  const response = await fetch(address);
  if (!response.ok) throw new Error(response.status === 401 ? "the server was restarted" : response.statusText);
  return response.text();
}

// What the reader has opened, closed or focused stays as it is.
function replaceKeepingState(old, fresh) {
  const find = (id) => fresh.querySelector(`#${CSS.escape(id)}`);
  for (const details of old.querySelectorAll("details[id]")) {
    const same = find(details.id);
    if (same) same.open = details.open;
  }
  const focused = old.contains(document.activeElement) ? document.activeElement : null;
  const holder = focused?.closest("[id]");
  const next = holder && find(holder.id);
  old.replaceWith(fresh);
  (next?.querySelector(":scope > summary") ?? next)?.focus({ preventScroll: true });
}

async function refresh() {
  const old = byId("live");
  const began = performance.now();
  try {
    const isBusy = document.hidden || !getSelection().isCollapsed;
    if (!isBusy && (await fetchText(old.dataset.check)) !== old.dataset.version) {
      const page = new DOMParser().parseFromString(await fetchText(location.href), "text/html");
      replaceKeepingState(old, page.getElementById("live"));
    }
    byId("connection").textContent = "";
  } catch (error) {
    byId("connection").textContent = `Not up to date: ${error.message}`;
  }
  // A large session takes a while to read, and must not keep the server busy.
  setTimeout(refresh, Math.max(POLL_MILLISECONDS, 4 * (performance.now() - began)));
}

addEventListener("hashchange", openTarget);
openTarget();
if (byId("live")) setTimeout(refresh, POLL_MILLISECONDS);
