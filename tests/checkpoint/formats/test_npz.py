"""Members that numpy reads, though it would not have written them."""

import io
import zipfile

import numpy as np
import pytest

from fsio import checkpoint


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("shape", [(3, 2), (600, 500)])
def test_spare_bytes_and_members_that_are_no_arrays(tmp_path, method, shape):
    np.save(content := io.BytesIO(), np.arange(np.prod(shape)).reshape(shape).T)
    with zipfile.ZipFile(path := tmp_path / "m.npz", "w", method) as file:
        file.writestr("padded.npy", content.getvalue() + b"spare")
        file.writestr("text.npy", b"no array")
        file.writestr("empty.npy", b"")
    with np.load(path) as expected:
        checkpoint.convert(path, tmp_path / "copy")
        np.testing.assert_equal(checkpoint.load(path), dict(expected))
        np.testing.assert_equal(checkpoint.load(tmp_path / "copy"), dict(expected))
    assert checkpoint.verify(path).ok
