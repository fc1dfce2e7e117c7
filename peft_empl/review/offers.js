// Choices that were made on another dataset's page. They count here only once they are taken.

/** Holds the time up to which a dataset's choices were taken or discarded on this page. */
const answeredKey = datasetId => `answered/${datasetId}/${ownId}`;
/** Likewise for those that were saved, or answered on any page. A reviewed table has the last word on them. */
const settledKey = datasetId => `settled/${datasetId}`;

/** From old names to new: a class is gone, and most of its images are in one that was not there before. */
function renamesOf(samples, view) {
  const renames = new Map(), oldNames = new Set(samples.map(([name]) => name));
  for (const [name, contents] of samples.filter(([name]) => !givenMembers[view].has(name))) {
    const present = contents.flatMap(content => rowsByContent.get(content) ?? []);
    const successors = [...grouped(present, row => rows[row].labels[view] ?? [])]
      .filter(([other, members]) => !oldNames.has(other) && 2 * members.length > present.length);
    if (successors.length === 1) renames.set(name, successors[0][0]);
  }
  return renames;
}

/** The choices, in today's names for their classes. */
function renamed(choices, samples = {}) {
  const renames = new Map(views.map((_, view) => [labelField(view), renamesOf(samples[labelField(view)] ?? [], view)]));
  const folders = renames.get(labelField(0));
  return choices.map(choice => {
    const path = choice.path.replace(/[^\\/]+(?=[\\/][^\\/]+$)/, folder => folders.get(folder) ?? folder);
    const own = renames.get(choice.field);
    const inNewNames = label => own && label.names
      ? {...label, names: [...new Set(label.names.map(name => own.get(name) ?? name))]} : label;
    return {...choice, path, value: inNewNames(choice.value), was: inNewNames(choice.was)};
  });
}

const lastTimeOf = choices => choices.reduce((last, {time = 0}) => Math.max(last, time), 0);

function offerOf(datasetId, choices) {
  const {name = "an earlier page", classes = [], samples} = storage.get(`origin/${datasetId}`) ?? {};
  const since = storage.get(data.isReviewed ? settledKey(datasetId) : answeredKey(datasetId)) ?? 0;
  const open = choices.filter(({time = 1}) => time > since);
  const changes = listed(changesOf(renamed(open, samples)))
    .filter(([row, field]) => chosen.get(row)?.[field] === undefined);
  return {datasetId, name, classes, changes, time: lastTimeOf(open)};
}

/** The latest that would change anything here. */
function nextOffer() {
  return [...storedChoices()].filter(([datasetId]) => datasetId !== ownId)
    .map(([datasetId, choices]) => offerOf(datasetId, choices))
    .filter(offer => offer.changes.length)
    .sort((one, other) => other.time - one.time)[0];
}

/** Either way, the other dataset's page keeps its choices. Returns the function that takes the answer back. */
function answerOffer({datasetId, changes}, isTaken) {
  return choose(isTaken ? changes : [], [[answeredKey(datasetId), Date.now()], [settledKey(datasetId), Date.now()]]);
}
