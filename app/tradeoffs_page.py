"""Trade-offs: error against speed-up, and the fastest choice within an error budget."""

import results_page
import source

from toolkit.store import load

path = source.store_path()
if path.exists() and len(trials := load(path)):
    results_page.show(trials, path)
else:
    results_page.welcome(path)
