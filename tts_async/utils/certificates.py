"""The certificate authorities that the environment adds, as a site that inspects TLS requires."""

import os

CA_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE")


def list_ca_bundles() -> list[str]:
    """Return the distinct paths in `CA_VARIABLES`, in that order."""
    return list(dict.fromkeys(filter(None, map(os.environ.get, CA_VARIABLES))))
