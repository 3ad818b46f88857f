// The review view. review_section.py builds its data.

const PAGE_SIZE = 20;
const MAX_ZOOM = 9;
const CLICK_TOLERANCE_PIXELS = 4;

const getElement = (name) => document.getElementById(`review-${name}`);
const data = JSON.parse(getElement("data").textContent);
const form = getElement("form");
const fields = form.elements;
const gallery = getElement("gallery");
const viewport = getElement("viewport");

let run;
let threshold;
let matches = [];
let selectedIndex = 0;
let zoom = 1;

// Labels are kept by image, so that they apply to every run and to a report that is written again.
const labels = new Map();
const undownloadedKeys = new Set();
let isStorageAvailable = true;

for (const image of data.runs.flatMap(({ images }) => images)) {
  image.labelKey = `fairad-label:${image.content_sha256}:${image.path}`;
}

const isAnomalous = (image) => labels.get(image.labelKey) ?? image.is_anomaly;
const isRelabeled = (image) => isAnomalous(image) !== image.is_anomaly;
const isFlagged = (image) => image.score > threshold;
const formatNumber = (value) => String(Number(value.toPrecision(4)));

const FILTERS = {
  errors: (image) => isFlagged(image) !== isAnomalous(image),
  falsePositives: (image) => isFlagged(image) && !isAnomalous(image),
  falseNegatives: (image) => !isFlagged(image) && isAnomalous(image),
  normal: (image) => !isAnomalous(image),
  anomalous: isAnomalous,
  relabeled: isRelabeled,
  all: () => true,
};
const countImages = (predicate) => run.images.filter(predicate).length;

function accessStorage(action) {
  try {
    action(localStorage);
  } catch {
    isStorageAvailable = false;
  }
}

function loadLabels() {
  accessStorage((storage) => {
    labels.clear();
    for (const [key, value] of Object.entries(storage)) {
      if (key.startsWith("fairad-label:")) labels.set(key, value === "true");
    }
  });
}

function setLabel(isAnomaly) {
  const image = matches[selectedIndex];
  if (!image || isAnomalous(image) === isAnomaly) return;
  const key = image.labelKey;
  if (isAnomaly === image.is_anomaly) labels.delete(key);
  else labels.set(key, isAnomaly);
  accessStorage((storage) => (labels.has(key) ? storage.setItem(key, isAnomaly) : storage.removeItem(key)));
  if (!undownloadedKeys.delete(key)) undownloadedKeys.add(key);
  // The filter is not applied again, so that the image stays selected and the change can be undone.
  renderLabels();
}

function downloadLabels() {
  const labelColumn = data.columns.indexOf("label");
  const rows = run.images.map((image) => image.cells.with(labelColumn, data.labels[Number(isAnomalous(image))]));
  const lines = [data.columns, ...rows].map((row) => row.map((cell) => `"${cell.replaceAll('"', '""')}"`).join(","));
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([`\ufeff${lines.join("\n")}\n`], { type: "text/csv" }));
  link.download = `labels-${run.run_id.slice(0, 8)}.csv`;
  link.click();
  for (const image of run.images) undownloadedKeys.delete(image.labelKey);
}

function describeOutcome(image) {
  if (isAnomalous(image)) return isFlagged(image) ? "Caught" : "Escape";
  return isFlagged(image) ? "False alarm" : "Passed";
}

function cloneTemplate(name) {
  return document.importNode(getElement(name).content.firstElementChild, true);
}

function createLayers(image) {
  const url = data.image_urls[image.content_sha256];
  if (!url) return "No image";
  const layers = cloneTemplate("layers");
  const [photograph, heatmap, outline] = layers.children;
  layers.style.setProperty("--aspect", image.width / image.height);
  photograph.src = url;
  if (image.overlay.heatmap_url) heatmap.src = image.overlay.heatmap_url;
  else heatmap.remove();
  outline.firstChild.setAttribute("d", image.overlay.outline);
  return layers;
}

function renderCardLabel(card, image) {
  card.classList.toggle("misclassified", FILTERS.errors(image));
  card.classList.toggle("relabeled", isRelabeled(image));
  card.querySelector("b").textContent = describeOutcome(image);
}

