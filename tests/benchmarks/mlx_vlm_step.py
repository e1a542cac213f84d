"""Times mlx-vlm's LoRA step on text: mlx_vlm_step.py MODEL ROWS ANSWER_ROWS STEPS"""

import json
import sys
import time

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
from mlx_vlm.trainer.peft.utils import get_peft_model
from mlx_vlm.trainer.vlm.cross_entropy.trainer import vision_language_loss_fn
from mlx_vlm.utils import get_model_path, load_model

rows, answer_rows, steps = map(int, sys.argv[2:])
model = load_model(get_model_path(sys.argv[1]))
if mx.default_device() == mx.cpu:
    model.set_dtype(mx.float32)  # Only these products reach the BLAS.
get_peft_model(model, rank=16, alpha=32, dropout=0, verbose=False).train()
mx.eval(model.parameters())
ids = mx.arange(100, 101 + rows)[None]
batch = {
    "input_ids": ids,
    "pixel_values": None,
    "attention_mask": mx.ones_like(ids),
    "completion_mask": ids > 100 + rows - answer_rows,
}
optimizer, seconds = optim.AdamW(1e-4), []
for _ in range(steps):
    started = time.perf_counter()
    _, gradients = nn.value_and_grad(model, vision_language_loss_fn)(model, batch, True)
    optimizer.update(model, gradients)
    mx.eval(model.parameters(), optimizer.state)
    seconds.append(time.perf_counter() - started)
print(json.dumps(seconds))
