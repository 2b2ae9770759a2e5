// A pair's card in the gallery, with the controls that edit the decision on it.

const RESTORE_HINTS = {
  [State.AUTO_EXCLUDED]: "To keep it, open it and set its shift, or build with a larger --max-shift.",
  [State.DROPPED]: "To restore it, untick Drop.",
};
const MISSING_IMAGE_NOTICE = "No image: its source files could not be read, or it was built in another directory.";

// Creates the card's <figure>, whose `updateContent` method synchronizes it with the current decisions.
function createCardElement(card) {
  const { stack, slider } = card.fullFrame ? createPreview(card) : {};
  const dropCheckbox = createDropCheckbox(card);
  const labelSummary = createElement("summary", {});
  const restoreHint = createElement("div", {});
  const alignmentSummary = createElement("div", { className: "muted" });

  const caption = createElement("figcaption", {}, createElement("strong", {}, card.id), ` ${card.split}`);
  if (card.scene) caption.append(`, ${card.scene}`);
  if (card.reason) caption.append(createElement("div", { className: "reason" }, describeReason(card)));
  caption.append(restoreHint);
  if (!stack) caption.append(createElement("div", { className: "muted" }, MISSING_IMAGE_NOTICE));
  caption.append(
    alignmentSummary,
    createElement("details", {}, labelSummary, ...createLabelSelects(card)),
    createElement("label", {}, dropCheckbox, " Drop"),
  );
  const figure = createElement("figure", { className: "card" }, stack, slider, caption);

  figure.updateContent = () => {
    figure.classList.toggle("decided", hasDecision(card));
    figure.classList.toggle("pending-drop", getDecision(card).drop === true);
    dropCheckbox.checked = isDropped(card);
    restoreHint.textContent = getRestoreHint(card);
    for (const select of figure.querySelectorAll("select")) select.value = getEffectiveLabel(card, select.name);
    labelSummary.textContent = describeLabels(card);
    alignmentSummary.textContent = `${describeShifts(card)} ${describeMeasurements(card)}`;
    if (stack) previewShift(stack, card.fullFrame, card);
  };
  figure.updateContent();
  return figure;
}

// Creates the comparison of the full frames, with the maps as overlays. A click on it opens the viewer.
function createPreview(card) {
  const pairName = getPairName(card);
  const buttonProperties = { ariaLabel: `Open ${pairName}`, onclick: () => openViewer(card) };
  const comparison = createComparison(card.fullFrame, pairName, "button", buttonProperties);
  for (const mapName of Object.keys(report.mapColors)) {
    if (card.maps[mapName]) comparison.stack.append(createMapOverlay(mapName, card.maps[mapName]));
  }
  return comparison;
}

function createMapOverlay(mapName, base64Png) {
  const style = {
    "display": `var(--show-${mapName}, none)`,
    "background": `rgb(${report.mapColors[mapName]})`,
    "mask-image": `url(data:image/png;base64,${base64Png})`,
  };
  return createElement("span", { className: `map ${mapName}`, style });
}

function createDropCheckbox(card) {
  const isDroppedInDataset = card.state === State.DROPPED;
  return createElement("input", {
    type: "checkbox",
    ariaLabel: `Drop ${getPairName(card)}`,
    oninput: ({ target: { checked } }) => {
      updateDecision(card, { drop: checked === isDroppedInDataset ? undefined : checked });
    },
  });
}

function createLabelSelects(card) {
  return Object.entries(report.labels).map(([label, { title, options }]) => createLabeledSelect(title, options, {
    name: label,
    ariaLabel: `${title} of ${getPairName(card)}`,
    oninput: ({ target: { value } }) => {
      updateDecision(card, { [label]: value === card.labels[label] ? undefined : value });
    },
  }));
}

function describeReason(card) {
  return card.state === State.DROPPED ? card.reason : `${STATE_TITLES[card.state]}: ${card.reason}`;
}

function getRestoreHint(card) {
  if (card.state === State.AUTO_EXCLUDED && getDecision(card).shift) return describeOutcome(card);
  return RESTORE_HINTS[card.state] ?? "";
}

// Lists the pair's labels by their row titles in the table of counts.
function describeLabels(card) {
  const titles = [];
  for (const [label, { title, options }] of Object.entries(report.labels)) {
    const value = getEffectiveLabel(card, label);
    if (value === "no" || value === "unknown") continue;
    const [, optionText] = options.find(([optionValue]) => optionValue === value);
    titles.push(value === "yes" ? title : optionText);
  }
  return `Labels: ${titles.join(", ") || "unknown"}`;
}

function describeMeasurements({ rotation, residual, confidence }) {
  return residual == null ? "" : `Rotation ${rotation}°, misalignment ${residual} px, confidence ${confidence}.`;
}
