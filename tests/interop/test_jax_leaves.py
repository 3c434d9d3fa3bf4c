import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from flax.training.train_state import TrainState

import fsio
from fsio import checkpoint
from fsio.checkpoint.trees import flattening

INPUTS = np.linspace(-1, 1, 12, dtype=np.float32).reshape(4, 3)


@pytest.fixture
def uri(tmp_path):
    return tmp_path / "a"


def bits(tree):
    def plain(leaf):
        is_key = jnp.issubdtype(jnp.asarray(leaf).dtype, jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(leaf) if is_key else leaf).tobytes()

    return list(map(plain, jax.tree.leaves(tree)))


@pytest.mark.parametrize("abstract", [False, True])
def test_arrays_come_back_with_their_types(uri, abstract):
    def make(seed):
        return {
            **{
                name: jnp.full(3, seed, name)
                for name in ("bfloat16", "int4", "float8_e4m3fn", "bool")
            },
            "weak": jnp.asarray(seed + 0.5),
            "weak row": jnp.full(3, seed),
            "key": jax.random.key(seed),
            "keys": jax.random.split(jax.random.key(seed, impl="rbg")),
            "raw key": jax.random.PRNGKey(seed),
        }

    checkpoint.save(uri, make(1))
    like = jax.eval_shape(lambda: make(0)) if abstract else make(0)

    restored = checkpoint.load(uri, like=like)

    assert jax.tree.map(jax.typeof, restored) == jax.tree.map(jax.typeof, make(1))
    assert bits(restored) == bits(make(1))
    assert not any(array.committed for array in restored.values())
    assert checkpoint.load(uri)["key"].tolist() == [0, 1]


def test_an_array_is_not_copied_on_the_way_out():
    array = jnp.ones(10_000, jnp.bfloat16)
    assert flattening.flatten(array)[1]["value"].array.ctypes.data == array.unsafe_buffer_pointer()


def test_a_snapshot_survives_donation(uri):
    array = jnp.ones(1 << 20)
    future = checkpoint.save_async(uri, array)
    jax.jit(lambda x: x + 1, donate_argnums=0)(array)
    future.result()
    assert (checkpoint.load(uri) == 1).all()


def test_what_has_no_values_or_would_be_cut_down_is_refused(uri):
    deleted = jnp.ones(2)
    deleted.delete()
    for leaf in (deleted, jax.ShapeDtypeStruct((2,), "float32")):
        with pytest.raises(fsio.InvalidArgumentError, match="no values"):
            checkpoint.save(uri, leaf)
    with pytest.raises(fsio.InvalidArgumentError, match="traced"):
        jax.jit(lambda x: checkpoint.save(uri, x))(1.0)
    checkpoint.save(uri, np.ones(2))
    with pytest.raises(fsio.InvalidArgumentError, match="x64"):
        checkpoint.load(uri, like=jax.ShapeDtypeStruct((2,), "float64"))


@pytest.mark.parametrize("jitted", [False, True])
@pytest.mark.parametrize("abstract", [False, True])
def test_a_flax_train_state_resumes_bit_for_bit(uri, jitted, abstract):
    model = linen.Dense(2)
    optimizer = optax.chain(optax.clip(1.0), optax.adamw(optax.cosine_decay_schedule(0.1, 9)))

    def create(seed):
        parameters = model.init(jax.random.key(seed), INPUTS)
        return TrainState.create(apply_fn=model.apply, params=parameters, tx=optimizer)

    def step(state):
        gradients = jax.grad(lambda p: jnp.square(state.apply_fn(p, INPUTS)).sum())(state.params)
        return state.apply_gradients(grads=gradients)

    step = jax.jit(step) if jitted else step
    state = step(step(create(0)))
    checkpoint.save(uri, state)

    restored = checkpoint.load(uri, like=jax.eval_shape(create, 1) if abstract else create(1))

    assert jax.tree.structure(restored) == jax.tree.structure(state)
    assert restored.step == 2
    assert bits(step(restored).replace(step=0)) == bits(step(state).replace(step=0))
    assert checkpoint.load(uri, select="params/params/bias")["params"]["params"]["bias"].shape == (
        2,
    )


@pytest.mark.parametrize("way", ["state", "objects"])
def test_an_nnx_model_and_optimizer_resume_bit_for_bit(uri, way):
    def create(seed):
        rngs = nnx.Rngs(seed)
        model = nnx.Sequential(nnx.Linear(3, 2, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
        return model, nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)

    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: jnp.square(model(INPUTS)).sum())(model))
        return bits(nnx.state((model, optimizer)))

    first, second = create(0), create(1)
    step(*first)
    if way == "state":
        checkpoint.save(uri, nnx.state(first))
        nnx.update(second, checkpoint.load(uri, like=nnx.state(second)))
    else:
        checkpoint.save(uri, first)
        checkpoint.load(uri, into=second)

    assert step(*second) == step(*first)


SEVERAL_DEVICES = """
import sys, jax, numpy as np
jax.config.update("jax_num_cpu_devices", 4)
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from fsio import checkpoint

mesh = Mesh(np.array(jax.devices()).reshape(2, 2), ("x", "y"))
def spread(array, *axes):
    return jax.device_put(array, NamedSharding(mesh, PartitionSpec(*axes)))
whole, keys = np.arange(48, dtype="float16").reshape(6, 8), jax.random.split(jax.random.key(0), 4)
for name in ("a", "a.safetensors"):
    tree = [spread(whole, "x", "y"), spread(keys, "x"), spread(7), spread(whole[:0], "x")]
    checkpoint.save_async(f"{sys.argv[1]}/{name}", tree).result()
    like = [spread(whole * 0, None, "x"), spread(keys[::-1], "y"), spread(0), tree[3]]
    loaded = checkpoint.load(f"{sys.argv[1]}/{name}", like=like)
    for found, wanted, saved in zip(loaded, like, tree):
        assert found.sharding.is_equivalent_to(wanted.sharding, found.ndim)
        assert jax.typeof(found).weak_type == jax.typeof(wanted).weak_type
        assert (found == saved).all()
"""


def test_one_process_saves_and_reshards_arrays_on_several_devices(tmp_path):
    subprocess.run([sys.executable, "-c", SEVERAL_DEVICES, tmp_path], check=True)
    assert checkpoint.load(tmp_path / "a")[0].ravel().tolist() == list(range(48))
