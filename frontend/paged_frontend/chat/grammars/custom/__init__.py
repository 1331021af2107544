"""Enforces a custom tool's Lark grammar on the text that stands inside a call's arguments.

llguidance can escape only a schema's `pattern` for JSON, and a nested grammar would not stop at a closing tag. So the
client's grammar is read into a tree, and written again in the spelling of the model's dialect.
"""
