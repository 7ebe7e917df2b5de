"""Models on the Hugging Face Hub, and in the cache that its client keeps."""
