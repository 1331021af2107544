"""Refuses audio, video, files, and images that come in any block but their own. Such data must never enter a prompt."""

import re
from typing import Any

# Claude Code sends its whole history in each turn. These opening words make it drop the attachment and go on.
_IMAGES_REFUSED = "Could not process image. Images are not supported in this form"
_PDFS_REFUSED = "Could not process PDF. Files are not supported"
ONLY_TEXT = "this server takes only text, and image parts if the model reads images"
OLLAMA_IMAGES = {"images": ONLY_TEXT}  # a body's `REFUSED` field, in which Ollama's clients send base64

_REFUSALS_BY_WORD = {
    **dict.fromkeys(("image", "screenshot"), _IMAGES_REFUSED),
    "audio": "Audio is not supported",
    "video": "Video is not supported",
    "embeds": "Embeddings are not supported as input",
}
_FILE_TYPES = "file", "input_file", "container_upload", "base64", "url"
_HOLDERS = "content", "output", "source"  # the fields in which a block holds others
_TEXT_FIELDS = "text", "input", "arguments", "stdout", "stderr", "input_schema"  # These are read, whatever they hold.
_DATA_FIELDS = "base64", "b64_json", "blob", "bytes", "inline_data", "inlineData"
_DATA_URL = re.compile(r"data:[^,\s]{0,200};base64,")
_BASE64 = re.compile(r"[A-Za-z0-9+/_-]{256,}={0,2}")


def is_opaque(field: str) -> bool:
    """Says whether a field means something only to the server that wrote it. Such a one would only fill the context."""
    return field in ("cache_control", "signature") or field.startswith("encrypted_")


def refuse_media_type(type: str) -> None:
    """Goes by the words in a type's name, so that `video_url`, `input_audio` and `image_embeds` are all found."""
    if type.endswith("_call"):
        return  # the record of a hosted tool's work is refused only if it holds data
    refusals = [_REFUSALS_BY_WORD[word] for word in type.split("_") if word in _REFUSALS_BY_WORD]
    if type in _FILE_TYPES:
        refusals.append("Files are not supported")
    if refusals:
        raise ValueError(f"{refusals[0]}: {ONLY_TEXT}, and this part has the type {type[:64]}")


def refuse_media_inside(type: str, fields: dict[str, Any]) -> None:
    """Refuses a block that holds a block of media, or encoded data of any kind."""
    _refuse_held_blocks([fields.get(key) for key in _HOLDERS])
    if _holds_data(fields):
        raise ValueError(f"Encoded data is not supported: {ONLY_TEXT}, and a part of the type {type[:64]} holds some")


def _refuse_held_blocks(held: Any) -> None:
    if isinstance(held, dict):
        if held.get("media_type") == "application/pdf":
            raise ValueError(f"{_PDFS_REFUSED}: {ONLY_TEXT}")
        refuse_media_type(str(held.get("type")))
        _refuse_held_blocks([held.get(key) for key in _HOLDERS])
    elif isinstance(held, list):
        for each in held:
            _refuse_held_blocks(each)


def _holds_data(value: Any) -> bool:
    if isinstance(value, str):
        return bool(_DATA_URL.match(value)) or _is_base64(value)
    if isinstance(value, list):
        return any(map(_holds_data, value))
    if not isinstance(value, dict):
        return False
    if any(isinstance(value.get(key), str | dict) for key in _DATA_FIELDS):
        return True
    return any(_holds_data(each) for key, each in value.items() if key not in _TEXT_FIELDS and not is_opaque(key))


def _is_base64(text: str) -> bool:
    """Base64 of real data has letters of both cases. A long number, a hash in hex and a gene's sequence do not."""
    return bool(_BASE64.fullmatch(text)) and text != text.lower() and text != text.upper()
