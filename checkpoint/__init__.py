"""Saving, restoring and checking checkpoints at any URI."""

from fsio.checkpoint.loading import load, open
from fsio.checkpoint.policy import Policy
from fsio.checkpoint.reader import Reader
from fsio.checkpoint.saving import remove, save
from fsio.checkpoint.table import TensorInfo
from fsio.checkpoint.verification import Finding, Report, verify

__all__ = [
    "Finding",
    "Policy",
    "Reader",
    "Report",
    "TensorInfo",
    "load",
    "open",
    "remove",
    "save",
    "verify",
]
