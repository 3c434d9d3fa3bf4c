"""Keeps the cloud libraries on loopback. Import this before any of them."""

import os
import re

# Port 9 has no server: a test that forgets its fixture fails, and reaches nobody.
NOWHERE = "http://127.0.0.1:9"

os.environ.update(
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing-secret",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    NO_GCE_CHECK="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    GCSFS_NO_TELEMETRY="1",
    GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",
    TF_CPP_MIN_LOG_LEVEL="3",
    TF_ENABLE_ONEDNN_OPTS="1",  # Left alone, which kernels TensorFlow has depends on the CPU.
)
if not re.match(r"https?://127\.0\.0\.1:", os.environ.get("AWS_ENDPOINT_URL", "")):
    os.environ["AWS_ENDPOINT_URL"] = NOWHERE
os.environ.update(GCE_METADATA_HOST="127.0.0.1:9", GCE_METADATA_IP="127.0.0.1:9")
os.environ.setdefault("STORAGE_EMULATOR_HOST", NOWHERE)
