"""`Layout`, its masks, its validation, and the `jit` wrapper. This layer knows no clocks."""
