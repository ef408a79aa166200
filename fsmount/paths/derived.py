"""Following a mount file's recipe. This is the only place that loads code by its name."""

import functools
import hashlib
import importlib
import os
import sys
import types
from collections.abc import Sequence
from pathlib import Path

from fsmount.config.recipes import Recipe
from fsmount.errors import UsageError
from fsmount.store.arrays import Array
from fsmount.store.arrays.views import computed
from fsmount.store.conventions.labelled import joining
from fsmount.store.location import derive_key
from fsmount.store.runtime.engine import Engine
from fsmount.store.runtime.jobs import JobLock, current_job


class Deriver:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._loaded: tuple[computed.Function, str] | None = None
        self._loading = JobLock()

    def derive(self, inputs: Sequence[Array], engine: Engine) -> Array:
        kind, get = self._recipe.kind, self._recipe.settings.get
        how = {"by_position": get("by_position", False), "is_lazy": True}
        if kind == "stack":
            return joining.stack(inputs, get("axis", ""), get("position", 0), **how)
        if kind == "concat":
            return joining.concat(inputs, get("axis", ""), **how)
        if kind == "overlay":
            return joining.overlay(inputs, get("offsets"), get("fill_value"), **how)
        with self._loading:
            if self._loaded is None:
                current_job().before_waiting()
                self._loaded = _load(get(kind, ""), get("arguments", {}))
            function, key = self._loaded
        name = os.path.basename(get(kind, ""))
        if inputs:
            settings = get("halo", {}), get("dtype"), get("chunks")
            return computed.from_array(inputs[0], function, name, key, *settings)
        description = computed.describe(get("shape", ()), get("dtype"), get("axes"), get("chunks"))
        return computed.from_nothing(engine, function, name, key, description)


def _load(spelling: str, arguments: dict[str, object]) -> tuple[computed.Function, str]:
    """The function, and a key that changes with its file and its arguments."""
    home, _, name = spelling.rpartition(":")
    try:
        module = _run_file(home) if os.path.isabs(home) else importlib.import_module(home)
    except (Exception, SystemExit) as error:
        raise UsageError(f"loading {home} raised {type(error).__name__}: {error}") from None
    if not callable(function := getattr(module, name, None)):
        raise UsageError(f"{home} has no function {name}")
    return functools.partial(function, **arguments), derive_key(module.__name__, name, arguments)


def _run_file(path: str) -> types.ModuleType:
    """As a module named after its text, so that an edited file is never taken for the old one."""
    text = Path(path).read_bytes()
    name = f"fsmount_function_{hashlib.sha256(os.fsencode(path) + text).hexdigest()[:32]}"
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = path
    exec(compile(text, path, "exec"), vars(module))
    return module
