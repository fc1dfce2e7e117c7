"""The answer "none of these": train on the first half of the classes, and test on all.

PYTHONPATH=examples python benchmarks/none_of_these.py DATA
"""

import torch
from experiment import DEFAULTS, Experiment, Table, flags, halves, load

args = flags(__doc__, seeds=(0, 1, 2)).parse_args()
experiment, train, test = Experiment(args), load(args.dataset, "train"), load(args.dataset, "test")
known = halves(train.classes)[0]


def rates(seed):
    rows = train.keep(known).sample(16, seed)
    classifier = experiment.classifier(experiment.with_statistics(experiment.train_method(DEFAULTS, rows, seed), rows))
    answers = classifier.answers(experiment.encode(test).features, known, allow_none=True)
    none, is_known = torch.tensor([answer["label"] is None for answer in answers]).float(), test.labels < len(known)
    return none[~is_known].mean().item(), none[is_known].mean().item()


Table("data", "hits", "false alarms").row(args.dataset.rpartition("/")[2], [rates(seed) for seed in args.seeds])
