// Every page works without this script. It prints, and keeps the parts that are marked `data-live` up to date.
"use strict";

const EVERY = 2000;
const served = new Map();

document.querySelector("[data-print]")?.addEventListener("click", () => window.print());

function replace(part, fresh) {
  // What was served is compared, and not what is on the page, which changes as soon as someone opens or ticks a thing.
  if (served.get(part.id) === fresh.outerHTML) return;
  served.set(part.id, fresh.outerHTML);
  const focused = part.contains(document.activeElement) && document.activeElement;
  part.replaceWith(fresh);
  if (focused) {
    const same = (each) => each.href === focused.href && each.textContent === focused.textContent;
    [...fresh.querySelectorAll("a, button")].find(same)?.focus({ preventScroll: true });
  }
}

async function refresh() {
  if (!document.querySelector("[data-live]")) return;
  const began = performance.now();
  if (!document.hidden) {
    let fresh = null;
    try {
      const response = await fetch(location.href, { headers: { "X-Refresh": "1" } });
      if (response.redirected) return location.assign(response.url);
      if (response.ok) fresh = new DOMParser().parseFromString(await response.text(), "text/html");
    } catch {
      // The notice below says so, and the next turn tries again.
    }
    document.getElementById("stale").hidden = fresh !== null;
    for (const part of fresh ? document.querySelectorAll("[data-live], [data-follows]") : []) {
      const replacement = fresh.getElementById(part.id);
      if (replacement) replace(part, replacement);
    }
  }
  // A page that is slow to make is asked for less often, so that watching does not slow the training.
  setTimeout(refresh, Math.max(EVERY, 5 * (performance.now() - began)));
}

for (const part of document.querySelectorAll("[data-live], [data-follows]")) served.set(part.id, part.outerHTML);
setTimeout(refresh, EVERY);
