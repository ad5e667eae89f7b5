"""Download benchmark files, and cache them in the user's cache directory."""

from dataclasses import dataclass
from pathlib import Path

from platformdirs import user_cache_path

from tts_async.errors import InputError
from tts_async.utils.certificates import list_ca_bundles
from tts_async.utils.hub import configure_hub


def get_cache_directory() -> Path:
    return user_cache_path("tts-async") / "benchmarks"


@dataclass(frozen=True)
class Download:
    """A file at a fixed URL."""

    url: str
    filename: str  # Its name in the cache directory.
    sha256: str | None  # None if the caller verifies the contents instead.

    @property
    def path(self) -> Path:
        return get_cache_directory() / self.filename

    def fetch(self) -> Path:
        """Return the path of the cached file, downloading it if it is missing or has the wrong SHA-256."""
        import pooch  # It is slow to import, and only built-in benchmarks need it.

        pooch.get_logger().setLevel("WARNING")
        ca_bundle = next(iter(list_ca_bundles()), None)
        downloader = pooch.HTTPDownloader(verify=ca_bundle or True)
        directory = get_cache_directory()
        try:
            return Path(
                pooch.retrieve(self.url, self.sha256, self.filename, directory, downloader=downloader)
            )
        except OSError as error:
            raise self.make_error(f"could not be downloaded to {directory} ({error})") from None
        except ValueError:
            raise self.make_error("does not have the expected SHA-256") from None

    def make_error(self, cause: str) -> InputError:
        return InputError(
            f"{self.url} {cause}. Try again, or download it manually and set the benchmark's path to it."
        )


def resolve_local_path(path: str) -> Path:
    """Return `path` as a local path, downloading it if it is `hf://datasets/OWNER/NAME[@REVISION]/FILE`."""
    if not path.startswith("hf://"):
        return Path(path)
    from huggingface_hub import hf_hub_download, parse_hf_uri

    configure_hub()
    try:
        uri = parse_hf_uri(path)
        if not Path(uri.path_in_repo).suffix or "*" in path:
            raise ValueError("it does not name one file")
        return Path(hf_hub_download(uri.id, uri.path_in_repo, repo_type=uri.type, revision=uri.revision))
    except Exception as error:  # The hub's errors have no common base class, and include its HTTP client's.
        raise InputError(
            f"{path} cannot be downloaded: {' '.join(str(error).split())}\n"
            "Write it as hf://datasets/OWNER/NAME/FILE, and set HF_TOKEN if the dataset is gated or private."
        ) from None
