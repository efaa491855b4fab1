// This is the script of report.html. It draws one page of clips at a time, so that their number hardly matters.

const PAGE_SIZE = 50;
const KEY_PREFIX = "lockstep-review ";

const byId = (id) => document.getElementById(id);
const list = byId("clips");
const player = document.querySelector("audio");
const { columns, applied } = JSON.parse(byId("data").textContent);
const clips = columns.text.map((_, at) => {
  const clip = {};
  for (const name in columns) clip[name] = columns[name][at];
  return clip;
});

// A decision holds a `correction`, which is a line of the saved file, and says if that `isSaved`, and if an
// earlier one of its clip `wasSaved`. It stays in the browser's storage until `prepare` has applied it.
const decisions = new Map();
let shown = clips;
let current = 0; // an index into `shown`
let firstDrawn = 0;
let lastTime = 0;
let beforeTyping; // the current clip's decision when its text got the focus

const keyOf = (place) => KEY_PREFIX + [place.audio_hash, place.source_start, place.source_end, place.source].join(" ");
const decisionOf = (clip) => (decisions.size ? decisions.get(keyOf(clip)) : undefined);
const textOf = (clip) => decisionOf(clip)?.correction.changes.text ?? clip.text;
const isKept = (clip) => (decisionOf(clip) ? decisionOf(clip).correction.goes_to === "kept" : !clip.reason);
const countUnsaved = () => [...decisions.values()].filter((each) => !each.isSaved).length;
const currentRow = () => list.children[current - firstDrawn];
const number = (count) => count.toLocaleString("en");

// Deciding, storing and saving

function withStorage(use) {
  try {
    use(localStorage);
  } catch {
    byId("no-storage").hidden = false; // It is full, or switched off.
  }
}

function put(key, decision) {
  if (decision) {
    decisions.set(key, decision);
    withStorage((storage) => storage.setItem(key, JSON.stringify(decision)));
  } else {
    decisions.delete(key);
    withStorage((storage) => storage.removeItem(key));
  }
}

// All local pages may share one storage. This one takes what is about its recordings, wherever they lie now,
// and whatever else was decided on it and never saved.
function restore(storage) {
  const done = new Set(applied);
  const sources = new Map(clips.map((clip) => [clip.audio_hash, clip.source]));
  const paths = new Set(columns.source);
  for (const key of Object.keys(storage).filter((each) => each.startsWith(KEY_PREFIX))) {
    const decision = JSON.parse(storage.getItem(key));
    const { place, time } = decision.correction;
    if (done.has(time)) {
      put(key, undefined);
    } else if (sources.has(place.audio_hash) && !paths.has(place.source)) {
      place.source = sources.get(place.audio_hash);
      put(key, undefined);
      put(keyOf(place), decision);
    } else if (sources.has(place.audio_hash) || (decision.page === location.pathname && !decision.isSaved)) {
      decisions.set(key, decision);
    }
  }
  byId("strays").hidden = clips.filter(decisionOf).length === decisions.size;
}

// The text goes with every decision, so that one which was heard and kept outlasts another recogniser.
function decide(clip, goesTo, text) {
  lastTime = Math.max(Date.now(), lastTime + 1); // The time also names the correction.
  const { source, audio_hash, source_start, source_end } = clip;
  const correction = {
    place: { source, audio_hash, source_start, source_end },
    text: clip.text,
    speaker: clip.speaker,
    goes_to: goesTo,
    changes: { text },
    time: new Date(lastTime).toISOString(),
  };
  const wasSaved = Boolean(decisionOf(clip)?.wasSaved);
  put(keyOf(clip), { correction, page: location.pathname, isSaved: false, wasSaved });
}

function decideAndGoOn(goesTo) {
  const clip = shown[current];
  if (!clip?.audio) return say("There is no sound to keep or to drop.");
  if (goesTo === "kept" && !textOf(clip).trim()) return say("This clip has no text. Press E, and type what it says.");
  decide(clip, goesTo, textOf(clip));
  moveBy(1);
}

function typed(box) {
  const clip = shown[current];
  const text = box.value.replace(/\s*\n\s*/g, " ").trim();
  if (text) {
    decide(clip, "kept", text);
  } else if (beforeTyping) {
    decide(clip, beforeTyping.correction.goes_to, beforeTyping.correction.changes.text);
  } else {
    undo();
  }
  draw();
}

// A decision that is in a file already has to be overruled, since that file may be applied.
function undo() {
  const clip = shown[current];
  if (!clip) return;
  if (decisionOf(clip)?.wasSaved) {
    decide(clip, clip.reason ? "rejected" : "kept", clip.text);
  } else {
    put(keyOf(clip), undefined);
  }
  draw();
}

