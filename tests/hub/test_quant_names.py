import pytest

from mlx_vischat.hub.quant_names import DECODER_QUANTS, best_quant, quant_of, with_quant


@pytest.mark.parametrize(
    ("name", "quant"),
    [
        ("Qwen3-VL-2B-Instruct-Q4_K_M.gguf", "Q4_K_M"),
        ("google_gemma-3-4b-it.q6_k_l.GGUF", "Q6_K_L"),
        ("gemma-3-4b-it-qat-q4_0-unquantized-IQ2_XXS.gguf", "IQ2_XXS"),
        ("gemma-4-E2B-it-UD-Q4_K_XL.gguf", "UD-Q4_K_XL"),
        ("BF16/model-00001-of-00002.gguf", "BF16"),
        ("model_q8_0_imatrix.gguf", "Q8_0"),
        ("mmproj-model-fp16.gguf", "F16"),
        ("LFM2-VL-1.6B.gguf", ""),
    ],
)
def test_the_quant_in_a_name(name, quant):
    assert quant_of(name) == quant


@pytest.mark.parametrize(
    ("wanted", "selected"),
    [
        ("f16", ["m-F16.gguf"]),
        ("Q4_K", []),
        ("q4_k_m", ["m-Q4_K_M.gguf"]),
        ("ud-q4_k_m", ["m-UD-Q4_K_M.gguf"]),
        ("Q2_K_XL", ["sub/m-UD-Q2_K_XL.gguf"]),
        ("M-bf16.gguf", ["m-BF16.gguf"]),
        ("m-UD-Q2_K_XL", ["sub/m-UD-Q2_K_XL.gguf"]),
    ],
)
def test_a_quant_selects_itself_and_no_look_alike(wanted, selected):
    names = ["m-F16", "m-BF16", "m-Q4_K_M", "m-UD-Q4_K_M", "sub/m-UD-Q2_K_XL"]
    assert with_quant([f"{name}.gguf" for name in names], wanted) == selected


def test_the_order_of_preference():
    names = ["Q4_K_M", "UD-Q4_K_M", "Q4_0", "Q5_K_L", "Q8_0", "UD-Q6_K_XL", "F16"]
    names += ["Q3_K_M", "IQ1_S", "plain"]
    while names:
        assert best_quant(names[::-1], DECODER_QUANTS) == [names.pop(0)]
