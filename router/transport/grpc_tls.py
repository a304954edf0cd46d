"""What the router trusts, and shows of itself, on a TLS connection to a Triton server."""

import ssl
from pathlib import Path

import grpc

from router.config.schema import ServerTls
from router.core.errors import SetupError


def credentials(tls: ServerTls | None) -> grpc.ChannelCredentials:
    """By default it trusts the host's authorities, as HTTPS does, and not the list that gRPC comes with."""
    tls = tls or ServerTls()
    files = tls.ca or ssl.get_default_verify_paths().cafile, tls.key, tls.cert
    try:
        # gRPC would take a bad file, and then fail each connection without saying why.
        context = ssl.create_default_context(cafile=tls.ca) if tls.ca or tls.cert else None
        if context and tls.cert:
            context.load_cert_chain(tls.cert, tls.key, password="")
        return grpc.ssl_channel_credentials(*(Path(file).read_bytes() if file else None for file in files))
    except OSError as error:
        named = ", ".join(filter(None, files))
        raise SetupError(
            f"server_tls: {named} must be readable PEM files, with an unencrypted key ({error})"
        ) from error