// Each file has a name of its own, so that a flag never names an older one than was meant.
function save() {
  if (!decisions.size) return say("There is nothing to save yet.");
  const lines = [...decisions.values()].map((each) => JSON.stringify(each.correction) + "\n");
  const now = new Date(Date.now() - new Date().getTimezoneOffset() * 60000).toISOString();
  const link = document.createElement("a");
  link.download = `corrections-${now.slice(0, 10)}-${now.slice(11, 19).replaceAll(":", "")}.jsonl`;
  link.href = URL.createObjectURL(new Blob(lines, { type: "application/octet-stream" }));
  link.click();
  for (const [key, each] of decisions) {
    if (!each.isSaved) put(key, { ...each, isSaved: true, wasSaved: true });
  }
  byId("flag").textContent = `--corrections ~/Downloads/${link.download}`;
  draw();
}

// Drawing

function say(message) {
  byId("message").textContent = message;
  byId("message").hidden = !message;
}

function about(clip) {
  const file = clip.source.split(/[/\\]/).pop();
  const minutes = new Date(clip.source_start * 1000).toISOString().slice(14, 19);
  const time = clip.audio ? `${Math.floor(clip.source_start / 3600)}:${minutes}` : "";
  const length = clip.audio ? `${(clip.source_end - clip.source_start).toFixed(1)} s` : "";
  const parts = [clip.detail || clip.reason, clip.speaker, file, time, length].filter(Boolean);
  return parts.map((part) => `\u2068${part}\u2069`).join(" · "); // Each keeps its own direction.
}

function stateOf(clip) {
  if (!isKept(clip)) return decisionOf(clip) || clip.reason === "deleted" ? "dropped" : "left out";
  if (textOf(clip) !== clip.text) return "corrected";
  return decisionOf(clip) || clip.is_reviewed ? "kept" : "";
}

function drawRow(row, clip) {
  const box = row.querySelector("textarea");
  const isCurrent = row === currentRow();
  if (box !== document.activeElement) box.value = textOf(clip);
  box.parentElement.dataset.text = box.value;
  row.classList.toggle("current", isCurrent);
  row.classList.toggle("out", !isKept(clip));
  row.querySelector(".play").textContent = isCurrent && !player.paused ? "Pause" : "Play";
  row.querySelector(".was").style.display = clip.text && textOf(clip) !== clip.text ? "" : "none";
  row.querySelector(".state").textContent = stateOf(clip);
}

function draw() {
  [...list.children].forEach((row, at) => drawRow(row, shown[firstDrawn + at]));
  const unsaved = countUnsaved();
  byId("progress").textContent = decisions.size ? `${number(decisions.size)} decided, ${number(unsaved)} not saved` : "";
  byId("saved").hidden = !byId("flag").textContent || unsaved > 0;
  byId("save").disabled = !decisions.size;
}

function drawPage() {
  firstDrawn = current - (current % PAGE_SIZE);
  const rows = shown.slice(firstDrawn, firstDrawn + PAGE_SIZE).map((clip) => {
    const row = byId("row").content.firstElementChild.cloneNode(true);
    row.querySelector("textarea").lang = clip.language;
    row.querySelector(".was bdi").textContent = clip.text;
    row.querySelector(".about").textContent = about(clip);
    for (const control of row.querySelectorAll("button, textarea")) control.disabled = !clip.audio;
    return row;
  });
  list.replaceChildren(...rows);
  const last = firstDrawn + rows.length;
  const range = `${number(firstDrawn + 1)} to ${number(last)} of ${number(shown.length)}`;
  byId("range").textContent = rows.length ? range : "No clips";
  byId("previous").disabled = !firstDrawn;
  byId("next").disabled = last === shown.length;
  draw();
}

function filter() {
  const option = byId("show").selectedOptions[0];
  const passes = {
    all: () => true,
    unreviewed: (clip) => !clip.is_reviewed && !decisionOf(clip),
    decided: decisionOf,
    speaker: (clip) => !clip.reason && clip.speaker === option.dataset.name,
    reason: (clip) => clip.reason === option.dataset.name,
  }[option.value];
  const words = byId("find").value.toLowerCase();
  shown = clips.filter((clip) => passes(clip) && (!words || textOf(clip).toLowerCase().includes(words)));
  current = 0;
  player.pause();
  drawPage();
}

// Moving and listening

function select(at) {
  current = Math.max(Math.min(at, shown.length - 1), 0);
  if (current < firstDrawn || current >= firstDrawn + PAGE_SIZE) drawPage();
  say("");
  draw();
}

function focusList() {
  currentRow()?.focus({ preventScroll: true });
  currentRow()?.scrollIntoView({ block: "nearest" });
}

function moveBy(step) {
  const from = current;
  focusList(); // This ends any typing.
  select(current + step);
  focusList();
  if (current !== from) play();
}

const addressOf = (clip) => (clip?.audio ? clip.audio.split("/").map(encodeURIComponent).join("/") : "");
const isLoaded = () => player.getAttribute("src") === addressOf(shown[current]);

