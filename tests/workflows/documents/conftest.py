import pytest

from noria.workflows.documents.database import open_database
from noria.workflows.documents.index import Index
from noria.workflows.documents.readers.process import Reader, Reading
from noria.workflows.documents.readers.worker import parse


@pytest.fixture
def docs(tmp_path):
    (tmp_path / "docs").mkdir()
    return tmp_path / "docs"


@pytest.fixture
def index_file(tmp_path):
    return tmp_path / "private" / "index.sqlite"


@pytest.fixture
def index(index_file):
    with open_database(index_file) as database:
        yield Index(database)


@pytest.fixture
def parsed(monkeypatch):
    """The bytes of each file that is parsed, which happens in this process, to save its start."""
    seen = []

    def read(self, kind, data):
        seen.append(data)
        return Reading(**parse(kind, data))

    monkeypatch.setattr(Reader, "read", read)
    return seen
