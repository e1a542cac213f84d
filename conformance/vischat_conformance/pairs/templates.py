"""Small chat templates that write each family's prompt format."""


def _content(image: str, text: str) -> str:
    """Jinja that writes `message`'s content, given as a string or as a list of typed items."""
    return (
        "{% if message.content is string %}{{ message.content" + text + " }}"
        "{% else %}{% for item in message.content %}"
        "{% if item.type == 'image' %}" + image + "{% else %}{{ item.text" + text + " }}{% endif %}"
        "{% endfor %}{% endif %}"
    )


def gemma3(due_role: str, header: str) -> str:
    """Gemma 3 has no system role: that text opens the first user turn. Turns must alternate."""
    return (
        "{{ bos_token }}{% set skip = 1 if messages[0].role == 'system' else 0 %}"
        "{% for message in messages[skip:] %}"
        "{% if message.role != " + due_role + " %}"
        "{{ raise_exception('Turns must alternate between user and assistant') }}{% endif %}"
        "{{ '<start_of_turn>' ~ " + header + " ~ '\\n' }}"
        "{% if loop.first %}{% for message in messages[:skip] %}"
        + _content("", "")
        + "{{ '\\n\\n' }}{% endfor %}{% endif %}"
        + _content("<start_of_image>", " | trim")
        + "{{ '<end_of_turn>\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<start_of_turn>model\\n' }}{% endif %}"
    )


GEMMA3 = gemma3(
    "('assistant' if loop.index0 % 2 == 1 else 'user')",
    "('model' if message.role == 'assistant' else 'user')",
)


def gemma4(*, empty_thought: bool) -> str:
    """The larger models are given an empty thought when thinking is off; history drops it."""
    opening = "{% if not thinking %}{{ '<|channel>thought\\n<channel|>' }}{% endif %}"
    return (
        "{{ bos_token }}{% set thinking = enable_thinking | default(false) %}"
        "{% if thinking and messages[0].role != 'system' %}"
        "{{ '<|turn>system\\n<|think|>\\n<turn|>\\n' }}{% endif %}"
        "{% for message in messages %}"
        "{{ '<|turn>' ~ message.role | replace('assistant', 'model') ~ '\\n' }}"
        "{% if thinking and loop.first and message.role == 'system' %}"
        "{{ '<|think|>\\n' }}{% endif %}"
        + _content("<|image|>", " | trim")
        + "{{ '<turn|>\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|turn>model\\n' }}"
        + (opening if empty_thought else "")
        + "{% endif %}"
    )


def qwen(image: str, *, default_system: bool) -> str:
    system = (
        "{% if messages[0].role != 'system' %}"
        "{{ '<|im_start|>system\\nYou are a helpful assistant.<|im_end|>\\n' }}{% endif %}"
    )
    return (
        (system if default_system else "")
        + "{% for message in messages %}{{ '<|im_start|>' ~ message.role ~ '\\n' }}"
        + _content(image, "")
        + "{{ '<|im_end|>\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
    )


