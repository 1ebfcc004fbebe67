"""The implementation. Each package imports only from those before it:

inputs, scan, segments, layout, estimators, data, logs, training, analysis, check.
"""
