"""Running Python that a model or a dataset wrote, where it can harm nothing."""

from abbel_cli.sandbox.jail import Limits
from abbel_cli.sandbox.pool import Sandbox, python_tool
from abbel_cli.sandbox.process import Outcome

__all__ = ["Limits", "Outcome", "Sandbox", "python_tool"]
