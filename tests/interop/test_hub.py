"""The Hub's own client and ours see the same in the imitation that our other tests rely on."""

from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub import errors

import fsio


def test_both_clients_get_the_same_files_and_hashes(hub, tmp_path):
    files = {"a.json": b"{}", "b.bin": b"weights", "c/d é.bin": b"more", "e.txt": b"text"}
    hub.push("org/model", files)
    api = huggingface_hub.HfApi(hub.site.url, token=False)
    folder = Path(api.snapshot_download("org/model", cache_dir=tmp_path))
    listed = {file.path: file for file in api.list_repo_tree("org/model", recursive=True)}
    assert listed.keys() == files.keys()
    for name, theirs in listed.items():
        assert fsio.read_bytes(f"hf://org/model/{name}") == (folder / name).read_bytes()
        assert fsio.stat(f"hf://org/model/{name}").sha256 == (theirs.lfs and theirs.lfs.sha256)


@pytest.mark.parametrize(
    ("access", "kind"),
    [("gated", errors.GatedRepoError), ("private", errors.RepositoryNotFoundError)],
)
def test_its_refusals_are_the_hubs(hub, tmp_path, access, kind):
    hub.push("org/model", {"a.bin": b""})
    hub.access["org/model"] = access
    url = huggingface_hub.hf_hub_url("org/model", "a.bin", endpoint=hub.site.url)
    with pytest.raises(kind):
        huggingface_hub.get_hf_file_metadata(url, token="stranger")
