// The report's data, and the DOM helpers that the other scripts use. page.html concatenates all scripts into one module.

const getElement = id => document.getElementById(id);
const report = JSON.parse(getElement("data").textContent);
const getPairName = card => `${card.split}/${card.id}`;

// The values of `card.state`, as `PairState` in cards.py defines them.
const State = { AUTO_EXCLUDED: "left out", DROPPED: "dropped", WARNING: "doubtful", OK: "fine" };
const STATE_TITLES = {
  [State.AUTO_EXCLUDED]: "excluded automatically",
  [State.DROPPED]: "dropped",
  [State.WARNING]: "alignment warning",
  [State.OK]: "no warning",
};

// Creates an element, and skips falsy children. Dataset values are inserted as text or properties, never as markup.
function createElement(tagName, { style = {}, ...properties }, ...children) {
  const element = Object.assign(document.createElement(tagName), properties);
  for (const [name, value] of Object.entries(style)) element.style.setProperty(name, value);
  element.append(...children.filter(Boolean));
  return element;
}

// Creates a <select> inside a <label>. Each of `options` is [value, text].
function createLabeledSelect(title, options, properties) {
  const optionElements = options.map(([value, text]) => new Option(text, value, false, value === ""));
  return createElement("label", {}, `${title} `, createElement("select", properties, ...optionElements));
}

// Creates the `stack` of an image pair's input and GT and, if it has a GT, the `slider` that wipes between them.
function createComparison(imagePair, description, tagName = "div", properties = {}) {
  function createLayer(column, title) {
    const src = `data:image/jpeg;base64,${imagePair[column]}`;
    const image = createElement("img", { alt: `${title} of ${description}`, src });
    const badge = createElement("span", { className: "badge" }, title);
    return createElement("span", { className: `layer ${column}` }, image, badge);
  }

  const style = { "aspect-ratio": `${imagePair.width} / ${imagePair.height}` };
  const stack = createElement(tagName, { className: "pair", style, ...properties }, createLayer("lq", "input"));
  if (!imagePair.gt) return { stack, slider: null };
  stack.append(createLayer("gt", "GT"));
  const slider = createElement("input", {
    type: "range",
    ariaLabel: `Wipe between input and GT of ${description}`,
    oninput: () => stack.style.setProperty("--wipe-position", `${slider.value}%`),
  });
  return { stack, slider };
}

// Translates the input layer of `stack` to where the reviewer's shift would put it.
function previewShift(stack, imagePair, card) {
  const [down, right] = computeScreenOffset(card, card.appliedShift, getEffectiveShift(card));
  const x = 100 * right / imagePair.width;
  const y = 100 * down / imagePair.height;
  stack.style.setProperty("--input-offset", `${x}% ${y}%`);
}

// Returns `shift` minus `baseShift` as [down, right] on the screen, or [0, 0] if `shift` is unknown.
// Images are upright, whereas shifts follow the stored axes. A larger shift moves the input in the opposite direction.
function computeScreenOffset(card, shift, baseShift) {
  if (!shift) return [0, 0];
  const dy = shift[0] - baseShift[0];
  const dx = shift[1] - baseShift[1];
  return card.axes.map(([yComponent, xComponent]) => yComponent * dy + xComponent * dx);
}