const lastCardObserver = new IntersectionObserver(
  (entries) => entries.some((entry) => entry.isIntersecting) && appendCards(),
  { root: gallery },
);

function appendCards() {
  const start = gallery.childElementCount;
  for (const [offset, image] of matches.slice(start, start + PAGE_SIZE).entries()) {
    const card = cloneTemplate("card");
    card.title = image.path;
    card.tabIndex = -1;
    card.firstChild.append(createLayers(image));
    card.querySelector("small").textContent = formatNumber(image.score);
    card.addEventListener("click", () => selectImage(start + offset));
    renderCardLabel(card, image);
    gallery.append(card);
  }
  lastCardObserver.disconnect();
  if (gallery.childElementCount < matches.length) lastCardObserver.observe(gallery.lastChild);
}

function renderLabels() {
  fields.falsePositives.value = countImages(FILTERS.falsePositives);
  fields.falseNegatives.value = countImages(FILTERS.falseNegatives);
  fields.normalCount.value = countImages(FILTERS.normal);
  fields.anomalousCount.value = countImages(FILTERS.anomalous);
  const relabeledCount = countImages(isRelabeled);
  const storedFalsePositives = countImages((image) => isFlagged(image) && !image.is_anomaly);
  const storedFalseNegatives = countImages((image) => !isFlagged(image) && image.is_anomaly);
  fields.storedCounts.value = relabeledCount
    ? `The counts use your labels. With the run's, they are ${storedFalsePositives} and ${storedFalseNegatives}.`
    : "";
  const storageStatus = isStorageAvailable ? "kept in this browser" : "not saved";
  fields.saveStatus.value = relabeledCount ? `${relabeledCount} relabelled, ${storageStatus}` : "";
  for (const [index, card] of [...gallery.children].entries()) renderCardLabel(card, matches[index]);

  const image = matches[selectedIndex];
  if (!image) return;
  fields.labelNormal.ariaPressed = !isAnomalous(image);
  fields.labelAnomalous.ariaPressed = isAnomalous(image);
  const distance = `${formatNumber(Math.abs(image.score - threshold))} ${isFlagged(image) ? "above" : "below"}`;
  const storedLabel = image.is_anomaly ? (image.defect_type ?? "defective") : "good";
  fields.description.value =
    `${describeOutcome(image)}. Score ${formatNumber(image.score)}, ${distance} the threshold. ` +
    `${isRelabeled(image) ? "Relabelled from" : "Label:"} ${storedLabel}.`;
}

function selectImage(index) {
  selectedIndex = Math.max(0, Math.min(index, matches.length - 1));
  const image = matches[selectedIndex];
  getElement("detail").hidden = !image;
  if (image) {
    while (gallery.childElementCount <= selectedIndex) appendCards();
    gallery.querySelector("[aria-current]")?.removeAttribute("aria-current");
    const card = gallery.children[selectedIndex];
    card.ariaCurrent = true;
    // scrollIntoView would also scroll the page.
    const cardBox = card.getBoundingClientRect();
    const galleryBox = gallery.getBoundingClientRect();
    gallery.scrollTop += Math.min(
      cardBox.top - galleryBox.top - 3,
      Math.max(cardBox.bottom - galleryBox.bottom + 3, 0),
    );
    viewport.replaceChildren(createLayers(image));
    setZoom(1, image.overlay.peak);
    fields.path.value = image.path;
    renderResolution(image);
  }
  renderLabels();
}

async function renderResolution(image) {
  const photograph = viewport.querySelector("img");
  await photograph?.decode();
  if (image !== matches[selectedIndex]) return;
  const size = `${image.width} × ${image.height} pixels`;
  if (!photograph) fields.resolution.value = `${size}. This page does not contain the image.`;
  else if (photograph.naturalWidth === image.width) fields.resolution.value = size;
  else fields.resolution.value = `${size}, reduced to ${photograph.naturalWidth} × ${photograph.naturalHeight} here`;
}

