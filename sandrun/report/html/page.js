// The page reads without this. It adds the filter, and unfolds what a link points at.
const nodes = [...document.querySelectorAll(".node")];
const [filter, onlyFailed, fold] = ["filter", "only-failed", "fold"].map((id) => document.getElementById(id));
const isPressed = () => onlyFailed.getAttribute("aria-pressed") === "true";

// An item is searched with all that is inside it, and any other node by its own text alone.
function textOf(node) {
  const parts = node.matches(".item") ? [node] : [...node.children].filter((child) => !child.matches(".node"));
  return parts.map((part) => part.textContent).join("\n").toLowerCase();
}

// A match is shown with the nodes around it and inside it. But a loop that matches does not bring all its items.
function applyFilter() {
  const words = filter.value.trim().toLowerCase();
  const hasStatus = (node) => !isPressed() || node.matches(".failed, .handled, .crashed");
  const matches = new Set(nodes.filter((node) => hasStatus(node) && textOf(node).includes(words)));
  const [shown, inMatchingItem, aroundMatch] = [new Set(), new Set(), new Set()];
  for (const node of nodes) {
    const [parent, isItem] = [node.parentElement, node.matches(".item")];
    if (inMatchingItem.has(parent) || (isItem && matches.has(node))) inMatchingItem.add(node);
    if (matches.has(node) || inMatchingItem.has(node) || (shown.has(parent) && !isItem)) shown.add(node);
  }
  for (const node of [...nodes].reverse()) {
    if (matches.has(node) || aroundMatch.has(node)) aroundMatch.add(node.parentElement);
    node.hidden = !shown.has(node) && !aroundMatch.has(node);
    if ((words !== "" || isPressed()) && aroundMatch.has(node)) node.open = true;
  }
  document.getElementById("no-match").hidden = matches.size > 0;
}

// The browser does the scrolling, so that Back returns to where the link was.
function reveal(id) {
  const target = document.getElementById(id);
  if (target?.closest("[hidden]")) {
    filter.value = "";
    onlyFailed.setAttribute("aria-pressed", false);
    applyFilter();
  }
  for (let each = target; each; each = each.parentElement.closest("details")) each.open = true;
  return target;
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
reveal(location.hash.slice(1))?.scrollIntoView();
