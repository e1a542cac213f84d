"""Time mlx-vlm on the safetensors checkpoint of the same model."""

from __future__ import annotations

import json
import resource
import sys
from time import perf_counter
from typing import Any

import mlx.core as mx
import mlx_vlm
from mlx_vlm.generate import generate_step
from mlx_vlm.prompt_utils import apply_chat_template
from mlx_vlm.utils import prepare_inputs


def measure(job: dict[str, Any]) -> dict[str, Any]:
    started = perf_counter()
    model, processor = mlx_vlm.load(job["checkpoint"])
    model.set_dtype(getattr(mx, job["compute_dtype"]))
    mx.eval(model.parameters())
    mlx_vlm.generate(model, processor, "Hello", max_tokens=1)
    if job["canvas_tokens"] and hasattr(processor.image_processor, "max_image_size"):
        processor.image_processor.size = {"longest_edge": job["canvas_side"]}
    loaded = encoded = perf_counter()
    embed = model.get_input_embeddings

    def timed_embed(*arguments: Any, **options: Any) -> Any:
        nonlocal encoded
        features = embed(*arguments, **options)
        mx.eval(features.inputs_embeds)
        encoded = perf_counter()
        return features

    model.get_input_embeddings = timed_embed
    prompt = apply_chat_template(processor, model.config, job["question"], num_images=1)
    inputs = prepare_inputs(processor, images=[job["picture"]], prompts=prompt)
    ids, pixels, mask = map(inputs.pop, ("input_ids", "pixel_values", "attention_mask"))
    steps = generate_step(
        ids, model, pixels, mask, max_tokens=job["new_tokens"] + 1, temperature=0, **inputs
    )
    times = [perf_counter() for _ in steps]
    return {
        "ran_on": f"mlx-vlm {mlx_vlm.__version__}, {job['compute_dtype']}",
        "mlx_peak": mx.get_peak_memory(),
        "load_seconds": loaded - started,
        "prompt_tokens": ids.size,
        "encode_seconds": encoded - loaded,
        "prefill_seconds": times[0] - encoded,
        "decode_tokens_per_second": (len(times) - 1) / (times[-1] - times[0]),
    }


if __name__ == "__main__":
    result = measure(json.load(sys.stdin))
    print(json.dumps(result | {"max_rss": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss}))
