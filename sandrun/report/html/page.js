// The page reads without this. It adds the filter, and unfolds what a link points at.
const nodes = [...document.querySelectorAll(".node")];
const [filter, onlyFailed, fold] = ["filter", "only-failed", "fold"].map((id) => document.getElementById(id));
const isPressed = () => onlyFailed.getAttribute("aria-pressed") === "true";

function applyFilter() {
  const words = filter.value.trim().toLowerCase();
  const isFiltered = words !== "" || isPressed();
  const holdsMatch = new Set();
  for (const node of [...nodes].reverse()) {
    const hasStatus = !isPressed() || node.matches(".failed, .handled, .crashed");
    const isShown = holdsMatch.has(node) || (hasStatus && node.textContent.toLowerCase().includes(words));
    node.hidden = !isShown;
    if (isShown) holdsMatch.add(node.parentElement);
    if (isFiltered && holdsMatch.has(node)) node.open = true;
  }
  document.getElementById("no-match").hidden = holdsMatch.size > 0;
}

function reveal(id) {
  const target = document.getElementById(id);
  if (target?.closest("[hidden]")) {
    filter.value = "";
    onlyFailed.setAttribute("aria-pressed", false);
    applyFilter();
  }
  for (let each = target; each; each = each.parentElement.closest("details")) each.open = true;
  target?.scrollIntoView();
}

filter.addEventListener("input", applyFilter);
onlyFailed.addEventListener("click", () => {
  onlyFailed.setAttribute("aria-pressed", !isPressed());
  applyFilter();
});
fold.addEventListener("click", () => {
  const open = fold.textContent === "Open all";
  for (const node of nodes) node.open = open;
  fold.textContent = open ? "Fold all" : "Open all";
});
document.addEventListener("click", (event) => {
  const link = event.target.closest("a");
  if (link) reveal(link.getAttribute("href").slice(1));
});
for (const control of [filter, onlyFailed, fold]) control.hidden = false;
reveal(location.hash.slice(1));
