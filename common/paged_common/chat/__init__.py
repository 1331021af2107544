"""The one chat form, the way from it to a prompt, and the way from a reply's text back to thoughts and calls."""
