"""Where models and adapters come from (a folder, the Hugging Face hub or S3), and how they are identified."""
