import pytest

from tests.support.postgres import Postgres
from tests.support.receivers import Inbox


@pytest.fixture
def inbox():
    with Inbox() as inbox:
        yield inbox


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as postgres:
        yield postgres


@pytest.fixture(params=["sqlite", "postgresql"])
def database(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/history.db"
    return request.getfixturevalue("postgres").new_database()