function setZoom(factor, [x, y]) {
  zoom = factor > MAX_ZOOM ? 1 : factor;
  viewport.style.setProperty("--zoom", zoom);
  viewport.scrollTo(
    x * viewport.scrollWidth - viewport.clientWidth / 2,
    y * viewport.scrollHeight - viewport.clientHeight / 2,
  );
}

function renderGallery() {
  const searchText = fields.search.value.toLowerCase();
  matches = run.images
    .filter(FILTERS[fields.filter.value])
    .filter((image) => `${image.path} ${image.defect_type ?? ""}`.toLowerCase().includes(searchText))
    .sort((a, b) => Math.abs(a.score - threshold) - Math.abs(b.score - threshold));
  fields.matchCount.value = `${matches.length} of ${run.images.length} images, nearest to the threshold first`;
  gallery.replaceChildren();
  selectImage(0);
}

function setThreshold(index) {
  threshold = run.thresholds[index];
  fields.slider.value = index;
  fields.slider.ariaValueText = threshold;
  fields.threshold.value = threshold;
  const isFrozen = index === run.frozen_index;
  getElement("frozen").hidden = !isFrozen;
  getElement("tuned").hidden = isFrozen;
  fields.resetThreshold.disabled = isFrozen || run.frozen_index === null;
  renderGallery();
}

function selectRun() {
  run = data.runs[fields.run.value];
  getElement("notes").textContent = run.notes.join("\n");
  getElement("notes").hidden = !run.notes.length;
  fields.download.disabled = run.images.some((image) => !image.cells);
  fields.slider.max = run.thresholds.length - 1;
  const index = run.frozen_index ?? Math.floor(run.thresholds.length / 2);
  threshold = run.thresholds[index];
  if (fields.filter.value === "errors" && !countImages(FILTERS.errors)) fields.filter.value = "all";
  setThreshold(index);
}

const BUTTON_ACTIONS = {
  resetThreshold: () => setThreshold(run.frozen_index),
  download: downloadLabels,
  labelNormal: () => setLabel(false),
  labelAnomalous: () => setLabel(true),
  zoom: () => setZoom(3 * zoom, matches[selectedIndex].overlay.peak),
  previous: () => selectImage(selectedIndex - 1),
  next: () => selectImage(selectedIndex + 1),
};
for (const [name, action] of Object.entries(BUTTON_ACTIONS)) fields[name].addEventListener("click", action);
fields.run.addEventListener("change", selectRun);
fields.slider.addEventListener("input", () => setThreshold(fields.slider.valueAsNumber));
fields.filter.addEventListener("change", renderGallery);
fields.search.addEventListener("input", renderGallery);
form.addEventListener("submit", (event) => event.preventDefault());

const FIELDS_BY_KEY = {
  g: "labelNormal",
  d: "labelAnomalous",
  h: "heatmap",
  z: "zoom",
  arrowleft: "previous",
  arrowright: "next",
};
addEventListener("keydown", (event) => {
  const name = FIELDS_BY_KEY[event.key.toLowerCase()];
  const isFieldKey = event.target === fields.search || (event.target === fields.slider && event.key.length > 1);
  const { top, bottom } = viewport.getBoundingClientRect();
  const isImageVisible = bottom > 0 && top < innerHeight;
  if (!name || isFieldKey || !isImageVisible || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  fields[name].click();
});

let dragDistance = 0;
viewport.addEventListener("pointerdown", () => {
  dragDistance = 0;
});
viewport.addEventListener("pointermove", (event) => {
  if (event.pointerType !== "mouse" || !event.buttons) return;
  dragDistance += Math.hypot(event.movementX, event.movementY);
  viewport.scrollBy(-event.movementX, -event.movementY);
});
viewport.addEventListener("click", (event) => {
  const box = viewport.firstElementChild?.getBoundingClientRect();
  if (!box || dragDistance > CLICK_TOLERANCE_PIXELS) return;
  setZoom(3 * zoom, [(event.clientX - box.left) / box.width, (event.clientY - box.top) / box.height]);
});

addEventListener("beforeunload", (event) => {
  if (undownloadedKeys.size) event.preventDefault();
});
addEventListener("storage", () => {
  loadLabels();
  renderLabels();
});

loadLabels();
form.hidden = false;
selectRun();
