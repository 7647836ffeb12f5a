"""The MCP server: `AsyncSandbox` as tools. It needs the `mcp` extra."""
