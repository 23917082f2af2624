"""A job's page and its saved report, in Chromium, on stored jobs that are hard to show well."""

import json
import re
import sys
from datetime import timedelta
from pathlib import Path

import pytest
from playwright.sync_api import expect

from stallwatch_server.document import model
from tests.logs.samples import RANK_2_AT_FAULT
from tests.support import observing
from tests.support.history import ago, incident, past_job
from tests.support.server import Server, command
from tests.support.tools import slow, wait_for
from tests.web.browsing import PHONE, UnhurriedJob, fits_the_window, stall, with_a_past

stage = observing.stage

HOSTILE = "</script></pre><!--<img src=x onerror=alert(1)>{text}"
OPEN = {"resolved_at": None, "resolution": None}
LONG_HOSTS = [f"gpu-{n:03}.rack-12.eu-west.training-cluster.example.org" for n in range(256)]


def stack(ranks, thread="main thread", **fields):
    frames = [model.StackFrame(where="train.py:5", function="main", user=True)]
    return model.MergedStack(ranks=ranks, thread=thread, **{"frames": frames} | fields)


def two_faults():
    heavy = incident("imbalanced_shards", [0], ago(hours=2), stalled_seconds=None, **OPEN)
    document = past_job(
        "two", heavy, incident("blocked", [2, 3], **OPEN), per_host=2, state="stalled"
    )
    document.stacks = [
        stack([0], 'thread "a"'),
        stack([0], 'thread "b"'),
        *(stack([rank]) for rank in (2, 3)),
    ]
    return document


def pair():
    document = past_job("pair")
    document.ranks[0].tokens, document.ranks[1].tokens = 100, 900
    return document


def killed():
    return past_job(
        "killed",
        state="failed",
        started_at=ago(hours=3, seconds=20),
        heard_at=ago(hours=3),
        checkpoint=model.Checkpoint(path="out/last.pt", step=40, at=ago(hours=3, seconds=5)),
        checkpoint_age_seconds=5,
    )


def complete(text="train"):
    """It has every part that the page can show, with ``text`` wherever a job chooses one."""
    evidence = [model.EvidenceLine(ranks=[1], what=text, where=text)]
    document = past_job(
        "complete",
        incident(summary=text, evidence=evidence, **OPEN),
        hosts=["node-a", text],
        name=text,
        state="stalled",
        gpus=2,
        seconds=model.Seconds(startup=600, training=3000, stalled=400),
        training_seconds=model.TrainingSeconds(input=1000, compute=1500, waiting=500),
        goodput=0.75,
        largest_loss=model.Loss(part="input", seconds=1000, where=text),
        samples_per_second=320,
        last_run=model.EarlierRun(goodput=0.9),
        checkpoint=model.Checkpoint(path=text, at=ago(hours=1)),
        labels={text: text},
        commit=text,
        tracking_url="javascript:alert(1)",
        muted=["straggler"],
        stage=text,
        stages=[model.StageRow(name=text, state="stalled", world_size=2, steps=9)],
    )
    source = [model.SourceLine(where="train.py:5", text=text)]
    lanes = [
        model.Lane(ranks=[rank], operations=[model.Operation(what=what, source=source)])
        for rank, what in enumerate(["all_reduce", text])
    ]
    document.histories = [
        model.History(group=text, size=2, pairing="name", lanes=lanes, parts_at=0)
    ]
    native = model.StackFrame(where="libc.so.6", function=text, native=True)
    document.stacks = [stack([1], text, frames=[native])]
    work = {"seconds": 60, "compute": 30, "input": 20, "waiting": 10, "steps": 120, "samples": 600}
    starts = (ago(hours=2) + timedelta(minutes=minute) for minute in range(90))
    document.timeline = [
        model.Period(at=at, stage=text, **(work if minute < 80 else {"seconds": 60}))
        for minute, at in enumerate(starts)
    ]
    document.timeline[-1].stalled = 600
    return document


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    long = past_job("long", incident(ranks=[1203]), hosts=LONG_HOSTS, per_host=8)
    cut = past_job("cut", world_size=4, watched=4)
    documents = [two_faults(), pair(), killed(), long, cut, complete(HOSTILE)]
    with with_a_past(tmp_path_factory.mktemp("jobs"), documents) as server:
        yield server


def test_each_open_incident_marks_its_own_ranks(page, server):
    rows = page.locator("#ranks td:first-child")
    for address in ("two", "two/incidents/two-1"):
        page.goto(f"{server.url}/#/jobs/{address}")
        expect(rows).to_have_text(["ranks 2-3 look here", re.compile("rank 0 .*shard"), "rank 1"])
        expect(page.locator("#chosen")).to_contain_text("rank 2,")
        assert page.locator(".grid .marked").get_attribute("d").count("M") == 1
        opened = page.locator("#stacks details[open] summary")
        expect(opened).to_have_text([f"rank {n}, main thread look here" for n in (2, 3)])
    page.goto(f"{server.url}/#/jobs/two/incidents/two-0")
    expect(rows).to_have_text(["rank 0 look here", "ranks 2-3 a rank is blocked", "rank 1"])


def test_a_blocked_rank_is_not_shown_as_running(page, server):
    page.goto(stall(server, UnhurriedJob(), how="block")["url"])
    expect(page.locator("#chosen")).to_contain_text("rank 2, not advancing")
    expect(page.locator(".mark.running")).to_have_count(0)


def test_two_ranks_are_both_named(page, server):
    page.goto(f"{server.url}/#/jobs/pair")
    expect(page.locator("#tokens p")).to_have_text("least 100 (rank 0), most 900 (rank 1)")


