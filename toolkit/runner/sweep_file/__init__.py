"""Sweeps that are written down as `.toml` files."""
