"""Earlier releases, from which tests/e2e/test_upgrade.py upgrades a cluster."""

import tempfile
from pathlib import Path

from devcluster.common import CACHE, ROOT, SetupError, run

# The releases' commits, which are also the tags of their images. Add each new one, and remove none.
RELEASES = ["0df7044"]


def source_of(release: str) -> Path:
    """The folder with a release's files, extracted from this clone's history."""
    folder = CACHE / "releases" / release
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            archive = f"{scratch}/source.tar"
            try:
                run("git", "-C", ROOT, "archive", "--prefix=source/", "--output", archive, release)
            except SetupError as error:
                advice = "In a shallow clone, run `git fetch --unshallow`."
                raise SetupError(f"{error}\nThe tests need release {release}. {advice}") from None
            run("tar", "--extract", "--file", archive, "--directory", scratch)
            Path(scratch, "source").rename(folder)
    return folder
