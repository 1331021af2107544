"""The ways of writing a call's arguments. Each is written from an object, and read back as JSON text."""

from .gemma import GemmaNotation
from .interface import Followers, Notation
from .pairs import PairsNotation
from .plain_json import JsonNotation
from .qwen_xml import XmlNotation

__all__ = ["Followers", "GemmaNotation", "JsonNotation", "Notation", "PairsNotation", "XmlNotation"]
