"""Saving, restoring and checking checkpoints at any URI."""

from fsio.checkpoint.comparison import Change, Diff, diff
from fsio.checkpoint.conversion import Conversion, convert
from fsio.checkpoint.enforcement import Finding, RuleError
from fsio.checkpoint.frameworks.shards import Shard
from fsio.checkpoint.loading import load, open
from fsio.checkpoint.policy import Policy
from fsio.checkpoint.reader import Reader
from fsio.checkpoint.removal import remove
from fsio.checkpoint.rules import Rule
from fsio.checkpoint.saving import save
from fsio.checkpoint.table import TensorInfo
from fsio.checkpoint.training.background import save_async
from fsio.checkpoint.training.engines import JaxGroup, TorchGroup
from fsio.checkpoint.training.groups import Group
from fsio.checkpoint.training.manager import Manager
from fsio.checkpoint.training.steps import Step, list_steps
from fsio.checkpoint.verification import Report, verify

__all__ = [
    "Change",
    "Conversion",
    "Diff",
    "Finding",
    "Group",
    "JaxGroup",
    "Manager",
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
    "remove",
    "save",
    "save_async",
    "verify",
]
