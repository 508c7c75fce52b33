"""Imports users' reward functions and calls them as TRL does. python.rs makes the calls."""

from __future__ import annotations

import base64
import contextlib
import functools
import importlib
import inspect
import io
import math
import random
import reprlib
import sys
import sysconfig
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

WorkerError = sys.modules["__main__"].WorkerError
describe = sys.modules["__main__"].describe

if sys.hexversion < 0x03090000:
    raise WorkerError(f"{sys.executable} is Python {sys.version.split()[0]}")

# Rewards are summed in f32.
LARGEST = 3.4028234e38
ALWAYS_GIVEN = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
FOLDER = Path.cwd()

functions: dict[int, Reward] = {}
batch: dict[str, Any] = {}
metrics: dict[str, list[float]] = {}
extra: dict[str, list[Any]] = {}


class Reward:
    def __init__(self, path: str, function: Callable[..., Any]) -> None:
        self.path, self.function = path, function
        self.inner = function
        while isinstance(self.inner, functools.partial):
            self.inner = self.inner.func
        try:
            self.parameters = list(inspect.signature(function).parameters.values())
            self.takes_all = any(it.kind is it.VAR_KEYWORD for it in self.parameters)
        except (TypeError, ValueError):
            self.parameters, self.takes_all = [], True
        self.named = [it for it in self.parameters if it.kind not in (it.VAR_POSITIONAL, it.VAR_KEYWORD)]

    def required(self) -> list[str]:
        return [it.name for it in self.named if it.default is it.empty]

    def respelt(self) -> list[str]:
        """The parameters that only a column in another spelling could fill, as `Answer` does `answer`."""
        options = getattr(self.function, "keywords", {})
        return [it.name for it in self.named if it.name not in batch and it.name not in options]

    def call(self) -> Any:
        names = {it.name for it in self.parameters}
        given = {key: value for key, value in batch.items() if self.takes_all or key in names}
        columns = {letters(key): value for key, value in batch.items()}
        given.update({it: columns[letters(it)] for it in self.respelt() if letters(it) in columns})
        # A column that other rows have may be missing from every row of this batch.
        absent = {name: [None] * len(batch["prompts"]) for name in self.required()}
        return self.function(**{**absent, **given})

    def checked(self, result: Any, count: int) -> list[float | None]:
        if hasattr(result, "tolist"):
            result = result.tolist()
        if isinstance(result, (str, bytes, Mapping, set)) or not isinstance(result, Iterable):
            self.refuse(f"{reprlib.repr(result)}, and must return a list with a reward for each completion")
        values = list(result)
        if len(values) != count:
            self.refuse(f"{len(values)} rewards for {count} completions, and must return one for each")
        return [None if value is None else self.finite(value, at) for at, value in enumerate(values)]

    def finite(self, value: Any, index: int) -> float:
        number = as_number(value)
        if not abs(number) <= LARGEST:
            self.refuse(
                f"{reprlib.repr(value)} for completion {index}, which is "
                f"{repr(batch['completions'][index])[:400]}. A reward must be a finite number that "
                "fits in f32, or None where it does not apply"
            )
        return number

    def refuse(self, returned: str) -> None:
        function = inspect.unwrap(self.inner)
        code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
        place = code and f'\n  File "{code.co_filename}", line {code.co_firstlineno}, in {code.co_name}'
        raise WorkerError(f"it returned {returned}{place or ''}")


class NeedsPillow:
    """Stands for an image where Pillow is missing, so that only a function that uses images fails."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise ImportError(f"reading an image needs Pillow: run `{sys.executable} -m pip install pillow`")


def letters(name: str) -> str:
    return "".join(it for it in name.lower() if not it.isspace() and it not in "_-")


def as_number(value: Any) -> float:
    if not isinstance(value, (str, bytes)):
        with contextlib.suppress(TypeError, ValueError, OverflowError, RuntimeError):
            return float(value.item() if hasattr(value, "item") else value)
    return math.nan


def plain(value: Any) -> Any:
    """The value as JSON can hold it."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [plain(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, int) and abs(value) < 2**63:
        return value
    return None if value is None else str(value)


def log_extra(column: str, values: list[Any]) -> None:
    extra.setdefault(str(column), []).extend(plain(value) for value in values)


def log_metric(name: str, value: float) -> None:
    # The mean of nothing is a common NaN, and should not stop a run.
    if math.isfinite(number := float(value)):
        metrics.setdefault(str(name), []).append(number)


