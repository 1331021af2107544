"""A byte-level vocabulary writes a printable byte as itself, and the others, in order, as characters from U+0100."""

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]

BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {chr(256 + i): byte for i, byte in enumerate(_UNPRINTABLE)}
CHARACTER_OF = {byte: character for character, byte in BYTE_OF.items()}
