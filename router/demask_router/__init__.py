"""The stateless router: it validates, tokenizes, picks a shard, relays and detokenizes.

It needs no torch.
"""