def load(index: int, path: str, options: dict[str, Any]) -> dict[str, Any]:
    """Imports a function, and returns TRL's name for it and how it is called."""
    module_name, _, name = path.rpartition(".")
    if sys.path[0] != str(FOLDER):
        sys.path.insert(0, str(FOLDER))
    # Bytecode is matched to its source by whole seconds and size, so a quick fix could go unseen.
    sys.dont_write_bytecode = True
    try:
        __import__(module_name)
    except ModuleNotFoundError as error:
        if f"{module_name}.".startswith(f"{error.name}."):
            raise WorkerError(
                f"there is no module `{error.name}` in {FOLDER}, on PYTHONPATH or among the packages of "
                f"{sys.executable}. Run ft in the folder that holds it, or add that folder to PYTHONPATH"
            ) from None
        raise WorkerError(
            f"{describe(error)}\nInstall it for {sys.executable}, or name an interpreter with python=PATH"
        ) from None
    module = sys.modules[module_name]
    function = getattr(module, name, None)
    if not callable(function):
        own = (key for key, it in vars(module).items() if getattr(it, "__module__", None) == module_name)
        where = getattr(module, "__file__", None) or module_name
        raise WorkerError(f"{where} has no function `{name}`; it defines {', '.join(own) or 'none'}")
    if inspect.isclass(function):
        raise WorkerError(f"`{name}` is a class: make an instance of it in the module, and name that")
    reward = Reward(path, function)
    if unknown := [
        it for it in options if not reward.takes_all and it not in {p.name for p in reward.parameters}
    ]:
        raise WorkerError(f"it has no parameter `{unknown[0]}`")
    reward = functions[index] = Reward(path, functools.partial(function, **options))
    inner = reward.inner
    return {
        "name": str(getattr(inner, "__name__", type(inner).__name__)),
        "is_async": inspect.iscoroutinefunction(inner) or inspect.iscoroutinefunction(type(inner).__call__),
        "columns": [it for it in reward.required() if it not in ALWAYS_GIVEN],
    }


def source_files() -> dict[str, str]:
    """The file of each imported module that is not installed, and of each reward's own module."""
    installed = tuple(sysconfig.get_path(it) for it in ("stdlib", "platstdlib", "purelib", "platlib"))
    named = {reward.path.rpartition(".")[0] for reward in functions.values()}
    files = {}
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if not isinstance(file, str) or not Path(file).is_file():
            continue
        if name in named or not (file.startswith(installed) or "-packages/" in file):
            files[name] = file
    return files


def open_image(cell: Any) -> Any:
    """A PIL image for `{"path": ...}` or `{"bytes": BASE64}`, a list for a list, or else the cell."""
    if isinstance(cell, list):
        return [open_image(item) for item in cell]
    if not isinstance(cell, dict) or not (cell.get("bytes") or cell.get("path")):
        return cell
    try:
        pillow, operations = (importlib.import_module(f"PIL.{it}") for it in ("Image", "ImageOps"))
    except ImportError:
        return NeedsPillow()
    data = base64.b64decode(cell["bytes"]) if cell.get("bytes") else Path(cell["path"]).read_bytes()
    # The pixels are decoded only if a function reads them, or if EXIF turns the image.
    image = pillow.open(io.BytesIO(data))
    is_turned = "exif" in image.info and image.getexif().get(0x0112, 1) != 1
    return operations.exif_transpose(image) if is_turned else image


def with_images(prompt: Any, images: list[Any]) -> Any:
    """The chat as TRL gives it when the data has images: lists of parts, which hold the images."""
    if not isinstance(prompt, list):
        return prompt
    left, is_first = iter(images), True
    for message in prompt:
        if isinstance(message.get("content"), str):
            leading = images if is_first and message["role"] == "user" else []
            is_first = is_first and message["role"] != "user"
            text = {"type": "text", "text": message["content"]}
            message["content"] = [*({"type": "image"} for _ in leading), text]
        for part in message.get("content") or []:
            if part.get("type") == "image":
                part["image"] = open_image(part.get("image")) or next(left, None)
    return prompt


def set_batch(
    rows: list[dict[str, Any]], completions: list[Any], ids: list[list[int]], state: dict[str, Any], seed: int
) -> None:
    batch.clear()
    for key in dict.fromkeys(key for row in rows for key in row):
        batch[key] = [row.get(key) for row in rows]
    prompts = batch.pop("prompt")
    batch.pop("completion", None)
    column = next((key for key in ("images", "image") if key in batch), None)
    if column:
        batch[column] = open_image(batch[column])
        listed = [it if isinstance(it, list) else [] if it is None else [it] for it in batch[column]]
        if any(listed):
            prompts = [with_images(prompt, listed[at]) for at, prompt in enumerate(prompts)]
    batch.update(prompts=prompts, completions=completions, completion_ids=ids)
    batch.update(trainer_state=SimpleNamespace(**state), log_extra=log_extra, log_metric=log_metric)
    metrics.clear()
    extra.clear()
    # The seed follows from the batch, so a function that draws random numbers resumes exactly.
    random.seed(seed)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(seed)
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(seed)


@functools.cache
def event_loop() -> Any:
    """One loop serves the whole run, since a client or a semaphore may be bound to it."""
    return importlib.import_module("asyncio").new_event_loop()


def call(indices: list[int]) -> list[Any]:
    """Calls one function, or several asynchronous ones together. Each gives rewards or an error's text."""
    count = len(batch["prompts"])

    async def finish(reward: Reward, pending: Any) -> Any:
        try:
            return reward.checked(await pending, count)
        except BaseException as error:
            return describe(error)

    async def finish_all() -> None:
        done = await sys.modules["asyncio"].gather(*waiting.values())
        for at, index in enumerate(waiting):
            results[index] = done[at]

    results: dict[int, Any] = {}
    waiting = {}
    for index in indices:
        try:
            result = functions[index].call()
            if inspect.isawaitable(result):
                waiting[index] = finish(functions[index], result)
            else:
                results[index] = functions[index].checked(result, count)
        except BaseException as error:
            results[index] = describe(error)
    if waiting:
        event_loop().run_until_complete(finish_all())
    return [results[index] for index in indices]


def logged() -> tuple[dict[str, list[float]], dict[str, list[Any]]]:
    return metrics, extra
