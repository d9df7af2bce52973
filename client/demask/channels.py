"""How clients connect."""

DEFAULT_ADDRESS = "localhost:50051"

CHANNEL_OPTIONS = [
    ("grpc.keepalive_time_ms", 30_000),  # a queued call is quiet, and proxies drop quiet connections
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.initial_reconnect_backoff_ms", 250),
    ("grpc.max_reconnect_backoff_ms", 1_000),  # gRPC's own grows to two minutes
    ("grpc.max_receive_message_length", -1),
]