# Qwen3.5 thinks unless told not to. Replies before the last question lose their thoughts, so a
# later prompt is no extension of an earlier one. Tool calls are tags with unquoted strings.
QWEN35 = (
    "{% macro body(message) %}{% if message.content %}"
    + _content(
        "<|vision_start|><|image_pad|><|vision_end|>"
        "{% elif item.type == 'video' %}<|vision_start|><|video_pad|><|vision_end|>",
        "",
    )
    + "{% endif %}{% endmacro %}"
    "{% set seen = namespace(question=-1) %}{% for message in messages %}"
    "{% if message.role == 'user' %}{% set seen.question = loop.index0 %}"
    "{% elif message.role == 'system' and not loop.first %}"
    "{{ raise_exception('Only the first message may be a system message') }}{% endif %}"
    "{% endfor %}"
    "{% if seen.question < 0 %}{{ raise_exception('There is no user message') }}{% endif %}"
    "{% set system = body(messages[0]) | trim if messages[0].role == 'system' else '' %}"
    "{% if '<|vision_start|>' in system %}"
    "{{ raise_exception('A system message cannot hold a picture') }}{% endif %}"
    "{% if tools %}{{ '<|im_start|>system\\n<tools>\\n' }}"
    "{% for tool in tools %}{{ tool | tojson }}{{ '\\n' }}{% endfor %}"
    "{{ '</tools>\\nCall one as <tool_call>\\n<function=NAME>\\n<parameter=KEY>\\nVALUE\\n' }}"
    "{{ '</parameter>\\n</function>\\n</tool_call>' ~ ('\\n\\n' ~ system if system else '') }}"
    "{{ '<|im_end|>\\n' }}"
    "{% elif messages[0].role == 'system' %}"
    "{{ '<|im_start|>system\\n' ~ system ~ '<|im_end|>\\n' }}{% endif %}"
    "{% for message in messages %}{% set text = body(message) | trim %}"
    "{% if message.role == 'user' %}{{ '<|im_start|>user\\n' ~ text ~ '<|im_end|>\\n' }}"
    "{% elif message.role == 'tool' %}"
    "{% if messages[loop.index0 - 1].role != 'tool' %}<|im_start|>user{% endif %}"
    "{{ '\\n<tool_response>\\n' ~ text ~ '\\n</tool_response>' }}"
    "{% if loop.last or messages[loop.index].role != 'tool' %}{{ '<|im_end|>\\n' }}{% endif %}"
    "{% elif message.role == 'assistant' %}{% set pieces = text.split('</think>') %}"
    "{% set answer = pieces[-1] | trim %}{{ '<|im_start|>assistant\\n' }}"
    "{% if loop.index0 > seen.question %}"
    "{% set inline = pieces[0] | replace('<think>', '') if pieces | length > 1 else '' %}"
    "{{ '<think>\\n' ~ (message.reasoning_content or inline) | trim ~ '\\n</think>\\n\\n' }}"
    "{% endif %}{{ answer }}"
    "{% for call in message.tool_calls or [] %}"
    "{% if not loop.first %}{{ '\\n' }}{% elif answer %}{{ '\\n\\n' }}{% endif %}"
    "{{ '<tool_call>\\n<function=' ~ call.function.name ~ '>\\n' }}"
    "{% for key, value in call.function.arguments | items %}{{ '<parameter=' ~ key ~ '>\\n' }}"
    "{{ value if value is string else value | tojson }}{{ '\\n</parameter>\\n' }}{% endfor %}"
    "{{ '</function>\\n</tool_call>' }}{% endfor %}{{ '<|im_end|>\\n' }}"
    "{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n<think>\\n' }}"
    "{% if enable_thinking is defined and not enable_thinking %}{{ '\\n</think>\\n\\n' }}"
    "{% endif %}{% endif %}"
)

# Typed content lists only: a plain string renders as an empty turn.
SMOLVLM = (
    "<|im_start|>{% for message in messages %}{{ message.role | capitalize }}:"
    "{% for item in message.content if item is mapping %}"
    "{% if item.type == 'image' %}<image>"
    "{% else %}{{ ' ' if loop.first else '' }}{{ item.text }}{% endif %}"
    "{% endfor %}{{ '<end_of_utterance>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)

MISTRAL = (
    "{{ bos_token }}{% for message in messages %}{% set text %}"
    + _content("[IMG]", "")
    + "{% endset %}{% if message.role == 'system' %}[SYSTEM_PROMPT]{{ text }}[/SYSTEM_PROMPT]"
    "{% elif message.role == 'tool' %}[TOOL_RESULTS]{{ text }}[/TOOL_RESULTS]"
    "{% elif message.role == 'user' %}"
    "{% if tools and 'user' not in messages[:loop.index0] | map(attribute='role') %}"
    "[AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}[INST]{{ text }}[/INST]"
    "{% else %}{{ text }}{% for call in message.tool_calls or [] %}"
    "[TOOL_CALLS]{{ call.function.name }}[ARGS]{{ call.function.arguments | tojson }}"
    "{% endfor %}</s>{% endif %}{% endfor %}"
)

LLAMA3 = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ '<|start_header_id|>' ~ message.role ~ '<|end_header_id|>\\n\\n' }}"
    + _content("", "")
    + "<|eot_id|>{% endfor %}{% if add_generation_prompt %}"
    "{{ '<|start_header_id|>assistant<|end_header_id|>\\n\\n' }}{% endif %}"
)

# No token closes a turn: the next one's opening ends a reply.
GLM = (
    "[gMASK]<sop>{% for message in messages %}{{ '<|' ~ message.role ~ '|>\\n' }}"
    + _content("<|begin_of_image|><|image|><|end_of_image|>", "")
    + "{% endfor %}{% if add_generation_prompt %}{{ '<|assistant|>\\n' }}{% endif %}"
)
