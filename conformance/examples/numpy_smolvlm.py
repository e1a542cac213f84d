"""SmolVLM in NumPy, as an adapter for the conformance suite. It is written to be read, not fast.

vischat-conformance run 'smolvlm*' --quick --backend numpy_smolvlm:Backend
"""

import math
import re
import unicodedata
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
from gguf import GGUFReader, TokenType
from gguf.quants import dequantize
from gguf.vocab import bytes_to_unicode
from PIL import Image, ImageOps

from vischat_conformance import Part, Trace, View

Size = tuple[int, int]
QUERIES_AT_ONCE = 256  # bounds the memory of attention's scores


class Gguf:
    """A file's keys, and its tensors as float32 with the output axis first."""

    def __init__(self, path: Path) -> None:
        reader = GGUFReader(path)
        self.keys = {name: field.contents() for name, field in reader.fields.items()}
        self.tensors = {t.name: dequantize(t.data, t.tensor_type) for t in reader.tensors}

    def linear(self, name: str, x: np.ndarray) -> np.ndarray:
        return x @ self.tensors[f"{name}.weight"].T + self.tensors.get(f"{name}.bias", 0)

    def rms_norm(self, name: str, x: np.ndarray, epsilon: float) -> np.ndarray:
        unit = x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + epsilon)
        return unit * self.tensors[f"{name}.weight"] + self.tensors.get(f"{name}.bias", 0)

    def layer_norm(self, name: str, x: np.ndarray, epsilon: float) -> np.ndarray:
        return self.rms_norm(name, x - x.mean(axis=-1, keepdims=True), epsilon)


def sigmoid(x: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(x / 2)) / 2


def attend(q: np.ndarray, k: np.ndarray, v: np.ndarray, causal: bool) -> np.ndarray:
    """Each is [rows, heads, head size]. The queries are the last rows."""
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], axis=1).swapaxes(0, 1) for x in (k, v))
    outputs, first = [], k.shape[1] - len(q)
    for start in range(0, len(q), QUERIES_AT_ONCE):
        block = q[start : start + QUERIES_AT_ONCE].swapaxes(0, 1)
        scores = block @ k.swapaxes(1, 2) / math.sqrt(q.shape[2])
        if causal:
            scores[:, ~np.tri(*scores.shape[1:], first + start, dtype=bool)] = -np.inf
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        outputs.append(weights @ v / weights.sum(axis=-1, keepdims=True))
    return np.concatenate(outputs, axis=1).swapaxes(0, 1).reshape(len(q), -1)


class Tokenizer:
    """Byte-level BPE. Digits are cut off first, then GPT-2's pattern cuts what lies between."""

    # `re` has no Unicode classes, so this runs on `outline(text)`.
    WORD = re.compile(r"'(?:[stmd]|re|ve|ll)| ?[a-zA-Z]+| ?[^\sa-zA-Z]+|\s+(?!\S)|\s+", re.ASCII)

    def __init__(self, file: Gguf) -> None:
        tokens, types, merges = (
            file.keys[f"tokenizer.ggml.{key}"] for key in ("tokens", "token_type", "merges")
        )
        self.ids = {token: number for number, token in enumerate(tokens)}
        self.ranks = {tuple(merge.split(" ")): rank for rank, merge in enumerate(merges)}
        special = [t for t, kind in zip(tokens, types, strict=True) if kind == TokenType.CONTROL]
        self.special = re.compile(f"({'|'.join(map(re.escape, special))})")
        self.letters = bytes_to_unicode()

    def __call__(self, text: str) -> list[int]:
        tokens = []
        for number, piece in enumerate(self.special.split(text)):
            tokens += [piece] if number % 2 else self.plain(piece)
        return [self.ids[token] for token in tokens]

    def plain(self, text: str) -> list[str]:
        tokens = []
        for run in re.finditer("0|[^0]+", outline(text)):
            for word in self.WORD.finditer(run[0]):
                tokens += self.merged(text[run.start() + word.start() : run.start() + word.end()])
        return tokens

    def merged(self, word: str) -> list[str]:
        symbols = [self.letters[byte] for byte in word.encode()]
        while ranked := [
            (self.ranks[pair], at)
            for at, pair in enumerate(pairwise(symbols))
            if pair in self.ranks
        ]:
            _, at = min(ranked)
            symbols[at : at + 2] = [symbols[at] + symbols[at + 1]]
        return symbols


def outline(text: str) -> str:
    """The text with each number as 0, and anything else beyond ASCII as ASCII of its class."""

    def stand_in(character: str) -> str:
        kind = unicodedata.category(character)[0]
        if kind == "N":
            return "0"
        if character.isascii():
            return character
        return "x" if kind == "L" else "\t" if character.isspace() else "."

    return "".join(map(stand_in, text))


