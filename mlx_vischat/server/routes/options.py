"""The options that chat completions and responses share."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import Field

from mlx_vischat.engine.params import MAX_BIAS, SamplingParams
from mlx_vischat.errors import InvalidInputError
from mlx_vischat.server.service import Service
from mlx_vischat.validation import Strict

MAX_STOPS, MAX_STOP_LENGTH, MAX_BIASES = 16, 256, 4096
NO_LIMIT = -1

Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
TokenLimit = Annotated[
    Annotated[int, Field(ge=1)] | Literal[-1] | None,
    Field(description="The longest reply. -1 leaves it to the context."),
]
Effort = Annotated[
    Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None,
    Field(description="Any level but `none` switches reasoning on."),
]
_Penalty = Annotated[float | None, Field(ge=0.01, le=100)]


class NamedSchema(Strict):
    hints = frozenset({"name", "description", "strict"})  # A schema is always enforced.

    json_schema: dict[str, Any] = Field(alias="schema")


class ReplyOptions(Strict):
    hints = frozenset(
        {"user", "metadata", "store", "service_tier", "safety_identifier", "cache_control"}
        | {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}
        | {"keep_alive", "ttl", "id_slot", "timings_per_token", "priority", "request_id"}
        | {"session_id", "chat_id"}
    )

    model: str | None = Field(None, description="Any name: the server has one model.")
    stream: bool = False
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=NO_LIMIT, description="0 and -1 keep every token.")
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: _Penalty = None
    repeat_penalty: _Penalty = None
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    logit_bias: dict[str, Annotated[float, Field(ge=-MAX_BIAS, le=MAX_BIAS)]] = Field(
        {}, max_length=MAX_BIASES, description="By token id. -100 bans a token."
    )
    seed: int | None = None
    stop: Annotated[list[Stop], Field(max_length=MAX_STOPS)] | Stop = Field([])
    cache_prompt: bool = Field(True, description="Reuse and keep the conversation's cache.")

    def params(
        self, service: Service, max_tokens: int | None, json_schema: dict[str, Any] | None
    ) -> SamplingParams:
        """What is left out comes from the server's settings, and then from the model's file."""
        settings = service.settings
        return service.pair.model.sampling_params(
            temperature=settings.temperature if self.temperature is None else self.temperature,
            top_k=self.top_k and max(0, self.top_k),
            top_p=self.top_p,
            min_p=self.min_p,
            repetition_penalty=one_of(
                repetition_penalty=self.repetition_penalty, repeat_penalty=self.repeat_penalty
            ),
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias=self.logit_bias,
            seed=settings.seed if self.seed is None else self.seed,
            stop=self.stop,
            max_tokens=None if max_tokens == NO_LIMIT else max_tokens or settings.max_tokens,
            json_schema=json_schema,
        )


def one_of(**spellings: Any) -> Any:
    """The value of an option that has several names, or None."""
    given = {name: value for name, value in spellings.items() if value is not None}
    if len(set(given.values())) > 1:
        raise InvalidInputError(f"{' and '.join(given)} disagree. Give only one.")
    return next(iter(given.values()), None)


def wants_thinking(service: Service, option: str, wanted: bool | None) -> bool:
    if wanted and service.pair.model.template.reasoning is None:
        raise InvalidInputError(
            f"{option} asks for reasoning, which {service.model_name} does not do. Leave it out."
        )
    return bool(wanted)
