"""A new rule is one file here and one entry in RULES."""

from demask_shard.decoding.rules.credit import Credit
from demask_shard.decoding.rules.fixed import Fixed
from demask_shard.decoding.rules.hierarchy import Hierarchy
from demask_shard.decoding.rules.indel import Indel
from demask_shard.decoding.rules.joint import Joint
from demask_shard.decoding.rules.rule import Rule
from demask_shard.decoding.rules.scheduled import Scheduled
from demask_shard.decoding.rules.soft import Soft
from demask_shard.decoding.rules.threshold import Threshold

RULES: dict[str, Rule] = {
    "threshold": Threshold(),
    "credit": Credit(),
    "hierarchy": Hierarchy(),
    "fixed": Fixed(),
    "soft": Soft(),
    "joint": Joint(),
}
# Each of these is offered only by the families that name it in `own_rules`.
OWN_RULES: dict[str, Rule] = {"indel": Indel(), "scheduled": Scheduled()}
ALL_RULES = RULES | OWN_RULES
