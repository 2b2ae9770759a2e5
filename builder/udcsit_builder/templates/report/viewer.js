// The dialog that shows one pair at full resolution, in which the reviewer corrects its shift.

// Sizes are in CSS pixels.
const CLOSE_UP_WIDTH = 384;
const FULL_FRAME_HEIGHT = 640;
const MAX_FULL_FRAME_WIDTH = 900;
// The distance in frame pixels that an arrow moves the input while Shift is pressed.
const LARGE_STEP = 10;

const viewer = getElement("viewer");
const arrowButtons = [...viewer.querySelectorAll("[data-key]")];
let viewerCard = null;
let viewerPanels = [];

const isShiftEditable = card => Boolean(card.appliedShift && card.shiftLimit);
const isSameShift = (first, second) => first[0] === second[0] && first[1] === second[1];

function openViewer(card) {
  viewerCard = card;
  viewerPanels = createPanels(card);
  getElement("viewer-title").textContent = getPairName(card);
  getElement("views").replaceChildren(...viewerPanels.map(panel => panel.element));
  getElement("nudges").hidden = !isShiftEditable(card);
  getElement("measured").hidden = !card.shift;
  getElement("as-shown").hidden = card.state !== State.AUTO_EXCLUDED;
  getElement("viewer-help").textContent = getViewerHelp(card);
  updateViewer();
  viewer.showModal();
}

// Creates a panel for each close-up, and then one for the full frame.
function createPanels(card) {
  function createPanel(imagePair, { title, className, width, caption }) {
    const { stack, slider } = createComparison(imagePair, `${getPairName(card)}, ${title}`);
    const element = createElement("div", { className, style: { width: `${width}px` } }, stack, slider, caption);
    return { element, stack, imagePair };
  }

  const closeUpPanels = card.closeUps.map((closeUp, index) => createPanel(closeUp, {
    title: `close-up ${index + 1}`,
    className: "close-up",
    width: CLOSE_UP_WIDTH,
    caption: `Full resolution, enlarged ${CLOSE_UP_WIDTH / closeUp.width}× and brightened`,
  }));
  const fullFramePanel = createPanel(card.fullFrame, {
    title: "full frame",
    className: "full-frame",
    width: Math.min(FULL_FRAME_HEIGHT * card.fullFrame.width / card.fullFrame.height, MAX_FULL_FRAME_WIDTH),
    caption: "The full frame",
  });
  return [...closeUpPanels, fullFramePanel];
}

function getViewerHelp(card) {
  if (isShiftEditable(card)) {
    return `The arrow keys move the input by one pixel, or with Shift by ${LARGE_STEP}. Move it until it matches the GT.`;
  }
  if (!card.fullFrame.gt) return "";
  if (card.isGenerated) return "This pair is simulated and has no source files, so its shift cannot be changed.";
  return "To correct its shift, first build this dataset from its source files again.";
}

function updateViewer() {
  const card = viewerCard;
  if (!card) return;
  for (const { stack, imagePair } of viewerPanels) previewShift(stack, imagePair, card);
  getElement("undo-shift").disabled = !getDecision(card).shift;
  getElement("viewer-status").textContent = describeOutcome(card);
  getElement("shifts").textContent = `${describeShifts(card)} ${describeRemainingOffset(card)}`;
}

// Describes whether the command will keep the pair. Returns "" for a stored pair that stays.
function describeOutcome(card) {
  if (isDropped(card)) return "This pair will be dropped, whatever its shift.";
  if (card.state !== State.AUTO_EXCLUDED) return "";
  return getDecision(card).shift ? "This pair will be kept, with your shift." : "This pair stays excluded.";
}

