"""Makes drafts on the device, before a step's forward pass checks them. They lie in their slots, past the lengths."""
