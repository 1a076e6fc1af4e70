"""One trial. `stages.py` runs it, `records.py` holds its findings and `row.py` makes its row."""
