"""A new rule is one file here and one entry in RULES."""

from demask_shard.decoding.rules.fixed import Fixed
from demask_shard.decoding.rules.rule import Rule
from demask_shard.decoding.rules.threshold import Threshold

RULES: dict[str, type[Rule]] = {"threshold": Threshold, "fixed": Fixed}
