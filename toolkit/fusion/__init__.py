"""A graph pass that swaps fc -> add -> layer norm, instance norm and conv3d for Triton kernels."""

from toolkit.fusion.rewrite import Fusion, Site, fuse

__all__ = ["Fusion", "Site", "fuse"]
