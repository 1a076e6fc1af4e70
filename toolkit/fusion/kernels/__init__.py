"""The Triton kernels, and the plans that launch them. Importing a module here imports Triton."""
