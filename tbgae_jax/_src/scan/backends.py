"""Selects the backend that scans a row."""

from typing import Literal

import jax

from tbgae_jax._src.scan.affine import AffineRow
from tbgae_jax._src.scan.blocked import BlockedScan, scan_blocked
from tbgae_jax._src.scan.reference import ReferenceScan, scan_reference

Implementation = Literal["auto", "associative_scan", "blocked"]
type Scan = ReferenceScan | BlockedScan

BLOCKED_PLATFORMS = ("cpu", "gpu", "tpu")
"""The platforms whose compilers the blocked backend is written for."""


def scan_row(row: AffineRow, implementation: Implementation) -> Scan:
    """Composes the maps of `row`. Both backends give an object with the same three methods."""
    if implementation == "auto" and jax.default_backend() in BLOCKED_PLATFORMS:
        implementation = "blocked"
    return scan_blocked(row) if implementation == "blocked" else scan_reference(row)
