// The filters and the gallery. Their state is stored in the URL fragment, so that Back and a reload restore it.

const PAGE_SIZE = 60;
const FOCUS_MARGIN = 8;
const FRAME_EXTENSION_PATTERN = /\.(npy|png|jpe?g|tiff?|dng|cr[w23]|nef|arw|raf|orf|rw2)$/;
const SPLIT_DIRECTORY_PATTERN = /(?:^|[/\\])(train|val|test)\w*[/\\]/;
const Match = { EXACT: "exact", PARTIAL: "partial", NONE: "none" };

const filterForm = getElement("filters");
const gallery = getElement("gallery");
const filters = defineFilters();
let matchingCards = [];
let renderedCount = 0;

const isStored = card => card.state !== State.AUTO_EXCLUDED && card.state !== State.DROPPED;
const isGroupedByScene = () => Boolean(filterForm.elements.scenes?.value);

// Returns each filter's `name`, `title` and [value, text] `options`, and a function that gets a card's value.
function defineFilters() {
  const toOptions = values => values.map(value => [value, value]);
  const splits = [...new Set(report.cards.map(card => card.split))];
  const definitions = [
    { name: "state", title: "State", options: Object.entries(STATE_TITLES), getValue: card => card.state },
    {
      name: "decided",
      title: "Decided",
      options: toOptions(["yes", "no"]),
      getValue: card => hasDecision(card) ? "yes" : "no",
    },
    { name: "split", title: "Split", options: toOptions(splits), getValue: card => card.split },
  ];
  for (const [label, { title, options }] of Object.entries(report.labels)) {
    definitions.push({ name: label, title, options, getValue: card => getEffectiveLabel(card, label) });
  }
  const sharedScenes = new Set(report.sharedScenes);
  if (sharedScenes.size) {
    definitions.push({
      name: "scenes",
      title: "Scenes",
      options: [["shared", "shared by splits"]],
      getValue: card => sharedScenes.has(card.scene) ? "shared" : null,
    });
  }
  return definitions;
}

// Parses the search text, which may be a pasted path such as GT/0317.NPY.
function parseQuery(searchText) {
  const text = searchText.trim().normalize().toLowerCase();
  const filename = text.replace(/.*[/\\]/, "");
  const stem = filename.replace(FRAME_EXTENSION_PATTERN, "");
  const normalizedId = stem.replace(/^0+(?=\d+$)/, "");
  const splitPrefix = text.match(SPLIT_DIRECTORY_PATTERN)?.[1] ?? "";
  return { text, stem, normalizedId, splitPrefix };
}

function matchQuery(card, query) {
  if (!card.split.startsWith(query.splitPrefix)) return Match.NONE;
  const id = card.id.normalize().toLowerCase();
  if (id === query.text || id === query.stem || card.normalizedId === query.normalizedId) return Match.EXACT;
  return id.includes(query.stem) ? Match.PARTIAL : Match.NONE;
}

// Selects the cards that pass the filters and the search, with exact matches first, and empties the gallery.
function applyFilters() {
  let cards = report.cards;
  for (const { name, getValue } of filters) {
    const selectedValue = filterForm.elements[name].value;
    if (selectedValue) cards = cards.filter(card => getValue(card) === selectedValue);
  }
  const query = parseQuery(filterForm.elements.namedItem("id").value);
  const cardsByMatch = Map.groupBy(cards, card => matchQuery(card, query));
  matchingCards = [Match.EXACT, Match.PARTIAL].flatMap(match => cardsByMatch.get(match) ?? []);
  if (isGroupedByScene()) {
    const cardsByScene = Map.groupBy(matchingCards, card => card.scene);
    matchingCards = [...cardsByScene.values()].flat();
  }
  updateMatchCount();
  gallery.replaceChildren();
  renderedCount = 0;
}

// Counts stored and excluded pairs separately, since the table of label counts includes only stored pairs.
function updateMatchCount() {
  const totalStoredCount = report.cards.filter(isStored).length;
  const storedCount = matchingCards.filter(isStored).length;
  const excludedCount = matchingCards.length - storedCount;
  const suffix = excludedCount ? `, plus ${excludedCount} excluded` : "";
  getElement("count").value = `${storedCount} of ${formatPairCount(totalStoredCount)}${suffix}`;
}

