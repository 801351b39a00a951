// Fetches the page again every two seconds and swaps in its content.
const link = document.getElementById("link");

async function refresh() {
  try {
    if (!document.hidden && document.getSelection().isCollapsed) {
      const response = await fetch(location.origin + location.pathname + location.search, { signal: AbortSignal.timeout(10000) });
      if (!response.ok) throw new Error(response.statusText);
      const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
      for (const { id } of document.querySelectorAll("details[open]")) fresh.getElementById(id)?.setAttribute("open", "");
      const [shown, next] = [document, fresh].map((page) => page.querySelector("main"));
      const usingKeyboard = shown.querySelector(":focus-visible");
      if (!usingKeyboard && !shown.isEqualNode(next)) shown.replaceWith(next);
      link.textContent = usingKeyboard ? "paused while focused" : "live";
      link.className = "";
    }
  } catch {
    link.textContent = "not updating";
    link.className = "bad";
  }
  setTimeout(refresh, 2000);
}

setTimeout(refresh, 2000);
