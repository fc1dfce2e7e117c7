"""Multi-label zero-shot: hold out every other label, then rank the unseen labels alone (ZSL) and all (GZSL)."""

from runner import BASE_LEARNERS, DEFAULTS, Runner, flags, load
from tables import print_with_gains

from peft_empl.evaluation.report import score

args = flags(__doc__, seeds=(0, 1, 2), methods=["zero-shot", "CoOp", "ProDA", DEFAULTS]).parse_args()
runner, train, test = Runner(args), load(args.dataset, "train"), load(args.dataset, "test")
seen, unseen = train.keep(train.classes[::2]), train.classes[1::2]


def scores(adapter):
    prefix, found = "" if adapter else "zero_shot_", []
    for rows in (test.keep(unseen), test):
        figures = score(runner.model(adapter), runner.encode(rows)).figures()
        found += [figures[prefix + name] for name in ("map", "f1_at_3", "consistency_rate")]
    return found


prompts = {method: [runner.train_method(method, seen, seed) for seed in args.seeds] for method in args.methods}
if DEFAULTS in prompts:
    prompts[f"{DEFAULTS}, with statistics"] = [runner.with_statistics(prompt, seen) for prompt in prompts[DEFAULTS]]
columns = [f"{task} {name}" for task in ("ZSL", "GZSL") for name in ("mAP", "F1", "consistency")]
rows = {name: list(map(scores, adapters)) for name, adapters in prompts.items()}
print_with_gains("method", columns, rows, [("ProDA", "CoOp"), *BASE_LEARNERS.items()])
