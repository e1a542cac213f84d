"""SmolVLM2 as a Hugging Face checkpoint."""

import numpy as np
from PIL.Image import Resampling

from vischat_conformance.hf.siglip import siglip_config, siglip_names
from vischat_conformance.hf.source import (
    LLAMA_LAYER,
    Checkpoint,
    GgufFile,
    decoder_names,
    decoder_tensors,
    normalisation,
    rename,
    text_config,
    tower_tensors,
)

NAMES = {
    **decoder_names("model.text_model", LLAMA_LAYER),
    **siglip_names("model.vision_model"),
    "mm.model.fc": "model.connector.modality_projection.proj",
}


def smolvlm(text: GgufFile, vision: GgufFile) -> Checkpoint:
    decoder, tower, language = decoder_tensors(text), tower_tensors(vision), text_config(text)
    for name, weight in decoder.items():
        if name.endswith(("attn_q.weight", "attn_k.weight")):
            decoder[name] = _rotary_halves(weight, language["head_dim"])
    tile, shuffle = vision["image_size"], vision["projector.scale_factor"]
    config = {
        "architectures": ["SmolVLMForConditionalGeneration"],
        "model_type": "smolvlm",
        "scale_factor": shuffle,
        "tie_word_embeddings": language["tie_word_embeddings"],
        "vocab_size": language["vocab_size"],
        **text.token_ids(image_token_id="<image>"),
        "text_config": {
            "architectures": ["VLlama3ForCausalLM"],
            "model_type": "llama",
            **language,
            "rope_theta": text["rope.freq_base"],
        },
        "vision_config": {"model_type": "smolvlm_vision", **siglip_config(vision, tower)},
    }
    image_processor = {
        "image_processor_type": "SmolVLMImageProcessor",
        **normalisation(vision),
        "resample": Resampling.LANCZOS,
        "do_image_splitting": True,
        "size": {"longest_edge": vision.get("preproc_image_size", tile)},
        "max_image_size": {"longest_edge": tile},
    }
    processor = {
        "processor_class": "SmolVLMProcessor",
        "image_seq_len": (tile // vision["patch_size"] // shuffle) ** 2,
    }
    named_tokens = {
        "image_token": "<image>",
        "fake_image_token": "<fake_token_around_image>",
        "global_image_token": "<global-img>",
        "end_of_utterance_token": "<end_of_utterance>",
    }
    tensors = rename(decoder | tower, NAMES)
    return Checkpoint(config, tensors, image_processor, processor, named_tokens)


def _rotary_halves(weight: np.ndarray, head_size: int) -> np.ndarray:
    """llama.cpp's Llama rotates adjacent channels; transformers pairs a head's two halves."""
    heads = weight.reshape(-1, head_size // 2, 2, weight.shape[-1])
    return heads.swapaxes(1, 2).reshape(weight.shape)
