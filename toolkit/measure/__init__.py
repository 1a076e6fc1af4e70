"""One trial in, one row out: the reference, the verdict, the timing and the evidence."""
