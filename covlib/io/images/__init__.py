"""Image directories: listing their files, inferring their classes, and decoding their pixels."""
