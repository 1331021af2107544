"""An MCP server on standard input and output, with one tool, for the coding agents to find and call."""

import json
import sys

TIDE = {
    "name": "tide",
    "description": "The time of high water in a port.",
    "inputSchema": {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]},
    "annotations": {"readOnlyHint": True},
}


def answer(method, params):
    if method == "initialize":
        server = {"name": "harbour", "version": "1"}
        return {"protocolVersion": params["protocolVersion"], "capabilities": {"tools": {}}, "serverInfo": server}
    if method == "tools/list":
        return {"tools": [TIDE]}
    if method == "tools/call":
        return {"content": [{"type": "text", "text": f"High water in {params['arguments']['port']} is at noon."}]}
    return {}


if __name__ == "__main__":
    for request in map(json.loads, sys.stdin):
        if "id" in request:
            result = answer(request["method"], request.get("params"))
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
