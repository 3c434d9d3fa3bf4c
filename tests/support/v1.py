"""Builds V1 checkpoints by hand."""

from fsio.checkpoint.formats.common import slice_keys
from fsio.checkpoint.formats.common.sstable import build_table
from fsio.checkpoint.schema import dtypes, tensor_proto, tf_types
from fsio.checkpoint.schema.protos.tensor_pb2 import TensorProto, TensorSliceProto
from fsio.checkpoint.schema.protos.v1_pb2 import SavedTensorSlices


def v1_file(tensors, dtype="float32", field="float_val"):
    """`tensors` maps a name to a shape and `{(first row, rows) or None: values}`."""
    listing = SavedTensorSlices()
    listing.meta.SetInParent()
    records = []
    for name, (shape, slices) in tensors.items():
        listed = listing.meta.tensor.add(
            name=name.encode(), type=tf_types.CODES[dtypes.BY_NAME[dtype]]
        )
        listed.shape.CopyFrom(tensor_proto.encode_shape(shape))
        for rows, values in slices.items():
            extent = TensorSliceProto(extent=[{} for _ in shape])
            if rows:
                extent.extent[0].start, extent.extent[0].length = rows
            listed.slice.append(extent)
            record = SavedTensorSlices(
                data={"data": TensorProto(**{field: values}).SerializeToString()}
            )
            records.append((slice_keys.key(name.encode(), extent), record.SerializeToString()))
    return build_table([(b"", listing.SerializeToString()), *sorted(records)])
