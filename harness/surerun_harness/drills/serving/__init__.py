"""P16: bursts of varied prompts to a real model under Ray Serve, while replicas are added, killed and drained.

The oracles are the callers, who time and price what they get, and the engines' processes as the system shows them.
"""

from surerun_harness.drills.serving.script import P16

__all__ = ["P16"]