// Appends matching cards until the gallery has `targetCount`, or all of them.
function renderCards(targetCount) {
  const isGrouped = isGroupedByScene();
  for (; renderedCount < Math.min(targetCount, matchingCards.length); renderedCount++) {
    const card = matchingCards[renderedCount];
    if (isGrouped && card.scene !== matchingCards[renderedCount - 1]?.scene) {
      gallery.append(createElement("section", { className: "scene" }, createElement("h3", {}, card.scene)));
    }
    const container = isGrouped ? gallery.lastChild : gallery;
    container.append(createCardElement(card));
  }
  getElement("more").hidden = renderedCount >= matchingCards.length;
}

// Returns to the first page of results after a filter has changed.
function resetGallery() {
  applyFilters();
  renderCards(PAGE_SIZE);
  writeUrlState();
  const heading = getElement("pairs");
  if (heading.getBoundingClientRect().top < 0) heading.scrollIntoView();
}

// Applies the checkboxes for blinking and for the map overlays.
function applyDisplayOptions() {
  gallery.classList.toggle("blink", filterForm.elements.blink.checked);
  for (const mapName of Object.keys(report.mapColors)) {
    const isVisible = filterForm.elements[`${mapName}-map`].checked;
    gallery.style.setProperty(`--show-${mapName}`, isVisible ? "block" : "none");
  }
}

function writeUrlState() {
  const nonEmptyFields = [...new FormData(filterForm)].filter(([, value]) => value);
  const parameters = new URLSearchParams(nonEmptyFields);
  if (renderedCount > PAGE_SIZE) parameters.set("shown", renderedCount);
  history.replaceState(null, "", `#${parameters}`);
}

function restoreUrlState() {
  const parameters = new URLSearchParams(location.hash.slice(1));
  for (const control of filterForm.querySelectorAll("input, select")) {
    if (control.type === "checkbox") control.checked = parameters.has(control.name);
    else control.value = parameters.get(control.name) ?? "";
  }
  applyDisplayOptions();
  applyFilters();
  renderCards(Number(parameters.get("shown")) || PAGE_SIZE);
}

// Scrolls the focused control out from under the sticky bars.
function revealFocusedControl() {
  const control = document.activeElement;
  if (!control.matches("#gallery *, #more")) return;
  const topBarHeight = getComputedStyle(filterForm).position === "sticky" ? filterForm.offsetHeight : 0;
  const bottomBarHeight = getElement("decisions").offsetHeight;
  const isTooTall = control.offsetHeight > innerHeight - topBarHeight - bottomBarHeight;
  control.style.scrollMarginBlock = `${topBarHeight + FOCUS_MARGIN}px ${bottomBarHeight + FOCUS_MARGIN}px`;
  control.scrollIntoView({ block: isTooTall ? "center" : "nearest" });
}

function createFilterControls() {
  for (const { name, title, options } of filters) {
    getElement("selects").append(createLabeledSelect(title, [["", "any"], ...options], { name }));
  }
  for (const [mapName, color] of Object.entries(report.mapColors)) {
    const checkbox = createElement("input", { type: "checkbox", name: `${mapName}-map` });
    const style = { "--map-color": `rgb(${color})` };
    getElement("display").append(createElement("label", { style }, checkbox, ` ${mapName}`));
  }
}

filterForm.onsubmit = event => event.preventDefault();
filterForm.oninput = ({ target }) => {
  if (target.type === "checkbox") {
    applyDisplayOptions();
    writeUrlState();
  } else {
    resetGallery();
  }
};
getElement("clear").onclick = () => {
  for (const control of filterForm.querySelectorAll("select, [type=search]")) control.value = "";
  resetGallery();
};
getElement("more").onclick = () => {
  renderCards(renderedCount + PAGE_SIZE);
  writeUrlState();
};
document.addEventListener(DECISIONS_CHANGE_EVENT, () => {
  for (const figure of gallery.querySelectorAll(".card")) figure.updateContent();
  revealFocusedControl();  // The bottom bar may have appeared or grown.
});
addEventListener("focusin", ({ target }) => {
  // Only for keyboard focus: scrolling between a mouse button's press and its release would cancel the click.
  if (target.matches(":focus-visible")) revealFocusedControl();
});
addEventListener("hashchange", () => {
  restoreUrlState();
  getElement("pairs").scrollIntoView();
});
createFilterControls();
restoreUrlState();
