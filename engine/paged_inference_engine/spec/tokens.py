"""A sampling row that yields no token reports one of these numbers in its place."""

REJECTED = -1  # The row follows a draft that was wrong, or that a constraint did not check.
NOT_FINITE = -2  # One of the row's logits is NaN or positive infinity.
NONE_ALLOWED = -3  # Every one of the row's logits is negative infinity, which is how masks forbid a token.
