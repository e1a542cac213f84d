"""Faults in tokenizing a prompt and marking its pictures."""

from support.faults.fault import Fault
from support.patching import (
    attributes,
    misreading,
    result,
    setting,
)

# fmt: off
FAULTS = {
    "tokens": [
        Fault("double BOS", "gemma3/text-only",
              result("api.model.Model.tokenize_mm", lambda parts: [parts[0][:1], *parts]),
              "double BOS"),
        Fault("add_bos_token obeyed", "gemma4e-2560/wide",
              attributes("text.tokenizer.tokenizer.Tokenizer", adds_bos=False), "BOS, is missing"),
        Fault("BOS added for Qwen", "qwen3vl/text-only",
              attributes("text.tokenizer.tokenizer.Tokenizer", adds_bos=True),
              "llama.cpp adds none"),
        Fault("VL markers for Omni", "qwen25omni/wide",
              setting("text.tokenizer.tokenizer.Tokenizer.token_id", lambda *_: None), "markers"),
        Fault("no newline between tile rows", "smolvlm/wide",
              setting("vision.markers._newlines", lambda *_: []), "markers"),
        Fault("long side ignored", "smolvlm/strip",
              misreading("clip.vision.preproc_image_size")),
    ],
}
# fmt: on
