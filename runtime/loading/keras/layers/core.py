"""Dense layers, embeddings, activations, masks, and the layers that only act in training."""

from typing import Any, Literal

from fsio.runtime.loading.keras import activations
from fsio.runtime.loading.keras import functions as f
from fsio.runtime.loading.keras.shapes import labelled
from fsio.runtime.loading.keras.symbols import BOOL, INT32, Symbol
from fsio.runtime.loading.keras.table import Site, Sizes, layer

_OF_TRAINING = """
    Dropout SpatialDropout#D AlphaDropout GaussianDropout GaussianNoise ActivityRegularization
    StochasticDepth
"""
_AUGMENTATIONS = """
    AugMix CutMix MixUp RandAugment RandomBrightness RandomColorDegeneration
    RandomColorJitter RandomContrast RandomElasticTransform RandomErasing RandomFlip
    RandomGaussianBlur RandomGrayscale RandomHeight RandomHue RandomInvert RandomPerspective
    RandomPosterization RandomRotation RandomSaturation RandomSharpness RandomShear
    RandomTranslation RandomWidth RandomZoom
"""
_HOPELESS = -1e9


def hidden(at: Site, scores: Symbol, mask: Symbol) -> Any:
    """Hides scores from a softmax. Keras used to add, so a row all hidden had a gradient."""
    is_robust = any(value for key, value in at.layer.config.items() if "robust_masking" in key)
    if is_robust or at.era.version >= (3, 7):
        return f.where(mask, scores, _HOPELESS)
    return scores + f.where(mask, at.graph.tensor(0, scores.dtype), _HOPELESS)


@layer(_AUGMENTATIONS, ignore=".*")
@layer(_OF_TRAINING, keeps_mask=True, ignore=".*")
@layer("Identity", keeps_mask=True, since=3, casts=False)
def _identity(at: Site, x: Any) -> Any:
    return x


def project(x: Symbol, kernel: Symbol, bias: Symbol | None, activation: Any = None) -> Symbol:
    """Multiplies the last axis by a matrix, as one MatMul that can absorb what follows."""
    rows = x if x.ndim == 2 else f.reshape(x, [-1, kernel.size(0)])
    y = rows.astype(kernel.dtype).op("MatMul", kernel)
    y = y if bias is None else y.op("BiasAdd", bias)
    y = activation(y) if activation else y
    return y if x.ndim == 2 else f.reshape(y, [*x.sizes()[:-1], y.shape[-1]])


@layer("Dense", keeps_mask=True)
def _dense(
    at: Site,
    x: Symbol,
    *,
    units: int,
    activation: Any = None,
    use_bias: bool = True,
    quantization_config: None = None,
) -> Symbol:
    kernel = at.weight("kernel", [x.shape[-1], units])
    bias = at.weight("bias", [units]) if use_bias else None
    if isinstance(activation, str) and activation not in at.model.custom:
        return project(x, kernel, bias, at.activation(activation))
    return at.activation(activation)(project(x, kernel, bias))


@layer("EinsumDense")
def _einsum_dense(
    at: Site,
    x: Symbol,
    *,
    equation: str,
    output_shape: int | list[int | None],
    activation: Any = None,
    bias_axes: str | None = None,
    quantization_config: None = None,
) -> Symbol:
    source, letters, result = equation.replace("->", ",").split(",")
    named = result.replace("...", "")
    given = output_shape if isinstance(output_shape, list) else [output_shape]
    sizes: dict[str, Any] = dict(zip(named[::-1], given[::-1], strict=False))
    sizes |= labelled(source, x.shape)
    kernel = at.weight("kernel", [sizes[letter] for letter in letters])
    y = f.einsum(equation, x.astype(at.dtype), kernel)
    if bias_axes:
        tail = named[min(map(named.index, bias_axes)) :]
        shape = [sizes[letter] if letter in bias_axes else 1 for letter in tail]
        elided = [1] * len(sizes["."]) if result.endswith("...") else []
        y = y + at.weight("bias", shape + elided)
    return at.activation(activation)(y)


@layer("Highway")
def _highway(at: Site, x: Symbol, *, activation: Any = None, use_bias: bool = True) -> Any:
    kernels = [at.weight(name, x.shape[-1:] * 2) for name in ("kernel", "carry_kernel")]
    biases = [at.weight(n, x.shape[-1:]) if use_bias else None for n in ("bias", "carry_bias")]
    gate = project(x, kernels[1], biases[1]).op("Sigmoid")
    return gate * project(x, kernels[0], biases[0], at.activation(activation)) + (1 - gate) * x