def test_a_killed_job_ended_with_its_last_report_and_its_checkpoint_ages(page, server):
    page.goto(f"{server.url}/#/jobs/killed")
    expect(page.locator(".summary")).to_contain_text("after 20 s")
    expect(page.locator(".summary")).to_contain_text(
        re.compile(r"last.pt, step 40, 3(\.\d)? h ago")
    )


def test_long_host_names_the_culprit_s_label_and_the_finder(page, server):
    page.goto(f"{server.url}/#/jobs/long")
    chosen, finder = page.locator("#chosen"), page.get_by_role("searchbox")
    expect(page.locator("text.host").first).to_have_text("gpu-000")
    finder.fill("rank 17")
    expect(chosen).to_contain_text("rank 17,")
    page.locator(".callout").click()
    expect(chosen).to_contain_text("rank 1203,")
    finder.clear()
    finder.press_sequentially("99999")
    expect(chosen).to_have_text("No rank or host is “99999”. The ranks are 0 to 2047.")


def test_ranks_that_an_older_server_did_not_store_are_not_called_unwatched(page, server):
    page.goto(f"{server.url}/#/jobs/cut")
    expect(page.locator(".legend li")).to_have_text(["exited: 2", "watched, but not stored: 2"])


@slow
def test_a_stored_job_of_8192_ranks_has_them_all(page, tmp_path):
    job = UnhurriedJob([f"gpu-{number}" for number in range(8)], per_host=1024)
    with Server(tmp_path, 'linger = "1s"') as server:
        stall(server, job)
        job.finish()
        job.send(server)
        wait_for(lambda: not server.get("/api/v1/jobs", active=True)["jobs"], "the job to leave")
        server.await_storage()
        page.goto(f"{server.url}/#/jobs/{job.id}")
        expect(page.locator(".legend li").last).to_have_text("exited: 8,192")


def assert_shows_all_as_text(page):
    for part in (".verdict", ".summary", "#stages", ".history", ".sources", "#stacks", "#time"):
        expect(page.locator(part)).to_contain_text(HOSTILE)
    expect(page.locator("#stacks")).to_contain_text("libc.so.6 (native)")
    expect(page.locator("#time")).to_contain_text("waiting for input 17 min 25%")
    expect(page.locator("#time")).to_contain_text("goodput 90%")
    expect(page.locator("#timeline canvas")).to_have_count(3)
    page.locator("#timeline-steps .u-over").hover()
    expect(page.locator("#timeline-steps .reading")).to_contain_text(f"{HOSTILE} · 0.5 s")
    assert page.locator("main img, [onerror], a[href^=javascript]").count() == 0
    page.set_viewport_size(PHONE)
    wait_for(lambda: fits_the_window(page), "the page to fit")


def test_the_page_shows_every_part_as_text(page, server):
    page.goto(f"{server.url}/#/jobs/complete")
    assert_shows_all_as_text(page)


def test_the_timeline_puts_a_stall_where_it_was_and_keeps_its_zoom(page, server):
    page.goto(f"{server.url}/#/jobs/complete")
    plot, reading = (page.locator(f"#timeline-shares {part}") for part in (".u-over", ".reading"))
    width = plot.bounding_box()["width"]
    middle, late, end = ({"x": width * share, "y": 40} for share in (0.5, 0.92, 0.99))
    plot.hover(position=middle)
    expect(reading).to_contain_text("computing 50%")
    plot.drag_to(plot, source_position=late, target_position=end)
    for _ in range(2):
        with page.expect_response("**/jobs/complete"):
            pass
    plot.hover(position=middle)
    expect(reading).to_contain_text("stalled 100%")


def test_a_report_is_one_file_that_shows_the_same(page, server, tmp_path):
    for name in ("report.html", "saved.json"):
        command(tmp_path, "why", "complete", "--server", server.url, "--save", name)
    assert json.loads((tmp_path / "saved.json").read_text())["job"]["name"] == HOSTILE
    report, requested = (tmp_path / "report.html").as_uri(), set()
    page.on("request", lambda request: requested.add(request.url))
    page.context.set_offline(True)
    page.goto(report)
    expect(page.locator("header")).to_contain_text("It is not live")
    assert_shows_all_as_text(page)
    assert {url for url in requested if not url.startswith("data:")} == {report}

    with page.context.browser.new_context(java_script_enabled=False) as preview:
        plain = preview.new_page()
        plain.goto(report)
        assert "complete is stalled" in plain.inner_text("pre")
        assert HOSTILE in plain.inner_text("pre")


def test_a_document_of_the_release_makes_a_report(page, tmp_path):
    saved = Path(__file__).parents[1] / "server/release/saved.json"
    command(tmp_path, "why", "--from", saved, "--save", "report.html")
    page.goto((tmp_path / "report.html").as_uri())
    expect(page.locator(".verdict h2")).to_contain_text("hung is deadlocked")
    expect(page.locator(".history .parted")).to_be_visible()


def test_a_log_makes_a_report(page, tmp_path):
    (tmp_path / "job.out").write_text(RANK_2_AT_FAULT["missing ranks"])
    command(tmp_path, "explain", "job.out", "--save", "report.html")
    page.goto((tmp_path / "report.html").as_uri())
    expect(page.locator(".verdict h2")).to_contain_text("job.out is stalled: uneven batch counts")


def test_an_inspection_makes_a_report(page, stage, tmp_path):
    stage.write("job.py", "import threading\nopen('ready', 'w')\nthreading.Event().wait()\n")
    job = stage.start(sys.executable, "job.py")
    wait_for((stage.folder / "ready").exists, "the job to start")
    command(tmp_path, "inspect", str(job.pid), "--save", "report.html")
    page.goto((tmp_path / "report.html").as_uri())
    expect(page.locator(".verdict")).to_contain_text("job.py:3")
