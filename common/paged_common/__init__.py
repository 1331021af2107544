"""What the frontend and the workers share. Never imports torch."""
