"""A Hub model's pickles, in a bucket, become a folder that transformers loads."""

import shutil

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download

from fsio.cli import main


@pytest.mark.real_server
def test_a_hub_model_is_made_safe(minio_uri, tmp_path):
    files = ["model.safetensors", "config.json", "tokenizer*.json", "vocab.txt"]
    hub = snapshot_download("sentence-transformers/all-MiniLM-L6-v2", allow_patterns=files)
    original, upload = transformers.AutoModel.from_pretrained(hub), tmp_path / "upload"
    shutil.copytree(hub, upload, ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(original.state_dict(), upload / "pytorch_model.bin")
    assert main(["cp", "-r", str(upload), f"{minio_uri}/model"]) == 0

    safe = tmp_path / "safe"
    assert main(["convert", f"{minio_uri}/model/", f"{safe}/", "--max-shard-size", "50MB"]) == 0
    assert not list(safe.glob("*.bin")) and (safe / "model-00002-of-00002.safetensors").exists()
    model, report = transformers.AutoModel.from_pretrained(safe, output_loading_info=True)
    assert not any(report.values())
    tokens = transformers.AutoTokenizer.from_pretrained(safe)("Safe at last.", return_tensors="pt")
    assert model(**tokens).last_hidden_state.equal(original(**tokens).last_hidden_state)
