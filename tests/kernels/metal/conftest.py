"""Runs custom Metal kernels with no GPU: MLX generates their source, and C++ stands in."""

import functools
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

from mlx_vischat.kernels import Kernels
from mlx_vischat.kernels.metal import mrope, self_check, self_checks, sub_block

HEADER = Path(__file__).with_name("metal_stand_in.h")
FLAGS = ["-std=c++17", "-Wall", "-Werror", "-Wno-attributes", "-Wno-unknown-pragmas"]
FLAGS += ["-Wno-sign-compare", "-Wdouble-promotion", "-include", str(HEADER)]
# With an address space spelt `volatile`, a pointer can't silently leave it, just as in Metal.
ADDRESS_SPACES = (["-Ddevice=volatile", "-Dconstant="], ["-Ddevice=", "-Dconstant=volatile"])
MAIN = """
int main(int, char** argv) {{
  uint n[6];
  for (int i = 0; i < 6; ++i) n[i] = atoi(argv[1 + i]);
  {buffers}
  stand_in::dispatch({{n[0], n[1], n[2]}}, {{n[3], n[4], n[5]}}, [&](stand_in::Thread at) {{
    {instance}({arguments});
  }});
}}
"""


class StandIn:
    """Wraps what `mx.fast.metal_kernel` returns. As on Metal, a failure is a RuntimeError."""

    def __init__(self, compiler, folder):
        self.compiler, self.folder, self.programs = compiler, folder, {}

    def run(self, kernel, edit, **call):
        events = []
        mx.export_function(
            events.append, lambda *inputs: kernel(**call | {"inputs": inputs}), *call["inputs"]
        )
        (launch,) = (event for event in events if event.get("name") == "CustomKernel")
        source, dimensions = edit(launch["arguments"][1]), launch["arguments"][3:9]
        parameters = re.findall(r"(\w+) \[\[(\w+)[(\d)]*\]\]", source)
        # Outputs start as NaN, so a value that is never written shows.
        outputs = [
            mx.full(shape, mx.nan, dtype)
            for shape, dtype in zip(call["output_shapes"], call["output_dtypes"], strict=True)
        ]
        arrays, paths = iter([*call["inputs"], *outputs]), []
        for name in (name for name, attribute in parameters if attribute == "buffer"):
            if not name.endswith("_shape"):
                array = next(arrays)
            values = mx.array(array.shape) if name.endswith("_shape") else array
            paths.append(self.folder / name)
            paths[-1].write_bytes(np.array(values.flatten().view(mx.uint8)).tobytes())
        _succeed([self.program(source, parameters), *map(str, dimensions), *paths])
        return [
            mx.array(np.fromfile(path, np.uint8)).view(output.dtype).reshape(output.shape)
            for path, output in zip(paths[-len(outputs) :], outputs, strict=True)
        ]

    def program(self, source, parameters):
        if source not in self.programs:
            buffers = [name for name, attribute in parameters if attribute == "buffer"]
            # MLX ends with an instantiation whose attribute only Metal's compiler allows there.
            text = re.sub(r"template \[\[host_name.*", "", source) + MAIN.format(
                buffers=" ".join(
                    f"stand_in::Buffer {name}(argv[{7 + index}]);"
                    for index, name in enumerate(buffers)
                ),
                instance=re.search(r"decltype\((.*?)\)", source)[1],
                arguments=", ".join(n if n in buffers else f"at.{n}" for n, _ in parameters),
            )
            program = self.folder / f"program{len(self.programs)}"
            program.with_suffix(".cpp").write_text(text)
            command = [*self.compiler, *FLAGS, program.with_suffix(".cpp")]
            if "const constant" in source:
                _succeed([*command, *ADDRESS_SPACES[1], "-fsyntax-only"])
            _succeed([*command, *ADDRESS_SPACES[0], "-o", program])
            self.programs[source] = program
        return self.programs[source]


def _succeed(command):
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise RuntimeError(f"exit status {result.returncode}\n{result.stderr}")


@pytest.fixture(scope="session")
def stand_in(tmp_path_factory):
    """CXX chooses the compiler."""
    found = next(filter(shutil.which, ("c++", "g++", "clang++")), "")
    compiler = shlex.split(os.environ.get("CXX") or found)
    if not compiler:
        pytest.skip("there is no C++ compiler on PATH to stand in for Metal's")
    return StandIn(compiler, tmp_path_factory.mktemp("metal"))


class PretendMetal:
    """`launches` names each kernel that ran. `edit` may change a source before it is compiled."""

    def __init__(self, stand_in):
        self.stand_in, self.launches, self.edit = stand_in, [], lambda source: source

    def wrap(self, name, make_kernel):
        def launch(variant, **call):
            self.launches.append(name or variant[0])
            return self.stand_in.run(make_kernel(*variant), self.edit, **call)

        return lambda *variant: functools.partial(launch, variant)


@pytest.fixture
def metal(stand_in, monkeypatch):
    """The engine as on a Mac that has checked no kernel yet, with the stand-in as its GPU."""
    pretend = PretendMetal(stand_in)
    monkeypatch.delenv("VISCHAT_METAL_KERNELS", raising=False)
    monkeypatch.setattr(self_check, "has_gpu", lambda: True)
    monkeypatch.setattr(Kernels, "uses_metal", property(lambda self: self.name == "mlx"))
    for check in self_checks():
        monkeypatch.setattr(check, "_passed", set())
        monkeypatch.setattr(check, "_failure", None)
    monkeypatch.setattr(mrope, "_kernel", pretend.wrap("M-RoPE", mrope._kernel))
    monkeypatch.setattr(sub_block, "_kernel", pretend.wrap(None, sub_block._kernel))
    return pretend
