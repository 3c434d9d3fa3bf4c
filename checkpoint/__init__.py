"""Saving, restoring and checking checkpoints at any URI."""

from fsio.checkpoint.checks.enforcement import Finding, RuleError
from fsio.checkpoint.checks.policy import Policy
from fsio.checkpoint.checks.rules import Rule
from fsio.checkpoint.checks.verification import Report, verify
from fsio.checkpoint.frameworks.shards import Shard
from fsio.checkpoint.loading import load, open
from fsio.checkpoint.objects import ObjectGraph, read_graph
from fsio.checkpoint.paths.removal import remove
from fsio.checkpoint.reader import Reader
from fsio.checkpoint.saving import save
from fsio.checkpoint.table import TensorInfo
from fsio.checkpoint.tools.comparison import Change, Diff, diff
from fsio.checkpoint.tools.conversion import Conversion, convert
from fsio.checkpoint.training.background import save_async
from fsio.checkpoint.training.engines import JaxGroup, TorchGroup
from fsio.checkpoint.training.groups import Group
from fsio.checkpoint.training.manager import Manager
from fsio.checkpoint.training.steps import Step, list_steps

__all__ = [
    "Change",
    "Conversion",
    "Diff",
    "Finding",
    "Group",
    "JaxGroup",
    "Manager",
    "ObjectGraph",
    "Policy",
    "Reader",
    "Report",
    "Rule",
    "RuleError",
    "Shard",
    "Step",
    "TensorInfo",
    "TorchGroup",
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
]
