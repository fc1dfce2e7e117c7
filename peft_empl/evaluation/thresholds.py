"""A `min_score` that promises an error rate: Learn then Test (Angelopoulos et al. 2021)."""

import numpy as np
from scipy.stats import beta, binom

#: The chance that the promise is broken.
RISK = 0.1
#: From 0.9999 down to 0, and closest near 1, where most scores lie.
MIN_SCORES = np.unique((1 - np.geomspace(1e-4, 1, 300)).round(4))[::-1]
MOST_IMAGES, SIZES_TRIED = 10**6, 1000


def promise(scores: np.ndarray, wrong: np.ndarray, groups: np.ndarray, max_error: float) -> dict[str, float | None]:
    """The lowest `min_score` and the share `answered`; else `images_needed`, if more images like these would do."""
    answered = scores >= MIN_SCORES[:, None]
    _, group_of, group_sizes = np.unique(groups, return_inverse=True, return_counts=True)
    weights, mistakes = 1 / group_sizes[group_of], answered & wrong
    counts = (answered @ weights).round(6)
    # The test is of groups. Large ones must not hide behind that, so the images' own rate counts if it is worse.
    rates = np.maximum(mistakes @ weights / counts.clip(min=1e-6), mistakes.sum(1) / answered.sum(1).clip(min=1))
    if (place := _last_to_pass(counts, rates, max_error)) is not None:
        return {"min_score": MIN_SCORES[place].item(), "answered": answered[place].mean().item(), "images_needed": None}
    sizes = np.geomspace(len(scores), max(MOST_IMAGES, len(scores)), SIZES_TRIED).round().astype(int).tolist()
    enough = (size for size in sizes if _last_to_pass(counts * size / len(scores), rates, max_error) is not None)
    return {"min_score": None, "answered": None, "images_needed": next(enough, None)}


def _last_to_pass(counts: np.ndarray, rates: np.ndarray, max_error: float) -> int | None:
    """Binomial tests in a fixed sequence, each of which hands its level on if it passes (Wiens's fallback procedure).

    The first has half of the risk. The rest is spread over all, so that an early mistake does not end the sequence.
    """
    # The last is tested, and each that may hold one more mistake than any before. No label has a say in that choice.
    allowed = np.maximum.accumulate(binom.ppf(RISK / 2, counts.astype(int), max_error))
    places = np.union1d(np.flatnonzero(np.diff(allowed, prepend=0)), [len(counts) - 1])
    # The binomial tail, for counts that need not be whole.
    p_values = beta.cdf(1 - max_error, counts * (1 - rates), counts * rates + 1)
    level, last = RISK / 2, None
    for place in places.tolist():
        level += RISK / 2 / len(places)
        if p_values[place] <= level:
            last = place
        else:
            level = 0
    return last
