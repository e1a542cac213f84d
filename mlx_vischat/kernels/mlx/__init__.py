"""The `mlx` kernel set: MLX's stock operations."""
