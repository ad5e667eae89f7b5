"""Process-wide settings of huggingface-hub, shared by every download."""

import os

# The hub's HTTP client passes its timeout to epoll, which raises OverflowError above 2**31 ms (25 days).
MAX_TIMEOUT_SECONDS = 86_400
_TIMEOUT_VARIABLES = ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT")


def configure_hub() -> None:
    """Disable telemetry and cap the timeouts, in this process and its children. Call before any download.

    Passing `etag_timeout` to a download is not enough: HF_HUB_ETAG_TIMEOUT overrides that argument.
    """
    from huggingface_hub import constants

    # The library copies the environment to `constants` on import, and reads `constants` on every request.
    constants.HF_HUB_DISABLE_TELEMETRY = True
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    for variable in _TIMEOUT_VARIABLES:
        if getattr(constants, variable) > MAX_TIMEOUT_SECONDS:
            setattr(constants, variable, MAX_TIMEOUT_SECONDS)
            os.environ[variable] = str(MAX_TIMEOUT_SECONDS)
