// Fetches the page again every two seconds, and lets htmx change only what differs. That keeps the focus,
// the selection, open rows and scrolled tables as they are.
import { drawCharts } from "./charts.js";

const EVERY_MS = 2000;
const FROZEN_AFTER_MS = 7000;
const [main, link, frozen] = ["main", "link", "frozen"].map((id) => document.getElementById(id));
let updatedAt = Date.now();
let failure = "";

function showState() {
  const isFrozen = failure !== "" || Date.now() - updatedAt > FROZEN_AFTER_MS;
  const warning = `This page has not changed since ${main.querySelector("footer time").textContent} UTC: ${failure || "it is waiting for the server"}.`;
  document.body.classList.toggle("frozen", isFrozen);
  frozen.hidden = !isFrozen;
  // Screen readers announce each assignment.
  for (const [element, text] of [[link, isFrozen ? "not updating" : "live"], [frozen, isFrozen ? warning : ""]]) {
    if (element.textContent !== text) element.textContent = text;
  }
}

async function refresh() {
  try {
    // Not location.href, which may hold a password.
    const response = await fetch(location.origin + location.pathname + location.search, { signal: AbortSignal.timeout(10000) });
    failure = response.ok ? "" : `the server answers ${response.status}`;
    if (response.ok) {
      await htmx.swap({ text: await response.text(), sourceElement: main, target: main, select: "#main > *", swap: "innerMorph" });
      updatedAt = Date.now();
      drawCharts();
    }
  } catch {
    failure = "the server does not answer";
  }
  showState();
}

async function keepUp() {
  if (!document.hidden) await refresh();
  setTimeout(keepUp, EVERY_MS);
}

document.addEventListener("visibilitychange", () => document.hidden || (showState(), refresh()));
setInterval(showState, 1000);
setTimeout(keepUp, EVERY_MS / 4);
showState();
drawCharts();
