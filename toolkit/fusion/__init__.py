"""A graph pass that turns fc -> add -> layer norm into one op."""

from toolkit.fusion.rewrite import Fusion, Site, fuse

__all__ = ["Fusion", "Site", "fuse"]
