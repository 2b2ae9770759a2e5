// The reviewer's decisions, and the annotation file and command that apply them.
//
// A decision has only the fields that differ from the dataset: `drop`, `shift` and any of the labels. A shift's
// `shiftMode` is "keep" if it restores an excluded pair even at the applied shift, and "automatic" if it removes the
// pair's override.

const DECISIONS_KEY = `udcsit review ${report.revision}`;
// For each pair that a downloaded annotation file has included, the `buildTime` of the page that wrote the file.
const DOWNLOADS_KEY = `${DECISIONS_KEY} downloads`;
const ARCHIVE_KEY = `${DECISIONS_KEY} archive`;
const DECISIONS_CHANGE_EVENT = "decisionschange";
const FNV_OFFSET_BASIS = 0xcbf29ce484222325n;
const FNV_PRIME = 0x100000001b3n;

const readStorage = key => JSON.parse(localStorage.getItem(key)) ?? {};
const writeStorage = (key, value) => localStorage.setItem(key, JSON.stringify(value));
const formatPairCount = count => `${count} ${count === 1 ? "pair" : "pairs"}`;

// The decisions by pair name.
let decisions = readStorage(DECISIONS_KEY);

const hasDecision = card => getPairName(card) in decisions;
const getDecision = card => decisions[getPairName(card)] ?? {};
const getEffectiveLabel = (card, label) => getDecision(card)[label] ?? card.labels[label];
const getEffectiveShift = card => getDecision(card).shift ?? card.appliedShift;
const isDropped = card => getDecision(card).drop ?? card.state === State.DROPPED;

// Merges `changes` into a pair's decision. A value of undefined removes that field.
function updateDecision(card, changes) {
  const fields = Object.entries({ ...getDecision(card), ...changes }).filter(([, value]) => value !== undefined);
  const decision = fields.length ? Object.fromEntries(fields) : undefined;
  saveDecisions({ ...decisions, [getPairName(card)]: decision });
}

function saveDecisions(newDecisions) {
  writeStorage(DECISIONS_KEY, newDecisions);
  loadDecisions();
}

function loadDecisions() {
  decisions = readStorage(DECISIONS_KEY);
  document.dispatchEvent(new Event(DECISIONS_CHANGE_EVENT));
}

function discardDecisions() {
  if (confirm("Discard all your decisions on this revision?")) saveDecisions({});
}

// A dataset can return to an earlier revision. Decisions that were downloaded before that have probably been applied
// and then reverted, so they are no longer pending.
function archiveStaleDecisions() {
  const downloads = readStorage(DOWNLOADS_KEY);
  const staleNames = Object.keys(downloads).filter(name => downloads[name] < report.buildTime);
  if (!staleNames.length) return;
  const archive = readStorage(ARCHIVE_KEY);
  for (const name of staleNames) {
    archive[name] = decisions[name];
    delete decisions[name];
    delete downloads[name];
  }
  writeStorage(ARCHIVE_KEY, archive);
  writeStorage(DOWNLOADS_KEY, downloads);
  writeStorage(DECISIONS_KEY, decisions);
}

function updateArchiveNotice() {
  const count = Object.keys(readStorage(ARCHIVE_KEY)).length;
  getElement("archive").hidden = !count;
  getElement("archive-count").textContent = formatPairCount(count);
}

function restoreArchive() {
  const archive = readStorage(ARCHIVE_KEY);
  localStorage.removeItem(ARCHIVE_KEY);
  saveDecisions({ ...archive, ...decisions });
}

// Returns the decisions as CSV text with a byte order mark.
function formatAnnotationFile() {
  const labels = Object.keys(report.labels);
  const header = ["Filename", "Dataset", ...labels, "dy", "dx", "drop"];
  const rows = report.cards.filter(hasDecision).map(card => {
    const decision = getDecision(card);
    const [dy, dx] = decision.shiftMode === "automatic" ? ["unknown", "unknown"] : decision.shift ?? [];
    const drop = { true: "yes", false: "no" }[decision.drop];
    return [card.csvFilename, card.csvDataset, ...labels.map(label => decision[label]), dy, dx, drop];
  });
  const lines = [header, ...rows].map(row => row.map(quoteCsvField).join(","));
  return `\ufeff${lines.join("\r\n")}\r\n`;
}

function quoteCsvField(value = "") {
  return /[",;|\s]/.test(value) ? `"${value.replaceAll('"', '""')}"` : value;
}

// A browser never overwrites a download, so the filename includes the 64-bit FNV-1a hash of the file's content.
function getAnnotationFilename() {
  let hash = FNV_OFFSET_BASIS;
  for (const byte of new TextEncoder().encode(formatAnnotationFile())) {
    hash = BigInt.asUintN(64, (hash ^ BigInt(byte)) * FNV_PRIME);
  }
  return report.annotationFilename.replace(".csv", `-${hash.toString(36)}.csv`);
}

function downloadAnnotationFile() {
  const downloads = readStorage(DOWNLOADS_KEY);
  for (const name of Object.keys(decisions)) downloads[name] = report.buildTime;
  writeStorage(DOWNLOADS_KEY, downloads);
  const href = `data:text/csv;charset=utf-8,${encodeURIComponent(formatAnnotationFile())}`;
  createElement("a", { download: getAnnotationFilename(), href }).click();
}

// Returns the `command` that applies the decisions on `cards`, and the `caveats` to show with it.
function composeCommand(cards) {
  const { withoutFiles, withFiles, withPlaceholder, hasAllSources } = report.commands;
  const shiftedCards = cards.filter(card => getDecision(card).shift);
  const restoredCards = cards.filter(card => getDecision(card).drop === false);
  const lacksSourceFiles = card => !card.hasSourceFiles;
  const caveats = [];

  let command = withoutFiles;
  if (shiftedCards.some(lacksSourceFiles) || (!hasAllSources && restoredCards.some(lacksSourceFiles))) {
    command = withPlaceholder;
    caveats.push("Replace SOURCE with the directory or archive that contains the pairs' source files.");
  } else if (shiftedCards.length || restoredCards.length) {
    command = withFiles;
  }
  command = command.replace(`--overrides ${report.annotationFilename}`, `--overrides ${getAnnotationFilename()}`);

  const cardNeedingCrop = shiftedCards.find(card => card.cropOptions && getDecision(card).shift.some(Boolean));
  if (cardNeedingCrop) {
    command += ` ${cardNeedingCrop.cropOptions}`;
    caveats.push("These frames are stored uncropped, so the command crops all of them to leave a margin for a shift.");
  }
  return { command, caveats };
}

function updateDecisionBar() {
  const cards = report.cards.filter(hasDecision);
  const { command, caveats } = composeCommand(cards);
  getElement("decisions").hidden = !cards.length;
  getElement("decided").textContent = `Decisions on ${formatPairCount(cards.length)}`;
  getElement("command").textContent = command;
  getElement("caveats").textContent = caveats.join(" ");
}

getElement("download").onclick = downloadAnnotationFile;
getElement("restore").onclick = restoreArchive;
getElement("forget").onclick = discardDecisions;
document.addEventListener(DECISIONS_CHANGE_EVENT, updateDecisionBar);
document.addEventListener(DECISIONS_CHANGE_EVENT, updateArchiveNotice);
addEventListener("storage", loadDecisions);  // The same page in another tab has changed the decisions.
archiveStaleDecisions();
loadDecisions();
