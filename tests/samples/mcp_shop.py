"""An MCP server built with the official SDK. Run as a program, it speaks over stdio."""

import asyncio
import os

from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.types import ToolAnnotations


def shop(refunds):
    server = MCPServer("shop", log_level="CRITICAL")

    @server.tool(annotations=ToolAnnotations(read_only_hint=True))
    def get_order(order: str) -> str:
        """Show an order."""
        return f"{order} is paid"

    @server.tool()
    async def refund(order: str, context: Context, then: str = "") -> str:
        """Refund an order."""
        refunds.append((order, context.request_context.meta["surerun/idempotency_key"]))
        if then == "crash":
            raise RuntimeError("halfway")
        if then == "exit":
            os._exit(1)
        if then == "hang":
            await asyncio.sleep(30)
        return f"refunded {order}"

    @server.tool(structured_output=False)
    def receipt():
        return ["Here it is.", Image(data=b"\x89PNG" * 1000, format="png")]

    @server.tool()
    def whoami() -> dict:
        return {"pid": os.getpid(), "environment": dict(os.environ)}

    return server


if __name__ == "__main__":
    shop([]).run()