@layer("MaxoutDense")
def _maxout(at: Site, x: Symbol, *, units: int, nb_feature: int, use_bias: bool = True) -> Symbol:
    y = f.einsum("bi,fio->bfo", x, at.weight("kernel", [nb_feature, x.shape[-1], units]))
    return f.reduction("Max", y + at.weight("bias", [nb_feature, units]) if use_bias else y, 1)


@layer("Embedding", casts=False)
def _embedding(
    at: Site,
    x: Symbol,
    *,
    input_dim: int,
    output_dim: int,
    mask_zero: bool = False,
    sparse: Literal[False] = False,
    quantization_config: None = None,
) -> Symbol:
    ids = x if x.dtype.name in ("int32", "int64") else x.astype(INT32)
    y = f.gather(at.weight("embeddings", [input_dim, output_dim]), ids).astype(at.compute_dtype)
    return y.masked(x != 0 if mask_zero else None)


@layer("Masking")
def _masking(at: Site, x: Symbol, *, mask_value: float = 0.0) -> Symbol:
    mask = f.reduction("Any", x != mask_value, -1)
    return f.where(f.expand_dims(mask, -1), x, 0).masked(mask)


@layer("Activation", keeps_mask=True)
def _activation(at: Site, x: Symbol, *, activation: Any) -> Symbol:
    return at.activation(activation)(x)


@layer("ReLU", keeps_mask=True)
def _relu(
    at: Site,
    x: Symbol,
    *,
    max_value: float | None = None,
    negative_slope: float = 0.0,
    threshold: float = 0.0,
) -> Any:
    return activations.relu(x, float(negative_slope), max_value, float(threshold))


@layer("LeakyReLU", keeps_mask=True)
def _leaky_relu(
    at: Site, x: Symbol, *, alpha: float = 0.3, negative_slope: float | None = None
) -> Any:
    return activations.relu(x, float(alpha if negative_slope is None else negative_slope))


@layer("ELU", keeps_mask=True)
def _elu(at: Site, x: Symbol, *, alpha: float = 1.0) -> Symbol:
    return activations.elu(x, alpha)


@layer("ThresholdedReLU", keeps_mask=True)
def _thresholded_relu(at: Site, x: Symbol, *, theta: float = 1.0) -> Symbol:
    return f.where(x > theta, x, 0)


@layer("PReLU", keeps_mask=True)
def _prelu(at: Site, x: Symbol, *, shared_axes: int | list[int | None] | None = None) -> Any:
    shared = shared_axes if isinstance(shared_axes, list) else [shared_axes]
    shape = [1 if axis in shared else size for axis, size in enumerate(x.shape)]
    return x.op("Relu") - at.weight("alpha", shape[1:]) * (-x).op("Relu")


@layer("ParametricSoftplus", keeps_mask=True)
def _parametric_softplus(at: Site, x: Symbol) -> Any:
    alpha, beta = (at.weight(name, x.shape[1:]) for name in ("alpha", "beta"))
    return alpha * (beta * x).op("Softplus")


@layer("SReLU", keeps_mask=True)
def _s_shaped_relu(at: Site, x: Symbol) -> Any:
    names = "t_left", "a_left", "t_right", "a_right"
    start, before, length, after = (at.weight(name, x.shape[1:]) for name in names)
    end = start + abs(length)
    return f.clip(x, start, end) - before * (start - x).op("Relu") + after * (x - end).op("Relu")


@layer("Softmax", keeps_mask=True, ignore="robust_masking")
def _softmax(at: Site, x: Symbol, mask: Symbol | None = None, *, axis: Sizes = -1) -> Any:
    mask = x.mask if mask is None else mask
    if mask is None:
        return activations.softmax(x, axis)
    mask = mask if mask.dtype == BOOL else mask > 0.5
    y = activations.softmax(hidden(at, x, mask), axis)
    return f.where(mask, y, 0) if at.era.has_softmax_zeroed else y


@layer("SpectralNormalization", ignore="power_iterations")
def _spectral_normalization(at: Site, x: Symbol) -> Any:
    """Training leaves the kernel normalized."""
    at.skip("vector_u")
    return at.model.apply(at.layer.inner["layer"], x)


@layer("LayerScale", ignore="init_values")
def _layer_scale(at: Site, x: Symbol, *, projection_dim: int) -> Any:
    """Of `keras.applications`' ConvNeXt."""
    return x * at.weight("gamma", [projection_dim])


@layer("CustomScaleLayer")
def _scaled_residual(at: Site, xs: list[Symbol], *, scale: float) -> Any:
    """Of `keras.applications`' InceptionResNetV2."""
    return xs[0] + xs[1] * scale
