"""Saving, restoring and checking checkpoints at any URI."""

from fsio.checkpoint.comparison import Change, Diff, diff
from fsio.checkpoint.conversion import Conversion, convert
from fsio.checkpoint.enforcement import Finding, RuleError
from fsio.checkpoint.loading import load, open
from fsio.checkpoint.policy import Policy
from fsio.checkpoint.reader import Reader
from fsio.checkpoint.removal import remove
from fsio.checkpoint.rules import Rule
from fsio.checkpoint.saving import save
from fsio.checkpoint.table import TensorInfo
from fsio.checkpoint.verification import Report, verify

__all__ = [
    "Change",
    "Conversion",
    "Diff",
    "Finding",
    "Policy",
    "Reader",
    "Report",
    "Rule",
    "RuleError",
    "TensorInfo",
    "convert",
    "diff",
    "load",
    "open",
    "remove",
    "save",
    "verify",
]
