"""Window attention and its faster equivalents. Depends on torch alone."""
