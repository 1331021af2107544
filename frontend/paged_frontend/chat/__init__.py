"""The one chat form that every chat API translates to, and the way from it to a prompt and back to a reply."""
