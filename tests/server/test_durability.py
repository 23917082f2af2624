"""What survives a killed server, and what goes on without a database."""

import resource
import signal
import threading
import time

import sqlalchemy as sql
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from stallwatch_server.store import schema
from stallwatch_server.store.database import Database, migrate
from tests.support.server import Server, command
from tests.support.simulation import SimulatedJob
from tests.support.tools import wait_for


def settings(database, inbox, more=""):
    return f'database = "{database}"\nwebhook = "{inbox.url}"\n{more}'


def test_an_incident_outlives_kills_at_each_stage(tmp_path, database, inbox):
    release = threading.Event()
    inbox.answer = lambda post: (release.wait(120), (503, {}, ""))[1]
    job = SimulatedJob()
    with Server(tmp_path, settings(database, inbox)) as server, job.reporting(server):
        job.deadlock()
        [in_flight] = wait_for(lambda: inbox.attempts, "the first attempt")
        server.await_diagnoses()
        wait_for(lambda: not server.metric("database_backlog_rows"), "the incident to be stored")
        server.kill()
        del inbox.answer
        release.set()
        server.start()
        page = inbox.await_event(job.id, "firing")
        assert page.headers["webhook-id"] == in_flight.headers["webhook-id"]
        incident_id = page.json["incident"]["id"]

        wanted = {"seconds": 3600, "job": "another"}
        silence = server.request("POST", "/api/v1/silences", json=wanted).json()
        ack = server.request("POST", f"/api/v1/jobs/{job.id}/incidents/{incident_id}/ack")
        server.restart()
        [incident] = server.incidents(job.id)
        assert incident["id"] == incident_id
        assert incident["acknowledged_at"] == ack.json()["acknowledged_at"]
        assert incident["evidence"] == page.json["incident"]["evidence"]
        assert server.get("/api/v1/silences")["silences"] == [silence]
        wait_for(lambda: server.get(f"/api/v1/jobs/{job.id}")["job"]["state"] == "stalled", "state")

        job.recover()
        assert inbox.await_event(job.id, "resolved").json["incident"]["id"] == incident_id
        assert inbox.events(job.id) == ["firing", "resolved"]


def test_finished_jobs_leave_memory_and_later_the_database(tmp_path, database, inbox):
    job = SimulatedJob(scheduler_id="4711", name="with\0nul")
    with Server(tmp_path, settings(database, inbox, 'linger = "1s"')) as server:
        with job.reporting(server):
            job.block()
            inbox.await_event(job.id, "firing")
        job.finish()
        job.send(server)
        wait_for(lambda: not server.get("/api/v1/jobs", active=True)["jobs"], "the job to leave")
        server.await_storage()
        assert not any("training_job" in sample.labels for sample in server.metrics())
        [past] = wait_for(lambda: server.get("/api/v1/jobs", name="4711")["jobs"], "its row")
        assert (past["id"], past["state"], past["name"]) == (job.id, "finished", "with\0nul")
        document = server.get(f"/api/v1/jobs/{job.id}")
        assert [one["resolution"] for one in document["incidents"]] == ["ended"]
        assert len(document["ranks"]) == 4
        assert [host["host"] for host in server.get("/api/v1/nodes")["nodes"]] == ["node-b"]

        server.config.write_text(settings(database, inbox, 'retention = "1s"'))
        server.restart()
        wait_for(lambda: not server.get("/api/v1/jobs")["jobs"], "retention")
        assert server.incidents(job.id) == []


def test_paging_goes_on_while_postgresql_is_down(tmp_path, postgres, inbox):
    before, during = SimulatedJob(), SimulatedJob()
    with Server(tmp_path, settings(postgres.new_database(), inbox)) as server:
        with before.reporting(server):
            before.deadlock()
            inbox.await_event(before.id, "firing")
            server.await_storage()
            postgres.stop()
            try:
                server.restart()
                with during.reporting(server):
                    during.deadlock()
                    inbox.await_event(during.id, "firing")
                assert server.get("/healthz")["problems"] == ["the database is unavailable"]
                assert not server.get("/api/v1/incidents")["complete"]
            finally:
                postgres.start()
            wait_for(lambda: server.metric("database_up"), "the database to be back")
            server.await_storage()
            server.await_diagnoses()
        server.restart()
        assert [len(server.incidents(job.id)) for job in (before, during)] == [1, 1]
        assert inbox.events(before.id) == inbox.events(during.id) == ["firing"]
        assert postgres.PASSWORD not in server.log()


def test_paging_goes_on_while_no_file_can_be_written(tmp_path, inbox):
    job = SimulatedJob()
    with Server(tmp_path, f'webhook = "{inbox.url}"') as server, job.reporting(server):
        unlimited = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (0, unlimited[1]))
        job.deadlock()
        incident_id = inbox.await_event(job.id, "firing").json["incident"]["id"]
        wait_for(lambda: not server.metric("database_up"), "the fault to show")
        ack = server.request("POST", f"/api/v1/jobs/{job.id}/incidents/{incident_id}/ack")
        assert ack.status_code == 503, "what is not stored is not confirmed"

        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, unlimited)
        wait_for(lambda: server.metric("database_up"), "the backlog to be written")
        server.restart()
        assert [one["id"] for one in server.incidents(job.id)] == [incident_id]


def test_a_frozen_server_does_not_take_its_own_silence_for_a_stall(tmp_path, inbox):
    job = SimulatedJob()
    with Server(tmp_path, f'webhook = "{inbox.url}"\nstall_after = 1') as server:
        with job.reporting(server):
            server.await_diagnoses()
            server.process.send_signal(signal.SIGSTOP)
            time.sleep(3)
            server.process.send_signal(signal.SIGCONT)
            wait_for(lambda: "s behind" in server.log(), "the server to notice")
            assert server.metric("lag_seconds") > 0
            server.await_diagnoses()
        assert server.incidents(job.id) == []


def test_the_migrations_make_the_schema(tmp_path, database):
    store = Database(database, tmp_path)
    store.prepare()
    with store.engine.connect() as connection:
        context = MigrationContext.configure(connection)
        assert context.get_current_revision() == schema.REVISION
        assert compare_metadata(context, schema.metadata) == []
    store.engine.dispose()


def test_an_older_database_is_migrated(tmp_path, database):
    store = Database(database, tmp_path)
    with store.engine.begin() as connection:
        migrate(connection, "0001")
        connection.execute(schema.silences.insert().values(id="kept", body="{}"))
    store.prepare()
    with store.engine.connect() as connection:
        assert MigrationContext.configure(connection).get_current_revision() == schema.REVISION
        assert connection.scalar(sql.select(schema.silences.c.id)) == "kept"
    store.engine.dispose()


def test_a_newer_database_is_refused(tmp_path, database):
    store = Database(database, tmp_path)
    store.prepare()
    with store.engine.begin() as connection:
        connection.execute(sql.text("UPDATE alembic_version SET version_num = '9999'"))
    store.engine.dispose()
    done = command(tmp_path, "serve", "--listen", "127.0.0.1:0", "--database", database)
    assert done.returncode == 2
    assert "written by a newer stallwatch" in done.stderr


def test_a_damaged_database_is_named(tmp_path):
    (tmp_path / "stallwatch.db").write_text("not a database" * 100)
    done = command(tmp_path, "serve", "--listen", "127.0.0.1:0", "--data-dir", tmp_path)
    assert done.returncode == 2
    assert "stallwatch.db is damaged" in done.stderr
