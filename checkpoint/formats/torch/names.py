"""Which of the names in a pickle are foreign, and which are known to be harmless.

A name is listed in full or not at all: any module leads to `os` by some path of attributes.
"""

import re
from collections.abc import Iterable

from fsio.checkpoint.formats.torch import arrays, rebuilding
from fsio.checkpoint.formats.torch.tensors import STORAGE_TYPES, TYPES

_UNDERSTOOD_TEXT = """
    collections.OrderedDict collections.Counter collections.defaultdict _codecs.encode
    builtins.set builtins.frozenset builtins.dict builtins.complex builtins.bytes builtins.bytearray
    builtins.object copyreg._reconstructor copyreg.__newobj__ numpy.ndarray numpy.dtype
    torch.Tensor torch.nn.parameter.Parameter torch.autograd.variable.Variable
    torch.serialization._get_layout torch.per_tensor_affine torch.per_channel_affine
    torch.per_channel_affine_float_qparams torch.per_tensor_symmetric torch.per_channel_symmetric
"""
_INERT_TEXT = """
    builtins.list builtins.tuple builtins.int builtins.long builtins.float builtins.bool
    builtins.str builtins.unicode builtins.slice builtins.range builtins.xrange collections.deque
    argparse.Namespace types.SimpleNamespace decimal.Decimal fractions.Fraction uuid.UUID
    datetime.date datetime.datetime datetime.time datetime.timedelta datetime.timezone
    pathlib.PosixPath pathlib.WindowsPath pathlib.PurePosixPath pathlib.PureWindowsPath
    torch.device torch._utils._rebuild_meta_tensor_no_storage torch._utils._rebuild_nested_tensor
    torch.torch_version.TorchVersion torch.nn.backends.thnn._get_thnn_function_backend
    torch.nn.functional.relu torch.nn.functional.silu torch._C._nn.gelu
"""
_LAYERS_TEXT = """
    AdaptiveAvgPool1d AdaptiveAvgPool2d AdaptiveAvgPool3d AdaptiveLogSoftmaxWithLoss
    AdaptiveMaxPool1d AdaptiveMaxPool2d AdaptiveMaxPool3d AlphaDropout AvgPool1d AvgPool2d AvgPool3d
    BCELoss BCEWithLogitsLoss BatchNorm1d BatchNorm2d BatchNorm3d Bilinear CELU CTCLoss
    ChannelShuffle CircularPad1d CircularPad2d CircularPad3d ConstantPad1d ConstantPad2d
    ConstantPad3d Container Conv1d Conv2d Conv3d ConvTranspose1d ConvTranspose2d ConvTranspose3d
    CosineEmbeddingLoss CosineSimilarity CrossEntropyLoss CrossMapLRN2d Dropout Dropout1d Dropout2d
    Dropout3d ELU Embedding EmbeddingBag FeatureAlphaDropout Flatten Fold FractionalMaxPool2d
    FractionalMaxPool3d GELU GLU GRU GRUCell GaussianNLLLoss GroupNorm Hardshrink Hardsigmoid
    Hardswish Hardtanh HingeEmbeddingLoss HuberLoss Identity InstanceNorm1d InstanceNorm2d
    InstanceNorm3d KLDivLoss L1Loss LPPool1d LPPool2d LPPool3d LSTM LSTMCell LayerNorm LeakyReLU
    Linear LinearCrossEntropyLoss LinearCrossEntropyOptions LocalResponseNorm LogSigmoid LogSoftmax
    MSELoss MarginRankingLoss MaxPool1d MaxPool2d MaxPool3d MaxUnpool1d MaxUnpool2d MaxUnpool3d Mish
    Module ModuleDict ModuleList MultiLabelMarginLoss MultiLabelSoftMarginLoss MultiMarginLoss
    MultiheadAttention NLLLoss NLLLoss2d NonDynamicallyQuantizableLinear PReLU PairwiseDistance
    ParameterDict ParameterList PixelShuffle PixelUnshuffle PoissonNLLLoss RMSNorm RNN RNNBase
    RNNCell RNNCellBase RReLU ReLU ReLU6 ReflectionPad1d ReflectionPad2d ReflectionPad3d
    ReplicationPad1d ReplicationPad2d ReplicationPad3d SELU Sequential SiLU Sigmoid SmoothL1Loss
    SoftMarginLoss Softmax Softmax2d Softmin Softplus Softshrink Softsign SyncBatchNorm Tanh
    Tanhshrink Threshold Transformer TransformerDecoder TransformerDecoderLayer TransformerEncoder
    TransformerEncoderLayer TripletMarginLoss TripletMarginWithDistanceLoss Unflatten Unfold
    Upsample UpsamplingBilinear2d UpsamplingNearest2d ZeroPad1d ZeroPad2d ZeroPad3d _LinearWithBias
"""

_UNDERSTOOD = frozenset(
    [
        *_UNDERSTOOD_TEXT.split(),
        *rebuilding.KNOWN,
        *arrays.NAMES,
        *(f"{module}.{name}" for module in ("torch", "ml_dtypes") for name in TYPES),
        *(
            f"{module}.{kind}{what}"
            for module in ("torch", "torch.cuda", "torch.storage")
            for kind in STORAGE_TYPES
            for what in ("Storage", "Tensor")
        ),
    ]
)
_INERT = frozenset(_INERT_TEXT.split())
_LAYERS = frozenset(_LAYERS_TEXT.split())
_LAYER = re.compile(r"torch\.nn\.modules\.[a-z]+\.(\w+)")


def foreign(names: Iterable[str]) -> dict[str, bool]:
    """Maps each name that fsio does not understand to whether it is known to be harmless."""
    return {name: _is_harmless(name) for name in sorted(names) if name not in _UNDERSTOOD}


def _is_harmless(name: str) -> bool:
    layer = _LAYER.fullmatch(name)
    return name in _INERT or bool(layer and layer[1] in _LAYERS)
