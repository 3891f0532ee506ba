"""Runs quantized mixture-of-experts language models on a GPU or a CPU."""

from moerun import _core
from moerun._core import Error
from moerun._model import Model, Options
from moerun._reply import Event, Reply

__all__ = ["Error", "Event", "Model", "Options", "Reply"]
__version__: str = _core.version
