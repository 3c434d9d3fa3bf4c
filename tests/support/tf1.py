"""Building graphs as TensorFlow 1 did."""

from contextlib import contextmanager

import tensorflow as tf


@contextmanager
def control_flow_v1():
    """Makes conditionals, loops and TensorArrays out of Switch, Merge, Enter and Exit."""
    tf.compat.v1.disable_control_flow_v2()
    try:
        yield
    finally:
        tf.compat.v1.enable_control_flow_v2()
