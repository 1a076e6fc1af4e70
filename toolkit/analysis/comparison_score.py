"""Decides whether a trial's score changed by more than the intervals of its drops allow."""

import math

from toolkit.analysis.score_wording import is_scored
from toolkit.analysis.wording import Row

# A cosine's interval can be so narrow that another order of summation leaves it. A change of less
# than this share of the score is not worth failing a build for.
SMALLEST_CHANGE = 1e-4


def judge_score(old: Row, new: Row, same_data: bool = True) -> tuple[str, str]:
    """Return better, worse, same or undecided, with a note. Both are empty without scores."""
    if not (is_scored(old) and is_scored(new)):
        one_sided = is_scored(old) != is_scored(new) and old["status"] == new["status"] == "ok"
        return ("undecided", "Only one side has a score.") if one_sided else ("", "")
    if any(str(old[name]) != str(new[name]) for name in ("metric", "examples")):
        return "undecided", "The sides were scored by different metrics or on different examples."
    if not same_data:
        # Other examples give another score, but what a precision costs can still be compared.
        if new["score_drop_low"] > old["score_drop_high"] + SMALLEST_CHANGE:
            return "worse", "The data changed, so only the drops are compared."
        return "undecided", "The data changed, so the scores are not compared."
    # The scores themselves also show a fall that eager fp32 shares, which the drops would hide.
    fall = old["score"] - new["score"]
    if math.isnan(fall):
        fall = new["score_drop"] - old["score_drop"]
    size = abs(old["score"]) if math.isfinite(old["score"]) else 0.0
    if not abs(fall) > SMALLEST_CHANGE * size:
        return "same", ""
    high, low = (old, new) if fall > 0 else (new, old)
    # The distance at which the two intervals cease to overlap.
    allowed = high["score_drop_high"] - high["score_drop"]
    allowed += low["score_drop"] - low["score_drop_low"]
    if math.isfinite(fall) and not math.isfinite(allowed):
        return "undecided", "A drop has no bounded interval: score more examples."
    if abs(fall) <= allowed < math.inf:
        return "same", ""
    return "worse" if fall > 0 else "better", ""
