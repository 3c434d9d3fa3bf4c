"""Saving, restoring and checking checkpoints at any URI."""

from typing import TYPE_CHECKING

from fsio import lazy

if TYPE_CHECKING:
    from fsio.checkpoint.access.groups import JaxGroup, TorchGroup
    from fsio.checkpoint.access.loading import load, open
    from fsio.checkpoint.access.reader import Reader
    from fsio.checkpoint.access.saving import save
    from fsio.checkpoint.access.warm_starts import WarmStart, warm_start
    from fsio.checkpoint.formats.bundle.objects import ObjectGraph, read_graph
    from fsio.checkpoint.formats.common.team import Group
    from fsio.checkpoint.manager.averaging import average
    from fsio.checkpoint.manager.background import save_async
    from fsio.checkpoint.manager.listing import list_steps
    from fsio.checkpoint.manager.manager import Manager
    from fsio.checkpoint.manager.steps import Step
    from fsio.checkpoint.manager.write_queue import WriteQueue
    from fsio.checkpoint.schema.audit import Finding, RuleError
    from fsio.checkpoint.schema.policy import Policy
    from fsio.checkpoint.schema.rules import Rule
    from fsio.checkpoint.schema.table import TensorInfo
    from fsio.checkpoint.tools.changes import Change
    from fsio.checkpoint.tools.comparison import Diff, diff
    from fsio.checkpoint.tools.conversion import convert
    from fsio.checkpoint.tools.removal import remove
    from fsio.checkpoint.tools.rewriting import Conversion
    from fsio.checkpoint.tools.verification import Report, verify
    from fsio.checkpoint.trees.frameworks.shards import Shard, Shards
    from fsio.checkpoint.trees.opaque import Opaque
    from fsio.checkpoint.trees.random_state import RandomState

__all__ = [
    "Change",
    "Conversion",
    "Diff",
    "Finding",
    "Group",
    "JaxGroup",
    "Manager",
    "ObjectGraph",
    "Opaque",
    "Policy",
    "RandomState",
    "Reader",
    "Report",
    "Rule",
    "RuleError",
    "Shard",
    "Shards",
    "Step",
    "TensorInfo",
    "TorchGroup",
    "WarmStart",
    "WriteQueue",
    "average",
    "convert",
    "diff",
    "list_steps",
    "load",
    "open",
    "read_graph",
    "remove",
    "save",
    "save_async",
    "verify",
    "warm_start",
]

# Each of these is imported on first use, so that a look at a checkpoint pays for no other.
_NAMES_BY_MODULE = {
    "access.groups": "JaxGroup TorchGroup",
    "access.loading": "load open",
    "access.reader": "Reader",
    "access.saving": "save",
    "access.warm_starts": "WarmStart warm_start",
    "formats.bundle.objects": "ObjectGraph read_graph",
    "formats.common.team": "Group",
    "manager.averaging": "average",
    "manager.background": "save_async",
    "manager.listing": "list_steps",
    "manager.manager": "Manager",
    "manager.steps": "Step",
    "manager.write_queue": "WriteQueue",
    "schema.audit": "Finding RuleError",
    "schema.policy": "Policy",
    "schema.rules": "Rule",
    "schema.table": "TensorInfo",
    "tools.changes": "Change",
    "tools.comparison": "Diff diff",
    "tools.conversion": "convert",
    "tools.removal": "remove",
    "tools.rewriting": "Conversion",
    "tools.verification": "Report verify",
    "trees.frameworks.shards": "Shard Shards",
    "trees.opaque": "Opaque",
    "trees.random_state": "RandomState",
}

if not TYPE_CHECKING:
    __getattr__, __dir__ = lazy.exports(globals(), _NAMES_BY_MODULE)
