"""The HTTP front.

It only translates: requests take the same path as those over gRPC.
"""
