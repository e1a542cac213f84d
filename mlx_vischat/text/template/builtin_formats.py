"""Plain chat formats for files without a template, chosen by their control tokens."""

from mlx_vischat.text.tokenizer.tokenizer import Tokenizer


def _turns(start: str, header: str, end: str, assistant: str, prompt: str) -> str:
    """A template in which `header`, an expression of `role`, opens each turn."""
    return (
        f"{{{{ {start} }}}}{{% for message in messages %}}"
        f"{{% set role = message.role | replace('assistant', {assistant!r}) %}}"
        f"{{{{ ({header}) ~ message.content ~ {end!r} }}}}{{% endfor %}}"
        f"{{{{ {prompt!r} if add_generation_prompt }}}}"
    )


_NO_SYSTEM_ROLE = (
    "{{ raise_exception('there is no system role') "
    "if messages | selectattr('role', 'eq', 'system') | list }}"
)
_THINK_SWITCH = (
    "{% if enable_thinking %}{% set own = messages[0].role == 'system' %}"
    "{% set text = '<|think|>\\n' ~ (messages[0].content if own else '') %}"
    "{% set messages = [{'role': 'system', 'content': text}] + messages[own | int:] %}{% endif %}"
)
# No space comes between a role and a picture.
_SMOLVLM = (
    "<|im_start|>{% for message in messages %}{{ message.role | capitalize }}:"
    "{% set content = message.content %}"
    "{% for part in ([{'text': content}] if content is string else content) %}"
    "{{ '<image>' if part.type == 'image' else (' ' if loop.first) ~ part.text }}{% endfor %}"
    "{{ '<end_of_utterance>\\n' }}{% endfor %}{{ 'Assistant:' if add_generation_prompt }}"
)
# Mistral Small 3.1's files have no template.
_MISTRAL = (
    "{{ bos_token }}{% for message in messages %}"
    "{% set tag = {'system': 'SYSTEM_PROMPT', 'user': 'INST'}.get(message.role) %}"
    "{{ '[' ~ tag ~ ']' ~ message.content ~ '[/' ~ tag ~ ']' if tag "
    "else message.content ~ eos_token }}{% endfor %}"
)
# By the token that ends a turn. The first whose token exists is used.
_FORMATS = {
    "<turn|>": _THINK_SWITCH
    + _turns("bos_token", r"'<|turn>' ~ role ~ '\n'", "<turn|>\n", "model", "<|turn>model\n"),
    "<end_of_turn>": _NO_SYSTEM_ROLE
    + _turns(
        "bos_token",
        r"'<start_of_turn>' ~ role ~ '\n'",
        "<end_of_turn>\n",
        "model",
        "<start_of_turn>model\n",
    ),
    "<end_of_utterance>": _SMOLVLM,
    "[/SYSTEM_PROMPT]": _MISTRAL,
    "<|im_end|>": _turns(
        "''",
        r"'<|im_start|>' ~ role ~ '\n'",
        "<|im_end|>\n",
        "assistant",
        "<|im_start|>assistant\n",
    ),
}


def builtin_format(tokenizer: Tokenizer) -> str | None:
    return next(
        (text for token, text in _FORMATS.items() if tokenizer.token_id(token) is not None), None
    )
