"""Custom methods, mixing policies and graders.

`loader` imports them. The other modules analyse their source without running or storing it, mainly to compute
the digests that detect a change.
"""

from tts_async.plugins.credentials import find_secrets_in_code, find_secrets_in_file
from tts_async.plugins.digests import compute_digest, digest_matches, split_digest
from tts_async.plugins.legacy_digests import compute_partial_digest
from tts_async.plugins.loader import (
    describe_exception,
    get_file_path,
    get_short_name,
    is_custom,
    resolve_reference,
)
from tts_async.plugins.method_traits import ANY_COLUMN, find_column_names, may_define_output
from tts_async.plugins.modules import hash_source_files

__all__ = [
    "ANY_COLUMN",
    "compute_digest",
    "compute_partial_digest",
    "describe_exception",
    "digest_matches",
    "find_column_names",
    "find_secrets_in_code",
    "find_secrets_in_file",
    "get_file_path",
    "get_short_name",
    "hash_source_files",
    "is_custom",
    "may_define_output",
    "resolve_reference",
    "split_digest",
]
