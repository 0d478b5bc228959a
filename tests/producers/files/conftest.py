import pytest

from producers.files import FileLoader


@pytest.fixture
def inbox(tmp_path):
    (tmp_path / "inbox").mkdir()
    return tmp_path / "inbox"


@pytest.fixture
def notices():
    return []


@pytest.fixture
def loader(catalog, notices):
    return FileLoader(catalog, "t", on_notice=notices.append)


@pytest.fixture
def save(inbox):
    def save(name, text):
        path = inbox / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        return path

    return save
