"""Files in a local folder, which may be read-only."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from arriero.errors import ModelError
from arriero.model.sources.base import is_model_folder


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ModelError(
            f"Cannot read {path} ({error.strerror}); check the path and its permissions."
        ) from error


def read_range(path: Path, start: int, length: int) -> bytes:
    with reading(path), path.open("rb") as file:
        file.seek(start)
        return file.read(length)


class FolderFiles:
    def __init__(self, folder: Path, revision: str | None = None, nested: bool = False) -> None:
        self._folder = folder
        self.label = str(folder)
        self.revision = revision
        with reading(folder):
            paths = list(folder.iterdir())
            inner = [f"{path.name}/*" for path in paths if is_model_folder(path.name)]
            for pattern in ["*/**/*"] if nested else inner:
                paths += folder.glob(pattern)
            # macOS leaves a "._name" file beside each file that it copies to another system.
            self.names = {
                path.relative_to(folder).as_posix()
                for path in paths
                if not path.name.startswith("._")
            }

    def size(self, name: str) -> int:
        with reading(self.fetch(name)):
            return self.fetch(name).stat().st_size

    def read(self, name: str, start: int, length: int) -> bytes:
        return read_range(self.fetch(name), start, length)

    def fetch(self, name: str) -> Path:
        return self._folder / name

    def fetch_all(self, names: Iterable[str]) -> list[Path]:
        return [self.fetch(name) for name in names]

    def identity(self, name: str) -> str:
        path = self.fetch(name).resolve()
        with reading(path):
            stat = path.stat()
        return f"{path}:{stat.st_size}:{stat.st_mtime_ns}"
