"""Start the reply to a whole conversation, reusing what a prompt cache holds of it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from mlx_vischat.prompt.layout import row_keys, shared_length
from mlx_vischat.runtime.caches import PromptCache
from mlx_vischat.runtime.generation import Generation
from mlx_vischat.runtime.model import Model
from mlx_vischat.runtime.sampling import SamplingParams
from mlx_vischat.text.grammar import refuse_schema_with_thinking
from mlx_vischat.text.message import Message


def start_completion(
    model: Model,
    messages: Sequence[Message],
    params: SamplingParams,
    *,
    thinking: bool = False,
    opening: str = "",
    cache: PromptCache | None = None,
    top_logprobs: int | None = None,
) -> Generation:
    """Nothing is computed until a `Batch` or a `Reply` runs the result."""
    refuse_schema_with_thinking(params.json_schema, thinking)
    parts = model.prompter.render(messages, thinking=thinking, opening=opening)
    prompt = model.prompter.prompt(parts)
    start = partial(Generation, params=params, opening=opening, top_logprobs=top_logprobs)
    if cache is None:
        return start(model.create_session(), prompt)
    keys = row_keys(parts)
    state = cache.longest_prefix(keys) or model.create_session()
    asked = model.prompter.render(messages, thinking=thinking, generation_prompt=False)
    # Save where later requests branch off: after the last picture, and after the last message.
    after_pictures = len(keys) - len(parts[-1]) if isinstance(parts[-1], list) else 0
    checkpoints = {
        rows - state.length: partial(cache.save, keys[:rows])
        for rows in (after_pictures, shared_length(keys, row_keys(asked)))
        if rows > state.length
    }
    generation = start(state, prompt.split(state.length)[1], checkpoints=checkpoints)

    def save_reply(ended: Generation) -> None:
        if ended.tokens and ended.finish_reason not in ("cancelled", "error"):
            cache.save((*keys, *ended.tokens), ended.state)

    generation.on_finish.append(save_reply)
    return generation
