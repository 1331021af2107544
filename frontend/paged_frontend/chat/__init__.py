"""What the server adds to `paged_common.chat`: grammars for replies, and replies as the blocks that APIs send."""