// Lists the measured shift, the applied shift and the reviewer's shift, as far as they exist.
function describeShifts(card) {
  const titledShifts = [
    ["measured", card.shift],
    [card.shiftOverride ? "override" : "applied", card.appliedShift ?? card.shiftOverride],
    ["yours", getDecision(card).shift],
  ];
  const parts = titledShifts.filter(([, shift]) => shift).map(([title, shift]) => `${title} (${shift.join(", ")})`);
  return parts.length ? `Shift (dy, dx): ${parts.join(", ")}.` : "";
}

// Describes the offset between the input and the GT that the measured shift implies. Returns "" if it is unknown.
function describeRemainingOffset(card) {
  if (!card.shift || !card.appliedShift) return "";
  const measuredShift = card.isWarped ? card.shift.map(Math.round) : card.shift;  // A warp removes the subpixel part.
  const [down, right] = computeScreenOffset(card, measuredShift, getEffectiveShift(card));
  const formatDistance = offset => `${Math.abs(offset).toFixed(1)} px`;
  const horizontal = `${formatDistance(right)} ${right < 0 ? "left of" : "right of"}`;
  const vertical = `${formatDistance(down)} ${down < 0 ? "above" : "below"}`;
  return `As measured, the input now lies ${horizontal} and ${vertical} the GT.`;
}

// Records `requestedShift`, clamped to the range that the command accepts.
// Without a `shiftMode`, a shift that equals the applied shift removes the decision.
function setShift(requestedShift, shiftMode) {
  const limit = viewerCard.shiftLimit;
  const shift = requestedShift.map((value, axis) => Math.max(-limit[axis], Math.min(value, limit[axis])));
  const isUnchanged = !shiftMode && isSameShift(shift, viewerCard.appliedShift);
  updateDecision(viewerCard, { shift: isUnchanged ? undefined : shift, shiftMode });
  if (!isSameShift(shift, requestedShift)) {
    const message = ` The input cannot move further: dy is limited to ±${limit[0]}, and dx to ±${limit[1]}.`;
    getElement("viewer-status").append(message);
  }
}

function useMeasuredShift() {
  if (viewerCard.automaticShift) setShift(viewerCard.automaticShift, "automatic");
  else setShift(viewerCard.shift.map(Math.round));
}

// Moves the input in the screen direction that `arrowButton` has as `data-down` and `data-right`.
function moveInput(arrowButton, isLargeStep) {
  const { down, right } = arrowButton.dataset;
  const [downAxis, rightAxis] = viewerCard.axes;
  const step = isLargeStep ? LARGE_STEP : 1;
  const displacement = [0, 1].map(axis => step * (down * downAxis[axis] + right * rightAxis[axis]));
  const shift = getEffectiveShift(viewerCard).map((value, axis) => value - displacement[axis]);
  const shiftMode = getDecision(viewerCard).shiftMode === "keep" ? "keep" : undefined;
  setShift(shift, shiftMode);
}

function handleArrowKey(event) {
  const arrowButton = arrowButtons.find(button => button.dataset.key === event.key);
  if (!viewer.open || !arrowButton || !isShiftEditable(viewerCard)) return;
  if (event.altKey || event.target.type === "range") return;  // Browser navigation and sliders use these keys.
  event.preventDefault();
  moveInput(arrowButton, event.shiftKey);
}

function setViewerBlinking(isEnabled) {
  getElement("viewer-blink").checked = isEnabled;
  getElement("views").classList.toggle("blink", isEnabled);
}

for (const button of arrowButtons) button.onclick = event => moveInput(button, event.shiftKey);
addEventListener("keydown", handleArrowKey);
getElement("measured").onclick = useMeasuredShift;
getElement("as-shown").onclick = () => setShift(getEffectiveShift(viewerCard), "keep");
getElement("undo-shift").onclick = () => updateDecision(viewerCard, { shift: undefined, shiftMode: undefined });
getElement("viewer-blink").oninput = ({ target }) => setViewerBlinking(target.checked);
document.addEventListener(DECISIONS_CHANGE_EVENT, updateViewer);
setViewerBlinking(!matchMedia("(prefers-reduced-motion)").matches);
