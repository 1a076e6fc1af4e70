"""Works out after how many calls compiling has paid for itself."""

import math

import numpy as np
import pandas as pd


def break_even(rows: pd.DataFrame) -> pd.DataFrame:
    """Keep the compiled, timed and `ok` rows of `current` ones, and add `calls` and `outlook`.

    `calls` is the compile time over what one call saves against eager fp32. `calls_low` and
    `calls_high` follow from the speed-up's interval. The outlook is `pays`, `never` if the trial
    is slower, or `undecided` if the interval includes 1; only `pays` has finite calls.
    """
    timed = (rows["speedup"] > 0) & (rows["baseline_ms"] > 0)
    rows = rows[timed & (rows["status"] == "ok") & (rows["compile_s"] > 0)]
    low, high = (rows[end].fillna(rows["speedup"]) for end in ("speedup_low", "speedup_high"))

    def calls(speedup: pd.Series) -> pd.Series:
        # The paired ratio is steadier than the difference of two medians.
        saved_ms = rows["baseline_ms"] * (1 - 1 / speedup)
        return (1e3 * rows["compile_s"] / saved_ms).where(low > 1, math.inf)

    return rows.assign(
        calls=calls(rows["speedup"]),
        calls_low=calls(high),
        calls_high=calls(low),
        outlook=np.select([low > 1, high < 1], ["pays", "never"], "undecided"),
    )