function play() {
  player.pause();
  if (!shown[current]?.audio) return;
  player.src = addressOf(shown[current]);
  player.play().catch(() => {}); // The next clip may cut it off. A missing file raises the event `error`.
}

function playOrPause() {
  if (!isLoaded() || player.error) {
    play();
  } else if (player.paused) {
    player.play().catch(() => {});
  } else {
    player.pause();
  }
}

function back() {
  if (isLoaded()) player.currentTime = Math.max(player.currentTime - 2, 0);
  if (player.paused) playOrPause();
}

function edit() {
  const box = currentRow()?.querySelector("textarea");
  box?.focus();
  box?.setSelectionRange(box.value.length, box.value.length);
}

// Keys and events

const LIST_KEYS = {
  ArrowDown: () => moveBy(1),
  ArrowUp: () => moveBy(-1),
  PageDown: () => moveBy(PAGE_SIZE),
  PageUp: () => moveBy(-PAGE_SIZE),
  Home: () => moveBy(-shown.length),
  End: () => moveBy(shown.length),
  ArrowLeft: back,
  " ": playOrPause,
  Enter: () => decideAndGoOn("kept"),
  d: () => decideAndGoOn("rejected"),
  e: edit,
  u: undo,
  f: () => byId("find").select(),
  s: save,
};

// On a layout without Latin letters, a key goes by its position.
function nameOf(event) {
  if (/^[a-z]$/i.test(event.key)) return event.key.toLowerCase();
  return /^Key/.test(event.code) && !/^[ -~]$/.test(event.key) ? event.code[3].toLowerCase() : event.key;
}

function enterInText(event) {
  if (event.shiftKey) return play();
  if (!event.target.value.trim()) return say("A clip needs a text. To drop this one, press Esc and then D.");
  decideAndGoOn("kept");
}

function actionOf(event) {
  const name = nameOf(event);
  if (event.ctrlKey || event.metaKey || event.altKey) return name === "s" && !event.altKey ? save : undefined;
  if (name === "Escape") return focusList;
  if (event.target.matches("textarea")) return name === "Enter" ? enterInText : undefined;
  if (event.target.matches("input, select")) return name === "Enter" ? focusList : undefined;
  if (event.target.matches("button, summary") && ["Enter", " "].includes(name)) return undefined;
  return LIST_KEYS[name];
}

addEventListener("keydown", (event) => {
  // Enter and Esc belong to an input method while it composes. Safari tells that only by the code 229.
  const action = event.isComposing || event.keyCode === 229 ? undefined : actionOf(event);
  if (!action) return;
  event.preventDefault();
  if (!event.repeat || /^(Arrow|Page)/.test(event.key)) action(event); // A key that is held decides one clip.
});

const indexOf = (element) => firstDrawn + [...list.children].indexOf(element.closest("li"));

list.addEventListener("focusin", ({ target }) => {
  const isOther = indexOf(target) !== current;
  if (isOther) select(indexOf(target));
  if (!target.matches("textarea")) return;
  beforeTyping = decisionOf(shown[current]);
  if (isOther) play();
});
list.addEventListener("focusout", () => setTimeout(draw));
list.addEventListener("input", (event) => event.isComposing || typed(event.target));
list.addEventListener("compositionend", (event) => typed(event.target));
list.addEventListener("click", ({ target }) => {
  if (!target.matches("button")) return;
  target.closest("li").focus({ preventScroll: true });
  if (target.matches(".play")) {
    playOrPause();
  } else {
    decideAndGoOn(target.matches(".keep") ? "kept" : "rejected");
  }
});

player.onplay = player.onpause = draw;
player.ontimeupdate = () => list.style.setProperty("--played", `${(100 * player.currentTime) / player.duration || 0}%`);
player.onerror = () => say(`Cannot play ${shown[current]?.audio}. This page has to lie beside the folder clips.`);
byId("show").onchange = byId("find").oninput = filter;
byId("previous").onclick = () => moveBy(firstDrawn - PAGE_SIZE - current);
byId("next").onclick = () => moveBy(firstDrawn + PAGE_SIZE - current);
byId("save").onclick = () => {
  save();
  focusList();
};

// The page may be open twice.
addEventListener("storage", ({ key, newValue }) => {
  if (!key?.startsWith(KEY_PREFIX)) return;
  if (!newValue) {
    decisions.delete(key);
  } else if (JSON.parse(newValue).page === location.pathname) {
    decisions.set(key, JSON.parse(newValue));
  }
  draw();
});
addEventListener("beforeunload", (event) => {
  if (countUnsaved()) event.preventDefault();
});

withStorage(restore);
drawPage();
select(Math.max(clips.findIndex((clip) => !decisionOf(clip)), 0));
focusList();
