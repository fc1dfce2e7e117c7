"""The metrics of compositional zero-shot learning, for `product.py`."""

import numpy as np


def pair_metrics(scores, labels, seen):
    """Closed-world metrics over attribute-object pairs. `seen` marks the candidate pairs that training had."""
    scores, labels, seen = np.asarray(scores, dtype=float), np.asarray(labels), np.asarray(seen)
    of_seen = seen[labels]
    if of_seen.all() or not of_seen.any():
        raise ValueError("Pair metrics need test images of both seen and unseen pairs.")

    # An unseen image can be right if its pair leads the unseen ones. The bias must then lift it past the seen.
    can_be_right = ~of_seen & (np.where(seen, -np.inf, scores).argmax(1) == labels)
    margins = np.sort((scores[:, seen].max(1) - scores[np.arange(len(labels)), labels])[can_be_right])
    biases = [*(margins[:: max(len(margins) // 20, 1)] - 1e-4), 1000]  # CSP stops just short of each margin

    right = np.array([(scores + bias * ~seen).argmax(1) == labels for bias in biases])
    seen_accuracy, unseen_accuracy = right[:, of_seen].mean(1), right[:, ~of_seen].mean(1)
    harmonic = 2 * seen_accuracy * unseen_accuracy / np.maximum(seen_accuracy + unseen_accuracy, 1e-12)
    return {
        "best_seen": float(seen_accuracy.max()),
        "best_unseen": float(unseen_accuracy.max()),
        "best_hm": float(harmonic.max()),
        "auc": float((np.diff(unseen_accuracy) * (seen_accuracy[1:] + seen_accuracy[:-1]) / 2).sum()),
    }