def resize(image: Image.Image, size: Size, method: Image.Resampling) -> Image.Image:
    """Across and then down, as llama.cpp does. Pillow alone may choose the other order."""
    return image.resize((size[0], image.height), method).resize(size, method)


class Tower:
    def __init__(self, file: Gguf) -> None:
        self.file = file
        self.keys = {name.removeprefix("clip.vision."): key for name, key in file.keys.items()}

    def tiles(self, path: Path) -> tuple[list[list[np.ndarray]], np.ndarray]:
        """The rows of tiles, and the overview."""
        with Image.open(path) as opened:
            upright = ImageOps.exif_transpose(opened).convert("RGBA")
        image = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright)
        side = self.keys["image_size"]
        layout = self.scaled if "preproc_image_size" in self.keys else self.letterboxed
        canvas, overview = map(np.asarray, layout(image.convert("RGB"), side))
        bands = np.split(canvas, len(canvas) // side)
        return [np.split(band, band.shape[1] // side, axis=1) for band in bands], overview

    def scaled(self, image: Image.Image, side: int) -> tuple[Image.Image, Image.Image]:
        long, ratio = self.keys["preproc_image_size"], image.width / image.height
        short = int(long / ratio if ratio >= 1 else long * ratio)
        short += short % 2
        width, height = (long, short) if ratio >= 1 else (short, long)
        for size in (width, height), (-(-width // side) * side, -(-height // side) * side):
            image = resize(image, size, Image.Resampling.LANCZOS)
        return image, resize(image, (side, side), Image.Resampling.LANCZOS)

    def letterboxed(self, image: Image.Image, side: int) -> tuple[Image.Image, Image.Image]:
        """Older files keep the picture's scale."""
        own = np.array(image.size, np.float32)
        whole = np.maximum(1, np.floor(own / side + 0.5)) * side
        width, height = np.minimum(np.ceil(own * (whole / own).min()), whole).astype(int).tolist()
        canvas = Image.new("RGB", (int(whole[0]), int(whole[1])))
        corner = (canvas.width - width) // 2, (canvas.height - height) // 2
        canvas.paste(resize(image, (width, height), Image.Resampling.BICUBIC), corner)
        return canvas, resize(image, (side, side), Image.Resampling.BICUBIC)

    def __call__(self, pixels: np.ndarray, trace: Trace) -> np.ndarray:
        file, keys, tensors = self.file, self.keys, self.file.tensors
        patch, epsilon = keys["patch_size"], keys["attention.layer_norm_epsilon"]
        count = len(pixels) // patch
        x = (pixels[: count * patch, : count * patch] / 255 - keys["image_mean"]) / keys[
            "image_std"
        ]
        x = x.reshape(count, patch, count, patch, 3).transpose(0, 2, 4, 1, 3).reshape(count**2, -1)
        x = x.astype(np.float32) @ tensors["v.patch_embd.weight"].reshape(-1, x.shape[1]).T
        x += tensors["v.patch_embd.bias"] + tensors["v.position_embd.weight"]
        for layer in range(keys["block_count"]):
            name = f"v.blk.{layer}"
            normed = file.layer_norm(f"{name}.ln1", x, epsilon)
            shape = len(x), keys["attention.head_count"], -1
            q, k, v = (file.linear(f"{name}.attn_{n}", normed).reshape(shape) for n in "qkv")
            x = x + file.linear(f"{name}.attn_out", attend(q, k, v, causal=False))
            up, down = f"{name}.ffn_up", f"{name}.ffn_down"
            if tensors[f"{down}.weight"].shape[1] == x.shape[1]:  # older files swap the names
                up, down = down, up
            hidden = file.linear(up, file.layer_norm(f"{name}.ln2", x, epsilon))
            x = x + file.linear(down, self.gelu(hidden))
            trace(layer, x)
        merge = keys["projector.scale_factor"]
        x = file.layer_norm("v.post_ln", x, epsilon)
        x = x.reshape(count // merge, merge, count // merge, -1).swapaxes(1, 2)
        return file.linear("mm.model.fc", x.reshape((count // merge) ** 2, -1))

    def gelu(self, x: np.ndarray) -> np.ndarray:
        if self.keys.get("clip.use_gelu"):
            return x * sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))
        return x * sigmoid(1.702 * x)


class Session:
    def __init__(self, file: Gguf, trace: Trace) -> None:
        self.file, self.trace, self.length = file, trace, 0
        self.keys = {name.removeprefix("llama."): key for name, key in file.keys.items()}
        self.cache: dict[int, np.ndarray] = {}  # by layer: [rows, key heads and value heads, size]

    def feed(self, parts: Sequence[Part]) -> np.ndarray:
        file, epsilon = self.file, self.keys["attention.layer_norm_rms_epsilon"]
        table = file.tensors["token_embd.weight"]
        x = np.concatenate([p.rows if isinstance(p, View) else table[p] for p in parts])
        for layer in range(self.keys["block_count"]):
            name = f"blk.{layer}"
            x = x + self.attention(layer, file.rms_norm(f"{name}.attn_norm", x, epsilon))
            normed = file.rms_norm(f"{name}.ffn_norm", x, epsilon)
            gate, up = (file.linear(f"{name}.ffn_{n}", normed) for n in ("gate", "up"))
            x = x + file.linear(f"{name}.ffn_down", gate * sigmoid(gate) * up)
            self.trace(layer, x)
        self.length += len(x)
        output = file.tensors.get("output.weight", table)
        return output @ file.rms_norm("output_norm", x[-1], epsilon)

    def attention(self, layer: int, x: np.ndarray) -> np.ndarray:
        file, name, heads = self.file, f"blk.{layer}.attn", self.keys["attention.head_count"]
        parts = ["qkv"] if f"{name}_qkv.weight" in file.tensors else "qkv"
        qkv = np.concatenate([file.linear(f"{name}_{part}", x) for part in parts], axis=1)
        qkv = qkv.reshape(len(x), -1, self.keys["attention.key_length"])
        rotated = heads + self.keys["attention.head_count_kv"]
        qkv[:, :rotated] = self.rope(qkv[:, :rotated])
        q, new = np.split(qkv, [heads], axis=1)
        self.cache[layer] = np.concatenate([self.cache.get(layer, new[:0]), new])
        k, v = np.split(self.cache[layer], 2, axis=1)
        return file.linear(f"{name}_output", attend(q, k, v, causal=True))

    def rope(self, x: np.ndarray) -> np.ndarray:
        """Each two neighbouring values turn as one complex number."""
        rates = self.keys["rope.freq_base"] ** -np.linspace(0, 1, x.shape[2] // 2, endpoint=False)
        angles = np.outer(self.length + np.arange(len(x)), rates)[:, None]
        return (x.astype(np.float64).view(complex) * np.exp(1j * angles)).view(np.float64)


class Pair:
    def __init__(self, decoder: Gguf, mmproj: Gguf) -> None:
        self.decoder, self.tokenizer, self.tower = decoder, Tokenizer(decoder), Tower(mmproj)

    def encode(self, picture: Path, trace: Trace) -> list[View]:
        rows, overview = self.tower.tiles(picture)
        views = [*(tile for row in rows for tile in row), overview]
        return [self.encode_pixels(pixels, trace) for pixels in views]

    def encode_pixels(self, pixels: np.ndarray, trace: Trace) -> View:
        return View(self.tower(pixels, trace), pixels=pixels)

    def tokenize(self, text: str, pictures: Sequence[Path], first: bool) -> list[int]:
        opening, *rest = text.split("<__media__>")
        ids = self.tokenizer(opening)  # SmolVLM adds no BOS
        for picture, following in zip(pictures, rest, strict=True):
            ids += self.markers(picture) + self.tokenizer(following)
        return ids

    def markers(self, picture: Path) -> list[int]:
        tokenize, wrapper, ids = self.tokenizer, "<fake_token_around_image>", []
        rows, _ = self.tower.tiles(picture)
        for y, row in enumerate(rows, 1):
            for x in range(1, len(row) + 1):
                ids += [*tokenize(f"{wrapper}<row_{y}_col_{x}>"), -1]
            ids += tokenize("\n" if y < len(rows) else "\n\n")
        return [*ids, *tokenize(f"{wrapper}<global-img>"), -1, *tokenize(wrapper)]

    def positions(self, parts: Sequence[Part]) -> np.ndarray:
        count = sum(len(part.rows if isinstance(part, View) else part) for part in parts)
        return np.repeat(np.arange(count)[:, None], 3, axis=1)

    def start(self, trace: Trace) -> Session:
        return Session(self.decoder, trace)


class Backend:
    deviations = ("exif-orientation", "alpha-on-white")

    def describe(self) -> str:
        return f"the NumPy example on NumPy {np.__version__}, float32"

    def load(
        self, decoder: Path, mmproj: Path, min_tokens: int | None, max_tokens: int | None
    ) -> Pair:
        if min_tokens or max_tokens:
            raise NotImplementedError("limits on a picture's rows")
        return Pair(Gguf(decoder), Gguf(mmproj))
