"""The ways in which models write a tool call. Each format has a grammar and a parser."""

from mlx_vischat.text.constraints.tool_formats.base import ToolFormat
from mlx_vischat.text.constraints.tool_formats.gemma_calls import GemmaCalls
from mlx_vischat.text.constraints.tool_formats.json_calls import JsonCalls, PlainCalls
from mlx_vischat.text.constraints.tool_formats.mistral_calls import MistralCalls
from mlx_vischat.text.constraints.tool_formats.xml_calls import TagCalls

__all__ = ["PLAIN", "TRAINED", "ToolFormat"]

TRAINED = (JsonCalls(), TagCalls(), GemmaCalls(), MistralCalls())
PLAIN = PlainCalls()
