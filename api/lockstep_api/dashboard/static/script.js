// Every page works without this. It keeps them fresh, and adds a few keys and drops.

// A region with data-live is fetched again after that many milliseconds, until it comes back without.
async function refresh() {
  const regions = [...document.querySelectorAll("[data-live]")];
  if (!regions.length) return;
  await new Promise((done) => setTimeout(done, Math.min(...regions.map((each) => each.dataset.live))));
  if (!document.hidden) {
    const response = await fetch(location.href, { redirect: "error" }).catch(() => null);
    if (response?.ok) {
      const page = new DOMParser().parseFromString(await response.text(), "text/html");
      for (const region of regions) swap(region, page.getElementById(region.id));
    }
  }
  refresh();
}

function swap(region, fresh) {
  const focused = region.contains(document.activeElement) ? document.activeElement : null;
  const selection = getSelection();
  const isInUse = focused?.matches(CSS.supports("selector(:open)") ? "select:open" : "select") || (!selection.isCollapsed && region.contains(selection.anchorNode));
  if (!fresh || isInUse || region.isEqualNode(fresh)) return;
  const scrolled = [...region.querySelectorAll(".scroll")].map((each) => each.scrollLeft);
  for (const select of region.querySelectorAll("select")) {
    const twin = fresh.querySelector(`select[name="${select.name}"]`);
    if (twin) twin.value = select.value;
  }
  region.replaceWith(fresh);
  fresh.querySelectorAll(".scroll").forEach((each, index) => (each.scrollLeft = scrolled[index] ?? 0));
  const key = (each) => each.id || each.href || each.name;
  const twin = focused && [...fresh.querySelectorAll("a, button, select, pre")].find((each) => key(each) && key(each) === key(focused));
  if (focused && !twin) fresh.tabIndex = -1;
  if (focused) (twin ?? fresh).focus({ preventScroll: true });
  showMarkedLine();
}

function showMarkedLine() {
  const line = document.querySelector(".marked");
  if (line) line.parentElement.scrollTop = line.offsetTop - line.parentElement.clientHeight / 3;
}

document.addEventListener("keydown", (event) => {
  const search = document.querySelector("input[type=search]");
  if (event.key === "/" && search && !event.target.matches("input, textarea, select")) {
    event.preventDefault();
    search.focus();
  }
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) event.target.closest("[data-drop]")?.requestSubmit();
});

for (const form of document.querySelectorAll("[data-drop]")) {
  document.addEventListener("dragover", (event) => {
    if (event.dataTransfer.types.includes("Files")) event.preventDefault();
  });
  document.addEventListener("drop", (event) => {
    if (!event.dataTransfer.files.length) return;
    event.preventDefault();
    form.elements.file.files = event.dataTransfer.files;
  });
}

showMarkedLine();
refresh();
