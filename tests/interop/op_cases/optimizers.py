import numpy as np
import tensorflow as tf
from tensorflow.python.framework import op_def_registry

from tests.support.op_cases import Program, floats

OPTIONS = {
    "GradientDescent": {},
    "Momentum": {"use_nesterov": True},
    "KerasMomentum": {"use_nesterov": True},
    "Adagrad": {"update_slots": False},
    "AdagradV2": {"update_slots": False},
    "Adadelta": {},
    "RMSProp": {},
    "CenteredRMSProp": {},
    "Adam": {"use_nesterov": True},
    "AdamWithAmsgrad": {},
    "AdaMax": {},
    "Ftrl": {"multiply_linear_by_lr": True},
    "FtrlV2": {"multiply_linear_by_lr": True},
    "ProximalGradientDescent": {},
    "ProximalAdagrad": {},
}
ROWS = [3, 0, 3]


def two_steps(definition, options):
    """Returns runs that set up an op's variables, apply it twice and read them."""
    sparse = "Sparse" in definition.name
    inputs, variables = {}, []
    for seed, argument in enumerate(definition.input_arg):
        if argument.is_ref or argument.type == tf.resource:
            low, high = (0.1, 0.5) if argument.name == "mg" else (1, 2)
            initial = floats(4, 2, low=low, high=high, seed=seed)
            variable = tf.compat.v1.Variable(initial, use_resource=not argument.is_ref)
            variables.append(variable)
            value = variable if argument.is_ref else variable.handle
        elif argument.name in ("grad", "delta"):
            value = floats(len(ROWS) if sparse else 4, 2)
        else:
            setting = floats(low=0.1, high=0.9, seed=seed)
            value = {"indices": ROWS, "lr_power": np.float32(-0.4)}.get(argument.name, setting)
        inputs[argument.name] = value
    step = getattr(tf.raw_ops, definition.name)(**inputs, **options)
    reads = [tf.identity(variable) for variable in variables]
    return [[variable.initializer for variable in variables], step, step, reads]


def every_form(name):
    def build():
        forms = ["Apply", "ResourceApply", "SparseApply", "ResourceSparseApply"]
        definitions = filter(None, (op_def_registry.get(form + name) for form in forms))
        variants = [{}, OPTIONS[name]] if OPTIONS[name] else [{}]
        return [run for d in definitions for options in variants for run in two_steps(d, options)]

    return Program(f"optimizer_{name}", build)


CASES = [every_form(name) for name in OPTIONS]
