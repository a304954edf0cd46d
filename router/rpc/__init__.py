"""gRPC on the event loop, over nghttp2. grpcio's threads cost several times as much CPU for each call and message."""
