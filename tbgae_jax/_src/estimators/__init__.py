"""The clocks, the recursion, and each way to call it."""
