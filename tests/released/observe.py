"""Today's surface, seen as a user sees it: from `--help`, over HTTP and through the public imports."""

import inspect
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families
from pydantic import BaseModel

import paged
import paged_inference_engine
from tests.servers import HTTP, free_port

FLAG_VALUES = {"": "switch", "STR": "any", "PATH": "any", "INT": "integer", "FLOAT": "number"}
NOT_IN_OPENAPI = ["GET /", "GET /docs", "GET /openapi.json", "HEAD /health", "HEAD /live"]
UNTYPED_REPLIES = ["/health", "/live", "/tokenizer_info"]


def outputs(commands):
    """What each (arguments, variables) writes, in an empty folder and with no model store in reach."""
    ours = ("PAGED_", "S3_", "AWS_", "CHECKPOINT_PATH", "TOKENIZER_PATH", "FORCE_COLOR")
    env = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    env |= {"COLUMNS": "1000", "PYTHONUTF8": "1", "HF_HUB_OFFLINE": "1", "PAGED_PORT": "0"}
    env |= {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy", "AWS_EC2_METADATA_DISABLED": "true"}
    env |= {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{free_port()}"}
    with tempfile.TemporaryDirectory() as folder:
        env |= {"HF_HUB_CACHE": folder, "XDG_CACHE_HOME": folder}
        runner = [sys.executable, "-P", Path(__file__).with_name("forked.py")]
        return json.loads(subprocess.check_output(runner, input=json.dumps(commands), text=True, env=env, cwd=folder))


def commands(names):
    pages = outputs([([*name.split()[1:], "--help"], {}) for name in names])
    return {name: _flags(page) for name, page in zip(names, pages, strict=True) if f"Usage: {name} " in page}


def _flags(page):
    flags, position = {}, 0
    for required, spelling, notes in re.findall(r"^│ (\*?) {0,3}((?:[A-Z_-]+ )?-\S+(?: \S+)*)(.*)│$", page, re.M):
        words = spelling.replace("(", "").replace(")", "").split()
        traits = {"required"} if required else set()
        if not words[0].startswith("-"):
            traits.add(f"position={position}")
            position += 1
        value = next((word for word in words[1:] if word.isupper()), "")
        if value.endswith("..."):
            traits.add("repeats")
        if choices := re.search(r"\[choices: (.*?)\]", notes):
            traits |= {f"={choice}" for choice in choices[1].split(", ")}
        elif value or words[0].startswith("-"):
            traits.add(FLAG_VALUES.get(value.rstrip("."), value))
        traits |= {f"default={default}" for default in re.findall(r"\[default: (\S+)\]", notes)}
        traits |= {f"variable={name}" for name in re.findall(r"\[env var: (\w+)\]", notes)}
        for flag in [word for word in words if word.startswith("-")]:
            flags[flag] = {"switch"} if flag.startswith(("--no-", "--empty-")) else traits
    return flags


def routes(server, key):
    headers = {"X-Api-Key": key}
    spec = server.get("/openapi.json", headers=headers).json()
    schemas, surface = spec["components"]["schemas"], {}
    for path, methods in spec["paths"].items():
        for method, operation in methods.items():
            route = f"{method.upper()} {re.sub(r'{.*?}', '{}', path)}"
            parameters = [each for each in operation.get("parameters", []) if each["in"] != "path"]
            surface[route] = {each["name"]: {"required"} if each.get("required") else set() for each in parameters}
            if body := operation.get("requestBody"):
                _accepted(body["content"]["application/json"]["schema"], schemas, route, surface)
            replies = operation["responses"]["200"]["content"]
            surface[f"{route} reply"] = {media: set() for media in replies}
            for path_in_reply, names in _replied(replies.get("application/json", {}).get("schema", {}), schemas):
                surface[f"{route} reply"].setdefault(path_in_reply or ".", set()).update(names)
    for route in NOT_IN_OPENAPI:
        method, path = route.split()
        if HTTP.request(method, server.url + path, headers=headers).is_success:
            surface.setdefault(route, {})
    for path in UNTYPED_REPLIES:
        surface.get(f"GET {path} reply", {})["."] = set(server.get(path, headers=headers).json())
    return surface


def _variants(schema, schemas, within):
    """The branches of a union, with references followed. `within` holds those followed so far, to end recursion."""
    if name := schema.get("$ref", "").rpartition("/")[2]:
        return [] if name in within else _variants(schemas[name], schemas, (*within, name))
    branches = schema.get("anyOf") or schema.get("oneOf")
    return (
        [one for branch in branches for one in _variants(branch, schemas, within)] if branches else [(schema, within)]
    )


def _choices(schema):
    return [schema["const"]] if "const" in schema else schema.get("enum", [])


def _accepted(schema, schemas, path, surface, within=()):
    """The values that `schema` takes. Its objects enter `surface` by path and `type`: a schema's name is internal."""
    traits = set()
    if not isinstance(schema.get("default", {}), dict):  # an object's default grows with its fields
        traits.add(f"default={json.dumps(schema['default'])}")
    for variant, seen in _variants(schema, schemas, within):
        traits |= {f"={choice}" for choice in _choices(variant)} or {variant.get("type", "any")}
        for key, mark in ("items", "[]"), ("additionalProperties", "{}"):
            if isinstance(inner := variant.get(key), dict):
                traits |= {mark + trait for trait in _accepted(inner, schemas, path + mark, surface, seen)}
        if fields := variant.get("properties"):
            tags = _choices(fields.get("type", {}))
            owner = f"{path}({'|'.join(tags)})" if tags else path
            members = surface.setdefault(owner, {})
            for name, field in fields.items():
                is_tag = tags and name == "type"
                members[name] = set() if is_tag else _accepted(field, schemas, f"{owner} .{name}", surface, seen)
                members[name] |= {"required"} if name in variant.get("required", ()) else set()
    return traits


def _replied(schema, schemas, path="", within=()):
    """Each object's path in a reply, with its keys."""
    for variant, seen in _variants(schema, schemas, within):
        for key, mark in ("items", "[]"), ("additionalProperties", "{}"):
            if isinstance(inner := variant.get(key), dict):
                yield from _replied(inner, schemas, path + mark, seen)
        for name, field in variant.get("properties", {}).items():
            yield path, {name}
            yield from _replied(field, schemas, f"{path}.{name}", seen)


def metrics(server):
    series = {}
    for family in text_string_to_metric_families(server.get("/metrics").text):
        for sample in family.samples:
            traits = series.setdefault(sample.name, {family.type, f"labels={','.join(sorted(sample.labels))}"})
            traits |= {f"{label}={value}" for label, value in sample.labels.items() if label != "worker"}
    summary = server.metrics()
    objects = {"JSON": summary, "JSON .workers[]": summary["workers"][0]}
    keys = {owner: {key: {type(value).__name__} for key, value in each.items()} for owner, each in objects.items()}
    return {"Prometheus": series} | keys


def python(llm):
    """The records that are not exported are reached through what returns them."""
    package, engine = paged_inference_engine, llm.engine
    request = package.Request("observed", [5], package.Sampling(max_tokens=1, logprobs=1))
    engine.add(request)
    update = engine.run_until_done()["observed"]
    surface = {module.__name__: {name: set() for name in module.__all__} for module in (paged, package)}
    exported = {
        paged.LLM: llm,
        package.Engine: engine,
        package.EngineConfig: package.EngineConfig(),
        package.Request: request,
        package.RequestError: package.RequestError("message", "param"),
        package.Sampling: request.sampling,
        package.SetupError: package.SetupError("message"),
        package.Update: update,
    }
    for kind, instance in exported.items():
        assert isinstance(instance, kind)
        if issubclass(kind, BaseModel):
            schema = kind.model_json_schema()
            _accepted(schema, schema.get("$defs", {}), f"{kind.__name__}()", surface)
        elif kind not in (package.Engine, package.SetupError):  # `load` makes the one, and the other is any Exception
            surface[f"{kind.__name__}()"] = _arguments(kind)
    returned = {"Info": engine.info, "Limits": engine.info.limits, "Stats": engine.stats()}
    returned |= {"Logprob": update.logprobs[0]}
    for name, instance in ({kind.__name__: each for kind, each in exported.items()} | returned).items():
        surface |= _attributes(name, instance)
    return surface


def _attributes(owner, instance):
    bases = [base for base in (BaseModel, tuple, ValueError, Exception) if isinstance(instance, base)]
    inherited = {name for base in bases for name in dir(base)} | {"model_config"}
    members, calls = {}, {}
    if bases:
        members["isinstance"] = {base.__name__ for base in bases}
    if isinstance(instance, tuple):  # one trait, since a program that unpacks it needs exactly these
        members["_fields"] = {",".join(instance._fields)}
    for name in [name for name in dir(instance) if not name.startswith("_") and name not in inherited]:
        value = getattr(instance, name)
        members[name] = {"call" if inspect.isroutine(value) else "value"}
        if isinstance(inspect.getattr_static(instance, name), staticmethod | classmethod):
            members[name].add("on-class")
        if inspect.isroutine(value):
            calls[f"{owner}.{name}()"] = _arguments(value)
    return {owner: members} | calls


def _arguments(call):
    arguments = {}
    for position, each in enumerate(inspect.signature(call).parameters.values()):
        if stars := {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind):
            arguments[stars] = set()
            continue
        traits = arguments[each.name] = {"required"} if each.default is each.empty else set()
        if isinstance(each.default, int | float | str | None):
            traits.add(f"default={each.default}")
        if each.kind != each.KEYWORD_ONLY:
            traits.add(f"position={position}")
        if each.kind != each.POSITIONAL_ONLY:
            traits.add("keyword")
    return arguments
