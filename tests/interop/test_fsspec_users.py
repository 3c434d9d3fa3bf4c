"""pandas, pyarrow and zarr, through `fsspec.filesystem("fsio")`."""

import io

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet
import pytest
import zarr

import fsio
from fsio.plugin import MIB

FRAME = pd.DataFrame({"n": range(6), "group": list("aabbcc")})


@pytest.fixture(params=["file", "memory", "minio"])
def top(request):
    return request.getfixturevalue(f"{request.param}_uri")


@pytest.mark.parametrize("name", ["table.csv", "table.csv.gz"])
def test_a_table_that_fails_halfway_keeps_the_old_one(memory_uri, name):
    class Unprintable:
        def __str__(self):
            raise ZeroDivisionError

    FRAME.to_csv(uri := f"fsio://{memory_uri}/{name}", index=False)
    with pytest.raises(ZeroDivisionError):
        pd.DataFrame({"n": [1, 2, Unprintable()]}).to_csv(uri, chunksize=1)
    assert pd.read_csv(uri).equals(FRAME)


def test_pandas(top):
    FRAME.to_csv(f"fsio://{top}/new/table.csv.gz", index=False)
    FRAME.to_parquet(f"fsio://{top}/new/table.parquet")
    assert pd.read_csv(f"fsio://{top}/new/table.csv.gz").equals(FRAME)
    assert pd.read_parquet(f"fsio://{top}/new/table.parquet").equals(FRAME)
    assert pd.read_parquet(io.BytesIO(fsio.read_bytes(f"{top}/new/table.parquet"))).equals(FRAME)


def test_a_partitioned_dataset(top):
    fs, table = fsspec.filesystem("fsio"), pa.Table.from_pandas(FRAME)
    for _ in range(2):
        pyarrow.parquet.write_to_dataset(
            table, f"{top}/t", ["group"], fs, existing_data_behavior="delete_matching"
        )
    assert fsio.listdir(f"{top}/t") == ["group=a", "group=b", "group=c"]
    dataset = pyarrow.dataset.dataset(f"{top}/t", filesystem=fs, partitioning="hive")
    assert dataset.to_table().sort_by("n").to_pydict() == FRAME.to_dict("list")
    assert sorted(pd.read_parquet(f"fsio://{top}/t")["n"]) == [*range(6)]


def test_zarr(top):
    values = np.arange(64.0).reshape(8, 8)
    zarr.open_group(f"fsio://{top}/z", mode="w").create_array("old", data=values)
    group = zarr.open_group(f"fsio://{top}/z", mode="w")
    group.create_array("chunked", data=values, chunks=(4, 4))
    group.create_array("sharded", data=values, chunks=(2, 2), shards=(4, 8))
    group["chunked"][:4, :4] = 0  # Deletes a chunk.
    again = zarr.open_group(f"fsio://{top}/z", mode="r")
    assert sorted(again) == ["chunked", "sharded"]
    assert again["sharded"][3:5, 2].tolist() == [26, 34]
    assert again["chunked"][3:5, 2].tolist() == [0, 34]


def test_a_large_file_moves_in_parallel_parts(minio_uri, proxy_for):
    proxy, data = proxy_for(minio_uri), np.random.default_rng(0).bytes(17 * MIB)
    with fsspec.open(f"fsio://{minio_uri}/large", "wb") as file:
        file.write(data)
    proxy.reset()
    with fsspec.open(f"fsio://{minio_uri}/large") as file:
        assert file.read() == data
    assert len(proxy.requests) >= 4
