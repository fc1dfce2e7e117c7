// What has been decided about each row: what the table says, and over it the choices that this browser keeps.

const {rows, views} = data;
const DROPPED = "dropped", KEPT = "kept", STORE = "peft-empl/";
const labelField = view => `label:${views[view].column}`;
const isSame = (one, other) => JSON.stringify(one) === JSON.stringify(other);
const trainingRows = [...rows.keys()].filter(row => !rows[row].split);
const contentOf = row => rows[row].id ?? rows[row].path;
const canEdit = row => data.canBeSaved && Boolean(rows[row].path);

function grouped(items, keysOf) {
  const groups = new Map();
  for (const item of items) {
    for (const key of keysOf(item)) (groups.get(key) ?? groups.set(key, []).get(key)).push(item);
  }
  return groups;
}
const rowsByContent = grouped(trainingRows, row => [contentOf(row)]);

/** `localStorage`, which a browser may refuse or fill up. The choices then last as long as the tab. */
const storage = {
  entries: new Map(),
  isLasting: true,
  read() {
    try {
      const keys = Object.keys(localStorage).filter(key => key.startsWith(STORE));
      if (this.isLasting) this.entries = new Map(keys.map(key => [key, JSON.parse(localStorage.getItem(key))]));
    } catch { this.isLasting = false; }
  },
  get(key) { return this.entries.get(STORE + key); },
  set(key, value) {
    if (value === undefined) this.entries.delete(STORE + key);
    else this.entries.set(STORE + key, value);
    try {
      if (value === undefined) localStorage.removeItem(STORE + key);
      else localStorage.setItem(STORE + key, JSON.stringify(value));
    } catch { this.isLasting = false; }
  },
};

/**
 * All local pages share one storage, and one pile may be labelled for two purposes. So choices belong to a project,
 * which is known by a sample of its labelled images: it may grow, move and be corrected, while half of those remain.
 */
function findProject() {
  const labelled = trainingRows.flatMap(row => rows[row].labels.flatMap(
    (names, view) => names ? [`${contentOf(row)} ${views[view].column} ${names}`] : []));
  const present = new Set(labelled), projects = storage.get("projects") ?? [];
  const found = projects.findIndex(sample => 2 * sample.filter(one => present.has(one)).length >= sample.length);
  if (found < 0) storage.set("projects", [...projects, labelled.sort().slice(0, 64)]);
  return found < 0 ? projects.length : found;
}
storage.read();
const project = data.canBeSaved ? findProject() : null;

/** What the table says. */
function given(row, field) {
  if (field === DROPPED || field === KEPT) return rows[row][field] ?? false;
  const view = views.findIndex((_, index) => labelField(index) === field);
  return view < 0 ? undefined
    : {names: rows[row].labels[view], isConfirmed: rows[row].confirmed?.includes(views[view].column) ?? false};
}

/** A choice has a key of its own, so no tab overwrites another's. Only exact copies are told apart by their paths. */
function keyOf(row, field) {
  const key = path => `${project}/${JSON.stringify([contentOf(row), path, field])}`, own = key(rows[row].path);
  return rowsByContent.get(contentOf(row)).length > 1 || storage.get(own) ? own : key("");
}

/** By row, the fields that differ from the table. */
let chosen = new Map();

function readChoices() {
  storage.read();
  const prefix = `${STORE}${project}/`;
  const choices = [...storage.entries].filter(([key]) => key.startsWith(prefix))
    .map(([key, choice]) => [...JSON.parse(key.slice(prefix.length)), choice]);
  chosen = new Map();
  // A choice about one copy comes after one about the content, and so wins.
  for (const [content, path, field, {value, was}] of choices.sort((one, other) => one[1].length - other[1].length)) {
    for (const row of rowsByContent.get(content) ?? []) {
      // Where the table has changed since, it is the later word.
      if ((path && path !== rows[row].path) || !isSame(was, given(row, field))) continue;
      const fields = {...chosen.get(row), [field]: value};
      if (isSame(value, was)) delete fields[field];
      if (Object.keys(fields).length) chosen.set(row, fields);
      else chosen.delete(row);
    }
  }
}

const valueOf = (row, field) => chosen.get(row)?.[field] ?? given(row, field);
const isDropped = row => valueOf(row, DROPPED);
const isKept = row => valueOf(row, KEPT);
/** The row's class or tags, or null if it is not labelled yet. */
const namesOf = (row, view) => (chosen.get(row)?.[labelField(view)] ?? {names: rows[row].labels[view]}).names;
const isConfirmed = (row, view) => valueOf(row, labelField(view)).isConfirmed;
const isRelabelled = (row, view) => !isSame(namesOf(row, view)?.toSorted(), rows[row].labels[view]?.toSorted());

/** Makes changes, each `[row, field, value]`, and returns the function that takes them back. */
function choose(changes) {
  storage.read();
  const before = changes.map(([row, field, value]) => {
    const key = keyOf(row, field), old = storage.get(key);
    storage.set(key, {value, was: given(row, field)});
    return [key, old];
  });
  readChoices();
  return () => {
    for (const [key, old] of before) storage.set(key, old);
    readChoices();
  };
}

/** By name, the rows that have a class now. Classes that were typed on the page are among them. */
function membersOf(view) {
  const members = grouped(trainingRows.filter(row => !isDropped(row)), row => namesOf(row, view) ?? []);
  return new Map([...views[view].classes.map(name => [name, []]), ...members]);
}
