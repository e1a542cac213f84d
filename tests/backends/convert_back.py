"""Runs llama.cpp's converter on exported checkpoints: convert_back.py SOURCE CHECKPOINT=PRE...

It is a program of its own because the converter needs the `gguf` package of its own tree.
"""

import importlib
import sys
from pathlib import Path

source, *jobs = sys.argv[1:]
sys.path[:0] = [source, f"{source}/gguf-py"]
converter = importlib.import_module("convert_hf_to_gguf")
text_model = importlib.import_module("conversion.base").TextModel
omni = importlib.import_module("conversion.qwen3vl").Qwen3OmniMmprojModel

# The converter turns Qwen3-Omni's `thinker.visual.` into a prefix that it then cannot map.
filter_tensors = omni.filter_tensors
omni.filter_tensors = staticmethod(
    lambda item: filter_tensors((item[0].replace("thinker.visual.", "visual."), item[1]))
)

for job in jobs:
    folder, _, pre_tokenizer = job.rpartition("=")
    # It knows a pre-tokenizer by a hash of real token ids, which no tiny vocabulary gives.
    text_model.get_vocab_base_pre = lambda self, tokenizer, name=pre_tokenizer: name
    no_draft_layers = ["--no-mtp"] if pre_tokenizer == "qwen35" else []
    for file, flags in (("decoder.gguf", no_draft_layers), ("mmproj.gguf", ["--mmproj"])):
        sys.argv[1:] = [folder, "--outtype", "f32", "--outfile", str(Path(folder) / file), *flags]
        converter.main()
