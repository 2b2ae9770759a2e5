"""Scoring of predictions under the default protocol or a published one, with means by label."""

from .pair import PROTOCOLS, Protocol, Reference, get_scoring_rules, score_pair, validate_has_gt
from .scores import Scores

__all__ = ["PROTOCOLS", "Protocol", "Reference", "Scores", "get_scoring_rules", "score_pair", "validate_has_gt"]
