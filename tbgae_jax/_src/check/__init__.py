"""`python -m tbgae_jax --check`: the library tried on the devices at hand."""
