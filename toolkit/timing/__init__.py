"""The paired timer, peak memory and the roofline."""
