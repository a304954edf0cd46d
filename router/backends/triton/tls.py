"""What the router trusts, and shows of itself, on a TLS connection to a Triton server."""

import ssl

from router.config.schema import ServerTls
from router.core.errors import SetupError


def credentials(tls: ServerTls | None) -> ssl.SSLContext:
    """By default it trusts the host's authorities, as HTTPS does."""
    tls = tls or ServerTls()
    try:
        context = ssl.create_default_context(cafile=tls.ca)
        if tls.cert:
            context.load_cert_chain(tls.cert, tls.key, password="")
    except OSError as error:
        files = ", ".join(filter(None, (tls.ca, tls.key, tls.cert)))
        problem = f"server_tls: {files} must be readable PEM files, with an unencrypted key ({error})"
        raise SetupError(problem) from error
    context.set_alpn_protocols(["h2"])
    return context
