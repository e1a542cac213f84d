"""Describe GGUF files by hashes. Run on the output of llama.cpp's converter to record it:

python tests/support/gguf_fingerprint.py DECODER MMPROJ > tests/hub/converter_output/NAME.json
"""

import hashlib
import json
import sys

from gguf import GGUFReader

_BEHAVIOURAL = ("architecture", "type", "file_type", "quantization_version")


def fingerprint(path):
    """Every tensor, and every key except those that only describe the model (licence, tags)."""
    reader = GGUFReader(path)
    described = {}
    for key, field in reader.fields.items():
        section, _, name = key.partition(".")
        if section in ("GGUF", "vischat") or (section == "general" and name not in _BEHAVIOURAL):
            continue
        value = json.dumps(field.contents())
        kind = "/".join(kind.name for kind in field.types)
        described[key] = f"{kind} {value if len(value) < 40 else _digest(value.encode())}"
    for tensor in reader.tensors:
        shape = "x".join(map(str, reversed(tensor.shape)))
        described[tensor.name] = f"{tensor.tensor_type.name} {shape} {_digest(tensor.data)}"
    return described


def _digest(data):
    return hashlib.sha256(data).hexdigest()[:16]


if __name__ == "__main__":
    decoder, mmproj = map(fingerprint, sys.argv[1:])
    print(json.dumps({"decoder": decoder, "mmproj": mmproj}, indent=1, sort_keys=True))
