"""The measurements behind the documented figures. Run each as `python -m benchmarks.NAME`."""
