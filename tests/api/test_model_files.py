"""Files as publishers write them, and files that change while they are loaded."""

import mlx_vischat as vc
from support.engine import picture
from support.patching import misreading


def test_googles_qat_layout_loads_and_tokenises_as_a_converted_file(tiny, pair_files, monkeypatch):
    def answer(pair):
        chat = pair.create_chat("Be brief.", 4)
        chat.add_user_image(picture())
        chat.add_user("What is it?")
        return chat.respond().read(), chat.last_reply.usage.prompt_tokens

    expected = answer(tiny("gemma3"))
    misreading("gemma3.vision.block_count", 27)(monkeypatch)
    misreading("tokenizer.ggml.add_space_prefix")(monkeypatch)
    assert answer(vc.load(*pair_files("gemma3"), kernels="host", dtype="float32")) == expected
