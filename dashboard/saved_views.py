"""Named URLs of the dashboard, kept in the data folder.

Each has a file of its own, so two dashboards that save at once lose nothing and need no lock.
"""

import hashlib

import msgspec

from tracker.errors import TrackerError, UsageError
from tracker.logs.folder import DataFolder
from tracker.storage import TeamFolder

FORMAT = 1
MAX_NAME = 100
_FOLDER = "views"


class _Versioned(msgspec.Struct):
    format: int


class View(_Versioned):
    name: str
    page: str  # its path in the URL
    parameters: dict[str, list[str]]


class SavedViews:
    def __init__(self, data: DataFolder) -> None:
        self._folder = TeamFolder(str(data.path))

    def read(self) -> tuple[list[View], list[str]]:
        """By name; and a sentence for each file that cannot be read, which is left as it is."""
        views, problems = [], []
        try:
            files = [f"{_FOLDER}/{name}" for name in sorted(self._folder.names(_FOLDER))]
        except OSError as error:
            return [], [f"`{_FOLDER}` cannot be read: {error.strerror}."]
        for file in files:
            try:
                views.append(self._read(file))
            except FileNotFoundError:  # deleted just now
                continue
            except (OSError, ValueError, msgspec.DecodeError) as error:
                problems.append(f"`{file}` cannot be read: {getattr(error, 'strerror', error)}.")
        return sorted(views, key=lambda view: view.name.casefold()), problems

    def save(self, name: str, page: str, parameters: dict[str, list[str]]) -> None:
        """Replaces a view of that name."""
        if not 0 < len(name) <= MAX_NAME:
            raise UsageError(f"a view needs a name of 1 to {MAX_NAME} characters.")
        if any(_file(name) in problem for problem in self.read()[1]):
            raise UsageError(f"`{_file(name)}` has this name and cannot be read; choose another.")
        content = msgspec.json.encode(View(FORMAT, name, page, parameters))
        try:
            self._folder.put(_file(name), msgspec.json.format(content))
        except OSError as error:
            raise TrackerError(self._folder.describe_error(error)) from error

    def delete(self, name: str) -> None:
        try:
            self._folder.remove(_file(name))
        except OSError as error:
            raise TrackerError(self._folder.describe_error(error)) from error

    def _read(self, file: str) -> View:
        content = self._folder.get(file)
        if msgspec.json.decode(content, type=_Versioned).format > FORMAT:
            raise ValueError("a newer version of tracker saved it")
        view = msgspec.json.decode(content, type=View)
        if file != _file(view.name):
            raise ValueError(f"a view of its name belongs in {_file(view.name)}")
        return view


def _file(name: str) -> str:
    """A name may hold any character."""
    return f"{_FOLDER}/{hashlib.sha256(name.encode()).hexdigest()[:16]}.json"
