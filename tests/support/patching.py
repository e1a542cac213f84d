"""Ways to break the engine from a test. Each gives a function of pytest's monkeypatch."""

from dataclasses import replace
from fnmatch import fnmatchcase
from pkgutil import resolve_name

from mlx_vischat.decoder.config import ARCHITECTURES


def setting(target, value):
    return lambda patch: patch.setattr(f"mlx_vischat.{target}", value)


def around(target, wrapper, static=False):
    """Call `wrapper(original, *arguments)` in place of the target."""
    return _wrapping(f"mlx_vischat.{target}", wrapper, static)


def in_adapter(target, wrapper):
    """As `around`, for a method of the suite's adapter."""
    return _wrapping(f"vischat_conformance.adapters.mlx_vischat.{target}", wrapper)


def _wrapping(path, wrapper, static=False):
    def plant(patch):
        original = resolve_name(path)

        def wrapped(*args, **kwargs):
            return wrapper(original, *args, **kwargs)

        patch.setattr(path, staticmethod(wrapped) if static else wrapped)

    return plant


def result(target, change):
    return around(target, lambda original, *args, **kwargs: change(original(*args, **kwargs)))


def built(target, change):
    """Call `change` on each new instance of a class."""

    def construct(original, instance, *args, **kwargs):
        original(instance, *args, **kwargs)
        change(instance)

    return around(f"{target}.__init__", construct)


def attributes(target, **values):
    def assign(instance):
        for name, value in values.items():
            assert hasattr(instance, name), f"{target} has no {name}"
            setattr(instance, name, value)

    return built(target, assign)


def ignoring_tensors(pattern):
    def hide(file):
        file.tensors = {k: v for k, v in file.tensors.items() if not fnmatchcase(k, pattern)}

    return built("weights.gguf_file.GGUFFile", hide)


def misreading(key, value=None):
    """Read `value` for a key of the file, or overlook the key."""

    def change(file):
        file.metadata = {k: v for k, v in {**file.metadata, key: value}.items() if v is not None}

    return built("weights.gguf_file.GGUFFile", change)


def architecture(name, **changes):
    return lambda patch: patch.setitem(ARCHITECTURES, name, replace(ARCHITECTURES[name], **changes))


def sliding_window(change):
    """Read `change(rows)` for the sliding window of any architecture that has one."""

    def misread(file):
        key = f"{file.metadata['general.architecture']}.attention.sliding_window"
        if key in file.metadata:
            file.metadata = {**file.metadata, key: change(file.metadata[key])}

    return built("weights.gguf_file.GGUFFile", misread)
