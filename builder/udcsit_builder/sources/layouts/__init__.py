"""Directory layouts: one module for each known dataset, and `plain` for all other sources."""

from ..official import UDCSIT_CREDIT
from . import feng_r, feng_s, mipi, srudc, zhou_s

KNOWN_LAYOUTS = (feng_s.find_pairs, feng_r.find_pairs, zhou_s.find_pairs, srudc.find_pairs, mipi.find_pairs)
"""The functions that are tried on a source, in order. Each returns no pairs if the files have another layout."""
KNOWN_CREDITS = (UDCSIT_CREDIT, feng_s.CREDIT, feng_r.CREDIT, zhou_s.CREDIT, srudc.CREDIT, mipi.CREDIT)
