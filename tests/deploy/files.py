"""The deployment files, parsed."""

from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]


class Loader(yaml.SafeLoader):
    """Reads CloudFormation's `!Ref X` and the like as plain `X`."""


def untagged(loader, tag, node):
    return loader.construct_scalar(node) if isinstance(node, yaml.ScalarNode) else loader.construct_sequence(node)


Loader.add_multi_constructor("!", untagged)


def documents(*patterns):
    paths = [path for pattern in patterns for path in sorted(ROOT.glob(pattern))]
    assert paths, patterns
    return [document for path in paths for document in yaml.load_all(path.read_text(), Loader)]


def values(tree, key):
    """Every value under `key`, at any depth."""
    if isinstance(tree, dict):
        if key in tree:
            yield tree[key]
        tree = list(tree.values())
    if isinstance(tree, list):
        for branch in tree:
            yield from values(branch, key)
