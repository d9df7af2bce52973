import torch


def rough_matrix(rows, inputs, seed):
    """A heavy-tailed bfloat16 matrix with zeros, outliers and tiny rows, of which one is empty."""
    generator = torch.Generator().manual_seed(seed)
    normal, spread, chance = torch.randn(3, rows, inputs, generator=generator, device="cpu")
    matrix = 0.02 * normal * spread.exp()
    matrix[chance < -1.5] = 0
    matrix[chance > 3] *= 30
    matrix[1::4] *= 1e-20
    matrix[0] = 0
    return matrix.bfloat16()
