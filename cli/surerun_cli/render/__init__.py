"""How results look in a terminal. All text from users, models and tools passes through `text.safe` on its way."""

from surerun_cli.render.live import LiveRun
from surerun_cli.render.trace import print_trace

__all__ = ["LiveRun", "print_trace"]
