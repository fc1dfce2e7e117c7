"""Multi-label zero-shot: hold out every other label, then rank the unseen labels alone (ZSL) and all (GZSL)."""

from runner import DEFAULTS, INPUT_TOKENS, Runner, flags, load
from tables import Table

from peft_empl.evaluation.report import score

parser = flags(__doc__, seeds=(0, 1, 2))
parser.add_argument("--prompts", type=int, nargs="+", default=[1, 4, 32])
args = parser.parse_args()
runner, train, test = Runner(args), load(args.dataset, "train"), load(args.dataset, "test")
seen, unseen = train.keep(train.classes[::2]), train.classes[1::2]


def scores(adapter):
    prefix, found = "" if adapter else "zero_shot_", []
    for rows in (test.keep(unseen), test):
        figures = score(runner.model(adapter), runner.encode(rows)).figures()
        found += [figures[prefix + name] for name in ("map", "f1_at_3", "consistency_rate")]
    return found


table = Table("method", *(f"{task} {name}" for task in ("ZSL", "GZSL") for name in ("mAP", "F1", "consistency")))
table.row("zero-shot", [scores(None)])
for method, prompts in [("CoOp", 1), *((INPUT_TOKENS, count) for count in args.prompts)]:
    adapters = [runner.train_method(method, seen, seed, num_prompts=prompts) for seed in runner.seeds_of(method)]
    table.row(f"{method}, {prompts} prompt{'s' * (prompts > 1)}", [scores(adapter) for adapter in adapters])
adapters = [runner.train_method(DEFAULTS, seen, seed) for seed in args.seeds]
table.row(DEFAULTS, list(map(scores, adapters)))
table.row(f"{DEFAULTS}, with statistics", [scores(runner.with_statistics(adapter, seen)) for adapter in adapters])
