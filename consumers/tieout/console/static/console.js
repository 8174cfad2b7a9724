// Every page works without this. It keeps live pages current, and makes "/" go to the search.
const byId = (id) => document.getElementById(id);

function swap(page, id) {
  const old = byId(id), links = "a, [tabindex]";
  if (old.contains(getSelection().anchorNode) && !getSelection().isCollapsed) return;
  const focused = [...old.querySelectorAll(links)].indexOf(document.activeElement);
  const scrolled = [...old.querySelectorAll(".scroll")].map((box) => box.scrollLeft);
  old.replaceChildren(...page.getElementById(id).childNodes);
  old.querySelectorAll(".scroll").forEach((box, place) => (box.scrollLeft = scrolled[place] ?? 0));
  old.querySelectorAll(links)[focused]?.focus({ preventScroll: true });
}

async function refresh() {
  try {
    const answer = await fetch(location.href, { redirect: "manual", signal: AbortSignal.timeout(10000) });
    if (answer.type === "opaqueredirect") return location.reload();
    if (!answer.ok) throw new Error(answer.statusText);
    const page = new DOMParser().parseFromString(await answer.text(), "text/html");
    byId("content").dataset.live = page.getElementById("content").dataset.live;
    for (const id of ["tabs", "content"]) swap(page, id);
    byId("lost").hidden = true;
  } catch {
    byId("lost").hidden = false;
  }
  schedule();
}

function schedule() {
  const seconds = byId("content").dataset.live;
  if (seconds) setTimeout(refresh, seconds * 1000);
}

schedule();
addEventListener("keydown", (event) => {
  const search = document.querySelector("[type=search]");
  if (search && event.key === "/" && !event.target.matches("input, textarea")) {
    event.preventDefault();
    search.select();
  }
});
